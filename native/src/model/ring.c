#include "model/ring.h"

#include "core/numbers.h"
#include "model/spans.h"

static size_t page_bytes(const bq_layer *layer) { return layer->spec.attention.kv_heads * layer->tile_bytes; }

static int exported_page_start(const bq_layer *layer, int position, int page) {
    return (bq_window_start(&layer->spec.attention, position) / BQ_PAGE_TOKENS + page) * BQ_PAGE_TOKENS;
}

static uint8_t *page_at(const bq_engine *engine, const bq_layer *layer, uint8_t *state, int position) {
    return bq_kv_tile(engine, layer, &(bq_batch_span){.state = state}, position, 0);
}

bool bq_export_ring(bq_engine *engine, const bq_layer *layer, uint8_t *state, int position, uint8_t *out) {
    const bq_attention_spec *a = &layer->spec.attention;
    for (int page = 0; page < bq_exported_ring_pages(a); page++) {
        const int start = exported_page_start(layer, position, page);
        engine->backend->copy(engine, out, page_at(engine, layer, state, start), page_bytes(layer));
        if (!engine->backend->finish(engine)) return false;
        for (int head = 0; head < a->kv_heads; head++)
            out = bq_kv_cut_tile(out, engine->capacity.kv_type, a->head_size, bq_window_start(a, position) - start,
                                 position - start);
    }
    return true;
}

void bq_import_ring(bq_engine *engine, const bq_layer *layer, uint8_t *state, int position, const uint8_t *data) {
    for (int page = 0; page < bq_exported_ring_pages(&layer->spec.attention); page++, data += page_bytes(layer))
        engine->backend->copy(engine, page_at(engine, layer, state, exported_page_start(layer, position, page)), data,
                              page_bytes(layer));
}

bool bq_move_ring(bq_engine *engine, const bq_layer *layer, uint8_t *state, int from, int to) {
    if (from == to) return true;
    const int count = bq_min(layer->spec.attention.window - 1, bq_min(from, to));
    const size_t bytes = layer->ring_pages * page_bytes(layer);
    bq_layer alone = *layer; // whose ring begins each of the two spans' states
    alone.kv_at = 0;
    bq_batch batch =
        bq_describe_move(engine, &(bq_cells){.position = to - count}, &(bq_cells){.position = from - count}, 0);
    uint8_t *ring = batch.spans[0].state = state + layer->kv_at;
    uint8_t *spare = batch.spans[1].state = engine->buffers[BQ_SPARE_RING].base;
    batch.spans[0].page_count = batch.spans[1].page_count = 0;
    if (!engine->backend->begin(engine, &batch)) return false;
    engine->backend->copy(engine, spare, ring, bytes);
    engine->backend->clear(engine, ring, bytes);
    engine->backend->move_cells(engine, &batch, &alone, count);
    return engine->backend->finish(engine);
}
