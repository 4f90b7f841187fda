#include "backends/cpu/cells.h"

#include "model/kv.h"

void bq_rope_turn(float *head, const float *angles, int dimensions, bool adjacent) {
    const int pairs = dimensions / 2;
    const float *cosines = angles, *sines = angles + pairs;
    float x[BQ_MAX_HEAD_SIZE / 2], y[BQ_MAX_HEAD_SIZE / 2];
    if (adjacent)
        for (int i = 0; i < pairs; i++) x[i] = head[2 * i], y[i] = head[2 * i + 1];
    else
        for (int i = 0; i < pairs; i++) x[i] = head[i], y[i] = head[pairs + i];
    for (int i = 0; i < pairs; i++) head[i] = x[i] * cosines[i] - y[i] * sines[i];
    for (int i = 0; i < pairs; i++) head[pairs + i] = x[i] * sines[i] + y[i] * cosines[i];
}

void bq_change_basis(const bq_engine *engine, float *head, int size) {
    const int largest_power_of_two = size & -size;
    if (engine->capacity.kv_type == BQ_KV_Q8) bq_kernels_of(engine)->hadamard(head, largest_power_of_two, size);
}

static size_t q8_panel_bytes(int head_size) { return head_size / BQ_Q8_GROUP * bq_block_bytes(BQ_Q8_FORMAT); }

// Each quantises as a one-token activation tile, which is a group's bytes and then its header, and moves the bytes.
static void store_q8_key(const bq_kernel_table *kernels, uint8_t *tile, int slot, const float *key, int size) {
    uint8_t *panel = tile + slot / BQ_PANEL_ROWS * q8_panel_bytes(size);
    int row = slot % BQ_PANEL_ROWS;
    for (int first = 0; first < size; first += BQ_Q8_GROUP, panel += bq_block_bytes(BQ_Q8_FORMAT)) {
        struct {
            uint32_t quads[BQ_Q8_GROUP / 4];
            bq_group_header header;
        } group;
        kernels->quantize((uint8_t *)&group, 0, 1, key + first, BQ_Q8_GROUP, BQ_Q8_GROUP, 0);
        ((uint16_t *)panel)[row] = bq_to_f16(group.header.scale);
        for (int quad = 0; quad < BQ_Q8_GROUP / 4; quad++)
            ((uint32_t *)(panel + BQ_PANEL_SCALE_BYTES + quad * BQ_QUAD_BYTES))[row] = group.quads[quad] ^ 0x80808080;
    }
}

static void store_q8_value(const bq_kernel_table *kernels, uint8_t *values, int slot, const float *value, int size) {
    _Alignas(bq_group_header) uint8_t group[BQ_MAX_HEAD_SIZE + sizeof(bq_group_header)];
    kernels->quantize(group, 0, 1, value, size, size, 0);
    memcpy(values + slot * sizeof(float), group + size + offsetof(bq_group_header, scale), sizeof(float));
    memcpy(values + BQ_PAGE_TOKENS * sizeof(float) + slot * size, group, size);
}

void bq_store_cell(const bq_engine *engine, const bq_layer *layer, uint8_t *tile, int position, float *key,
                   float *value) {
    const int size = layer->spec.attention.head_size, slot = position % BQ_PAGE_TOKENS;
    uint8_t *values = tile + layer->key_bytes;
    bq_change_basis(engine, key, size);
    bq_change_basis(engine, value, size);
    if (engine->capacity.kv_type == BQ_KV_Q8) {
        store_q8_key(bq_kernels_of(engine), tile, slot, key, size);
        store_q8_value(bq_kernels_of(engine), values, slot, value, size);
        return;
    }
    for (int i = 0; i < size; i++) {
        ((uint16_t *)tile)[i * BQ_PAGE_TOKENS + slot] = bq_to_f16(key[i]);
        ((uint16_t *)values)[slot * size + i] = bq_to_f16(value[i]);
    }
}

typedef struct {
    uint8_t *tile;
    int slot;
} cell;

