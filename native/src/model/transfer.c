// Copies and moves KV pages and recurrent states, and takes them out of an engine and into one.
#include "core/handle.h"
#include "model/kv.h"
#include "model/ring.h"
#include "model/spans.h"
#include "model/state.h"

// ---- Pages ----

static uint8_t *page_at(const bq_engine *engine, int page, int layer) {
    return engine->buffers[BQ_PAGES].base + page * engine->sizes.page_bytes + engine->layers[layer].page_at;
}

bool bq_engine_copy_page(bq_engine *engine, int32_t to, int32_t from) {
    if (!bq_page_exists(engine, to) || !bq_page_exists(engine, from)) return false;
    engine->backend->copy(engine, page_at(engine, to, 0), page_at(engine, from, 0), engine->sizes.page_bytes);
    return true;
}

bool bq_engine_move_cells(bq_engine *engine, const bq_cells *to, const bq_cells *from, int32_t count) {
    if (!bq_kv_check(engine, to, count) || !bq_kv_check(engine, from, count)) return false;
    bq_batch batch = bq_describe_move(engine, to, from, count);
    if (!engine->backend->begin(engine, &batch)) return false;
    for (int l = 0; l < bq_all_layers(&engine->architecture); l++)
        if (bq_has_pages(&engine->layers[l].spec))
            engine->backend->move_cells(engine, &batch, &engine->layers[l], count);
    return engine->backend->finish(engine);
}

static bool check_page_part(const bq_engine *engine, int page, bq_layers layers, size_t bytes) {
    bq_sizes sizes;
    return bq_page_exists(engine, page) && bq_engine_part_sizes(engine, layers, &sizes) &&
           (bytes == sizes.page_bytes ||
            bq_fail("these layers have %zu bytes of a page, not %zu", (size_t)sizes.page_bytes, bytes));
}

bool bq_engine_export_page(bq_engine *engine, int32_t page, int32_t tokens, bq_layers layers, void *out, size_t bytes) {
    if (tokens < 1 || tokens > BQ_PAGE_TOKENS) return bq_fail("a page cannot hold %d tokens", tokens);
    if (!check_page_part(engine, page, layers, bytes)) return false;
    engine->backend->copy(engine, out, page_at(engine, page, layers.first), bytes);
    if (!engine->backend->finish(engine)) return false;
    // What lies past a sequence's end may be another tenant's, and would make equal prompts give unequal bytes.
    for (int l = layers.first; l < layers.end; l++) {
        const bq_layer_spec *spec = &engine->layers[l].spec;
        for (int head = 0; bq_has_pages(spec) && head < spec->attention.kv_heads; head++)
            out = bq_kv_cut_tile(out, engine->capacity.kv_type, spec->attention.head_size, 0, tokens);
    }
    return true;
}

bool bq_engine_import_page(bq_engine *engine, int32_t page, bq_layers layers, const void *data, size_t bytes) {
    if (!check_page_part(engine, page, layers, bytes)) return false;
    engine->backend->copy(engine, page_at(engine, page, layers.first), data, bytes);
    return engine->backend->finish(engine);
}

// ---- States ----

// Takes a state to `position`, as a span of no tokens would.
static bool settle(bq_engine *engine, int state, int position, bq_layers layers) {
    const bq_span empty = {.position = position, .state = state};
    if (!bq_state_exists(engine, state) || !bq_state_reaches(engine, state, position, layers)) return false;
    const bool replays = bq_state_replays(engine, &empty, layers);
    bq_batch batch = bq_describe_spans(engine, &empty, 1, layers);
    if (replays && !engine->backend->begin(engine, &batch)) return false;
    bq_state_enter(engine, &empty, layers);
    for (int l = layers.first; replays && l < layers.end; l++)
        if (engine->layers[l].spec.mixer != BQ_ATTENTION)
            engine->backend->mix[engine->layers[l].spec.mixer](engine, &batch, &engine->layers[l]);
    return !replays || engine->backend->finish(engine);
}

bool bq_engine_copy_state(bq_engine *engine, int32_t to, int32_t from, int32_t position) {
    if (!engine->sizes.state_bytes) return true;
    if (!bq_state_exists(engine, to) || !settle(engine, from, position, bq_trunk(engine))) return false;
    engine->backend->copy(engine, bq_state(engine, to), bq_state(engine, from), engine->sizes.state_bytes);
    bq_state_mark(engine, to, bq_trunk(engine), position, 0);
    return true;
}

static bool can_stand_at(const bq_engine *engine, int state, int position) {
    return bq_state_exists(engine, state) &&
           ((position >= 0 && position <= INT32_MAX / 2) || bq_fail("position %d is out of range", position));
}

bool bq_engine_move_state(bq_engine *engine, int32_t state, int32_t position) {
    if (!engine->sizes.state_bytes) return true;
    if (!can_stand_at(engine, state, position)) return false;
    for (int l = 0; l < engine->architecture.layer_count; l++)
        if (bq_has_ring(&engine->layers[l].spec) && !bq_move_ring(engine, &engine->layers[l], bq_state(engine, state),
                                                                  bq_state_position(engine, state, l), position))
            return false;
    bq_state_mark(engine, state, bq_trunk(engine), position, 0);
    return true;
}

static bool check_state_part(const bq_engine *engine, bq_layers layers, size_t bytes) {
    bq_sizes sizes;
    return bq_engine_part_sizes(engine, layers, &sizes) &&
           (bytes == sizes.state_bytes ||
            bq_fail("these layers have %zu bytes of a state, not %zu", (size_t)sizes.state_bytes, bytes));
}

bool bq_engine_export_state(bq_engine *engine, int32_t state, int32_t position, bq_layers layers, void *out,
                            size_t bytes) {
    if (!check_state_part(engine, layers, bytes)) return false;
    if (!engine->sizes.state_bytes) return true;
    if (!can_stand_at(engine, state, position) ||
        !settle(engine, state, position, engine->logged_drafts[state] ? bq_trunk(engine) : layers))
        return false;
    for (const bq_layer *first = &engine->layers[layers.first], *layer = first; layer < &engine->layers[layers.end];
         layer++) {
        uint8_t *part = (uint8_t *)out + (layer->exported_at - first->exported_at);
        if (!bq_has_ring(&layer->spec))
            engine->backend->copy(engine, part, bq_state(engine, state) + layer->state_at,
                                  layer[1].state_at - layer->state_at);
        else if (!bq_export_ring(engine, layer, bq_state(engine, state), position, part))
            return false;
    }
    return engine->backend->finish(engine);
}

bool bq_engine_import_state(bq_engine *engine, int32_t state, int32_t position, bq_layers layers, const void *data,
                            size_t bytes) {
    if (!check_state_part(engine, layers, bytes)) return false;
    if (!engine->sizes.state_bytes) return true;
    if (!can_stand_at(engine, state, position)) return false;
    for (const bq_layer *first = &engine->layers[layers.first], *layer = first; layer < &engine->layers[layers.end];
         layer++) {
        const uint8_t *part = (const uint8_t *)data + (layer->exported_at - first->exported_at);
        if (bq_has_ring(&layer->spec))
            bq_import_ring(engine, layer, bq_state(engine, state), position, part);
        else
            engine->backend->copy(engine, bq_state(engine, state) + layer->state_at, part,
                                  layer[1].state_at - layer->state_at);
    }
    bq_state_mark(engine, state, layers, position, 0);
    return engine->backend->finish(engine);
}