typedef struct {
    const bq_engine *engine;
    const bq_layer *layer;
    const bq_batch_span *to, *from;
    int count;
    const float *angles; // of the distance moved; NULL if that is 0
} move;

static void move_q8_cell(const move *job, cell to, cell from) {
    const int size = job->layer->spec.attention.head_size, row = from.slot % BQ_PANEL_ROWS;
    const size_t values = job->layer->key_bytes, codes = values + BQ_PAGE_TOKENS * sizeof(float);
    memcpy(to.tile + values + to.slot * sizeof(float), from.tile + values + from.slot * sizeof(float), sizeof(float));
    memcpy(to.tile + codes + to.slot * size, from.tile + codes + from.slot * size, size);

    float key[BQ_MAX_HEAD_SIZE];
    const uint8_t *panel = from.tile + from.slot / BQ_PANEL_ROWS * q8_panel_bytes(size);
    for (int first = 0; first < size; first += BQ_Q8_GROUP, panel += bq_block_bytes(BQ_Q8_FORMAT)) {
        const float scale = bq_from_f16(((const uint16_t *)panel)[row]);
        const uint8_t *lane = panel + BQ_PANEL_SCALE_BYTES + 4 * row;
        for (int i = 0; i < BQ_Q8_GROUP; i++)
            key[first + i] = scale * (float)(lane[i / 4 * BQ_QUAD_BYTES + i % 4] - BQ_Q8_OFFSET);
    }
    if (job->angles) {
        bq_change_basis(job->engine, key, size);
        bq_rope_turn(key, job->angles, job->layer->spec.attention.rope.dimensions, false);
        bq_change_basis(job->engine, key, size);
    }
    store_q8_key(bq_kernels_of(job->engine), to.tile, to.slot, key, size);
}

static void move_f16_cell(const move *job, cell to, cell from) {
    const int size = job->layer->spec.attention.head_size;
    const size_t values = job->layer->key_bytes, value_bytes = size * sizeof(uint16_t);
    memcpy(to.tile + values + to.slot * value_bytes, from.tile + values + from.slot * value_bytes, value_bytes);

    float key[BQ_MAX_HEAD_SIZE];
    for (int i = 0; i < size; i++) key[i] = bq_from_f16(((const uint16_t *)from.tile)[i * BQ_PAGE_TOKENS + from.slot]);
    if (job->angles) bq_rope_turn(key, job->angles, job->layer->spec.attention.rope.dimensions, false);
    for (int i = 0; i < size; i++) ((uint16_t *)to.tile)[i * BQ_PAGE_TOKENS + to.slot] = bq_to_f16(key[i]);
}

static cell cell_at(const move *job, const bq_batch_span *span, int head, int index) {
    const int position = span->position + index;
    return (cell){bq_kv_tile(job->engine, job->layer, span, position, head), position % BQ_PAGE_TOKENS};
}

// An item is a page's worth of one KV head's cells.
static void move_heads(void *context, int begin, int end, int thread) {
    (void)thread;
    const move *job = context;
    const int runs = bq_ceil_div(job->count, BQ_PAGE_TOKENS);
    for (int item = begin; item < end; item++) {
        const int head = item / runs, first = item % runs * BQ_PAGE_TOKENS;
        for (int i = first; i < bq_min(first + BQ_PAGE_TOKENS, job->count); i++)
            (job->engine->capacity.kv_type == BQ_KV_Q8 ? move_q8_cell : move_f16_cell)(
                job, cell_at(job, job->to, head, i), cell_at(job, job->from, head, i));
    }
}

void bq_move_cells(bq_engine *engine, const bq_batch *batch, const bq_layer *layer, int count) {
    const bq_batch_span *to = batch->spans, *from = to + 1;
    move job = {engine, layer, to,
                from,   count, to->position == from->position ? NULL : batch->angles[layer->attention_kind]};
    bq_run(engine, BQ_STAGE_ATTENTION, move_heads, &job,
           layer->spec.attention.kv_heads * bq_ceil_div(count, BQ_PAGE_TOKENS));
}
