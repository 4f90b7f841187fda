#include "model/kv.h"

#include "backends/cuda/gpu.h"
#include "core/handle.h"
#include "core/numbers.h"
#include "model/rope.h"

static size_t q8_panel_bytes(int head_size) { return head_size / BQ_Q8_GROUP * bq_block_bytes(BQ_Q8_FORMAT); }

size_t bq_kv_key_bytes(bq_kv_type type, int head_size) {
    if (type == BQ_KV_F16) return sizeof(uint16_t) * BQ_PAGE_TOKENS * head_size;
    return BQ_PAGE_TOKENS / BQ_PANEL_ROWS * q8_panel_bytes(head_size);
}

size_t bq_kv_tile_bytes(bq_kv_type type, int head_size) {
    size_t keys = bq_kv_key_bytes(type, head_size);
    return type == BQ_KV_F16 ? 2 * keys : keys + BQ_PAGE_TOKENS * (sizeof(float) + head_size);
}

bool bq_kv_check(const bq_engine *engine, const bq_cells *cells, int count) {
    const int64_t end = (int64_t)cells->position + count;
    if (count < 1 || cells->position < 0 || end > INT32_MAX / 2)
        return bq_fail("a run of %d tokens at position %d is out of range", count, cells->position);
    if (end > (int64_t)cells->page_count * BQ_PAGE_TOKENS)
        return bq_fail("%d pages cannot hold %lld tokens", cells->page_count, (long long)end);
    for (int i = 0; i < bq_ceil_div((int)end, BQ_PAGE_TOKENS); i++)
        if (cells->pages[i] < 0 || cells->pages[i] >= engine->capacity.pages)
            return bq_fail("page %d is outside the pool of %d", cells->pages[i], engine->capacity.pages);
    return true;
}

uint8_t *bq_kv_tile(const bq_engine *engine, const bq_layer *layer, const int32_t *pages, int position, int head) {
    size_t page = pages[position / BQ_PAGE_TOKENS];
    size_t tile = (size_t)layer->index_of_kind * engine->architecture.kv_heads + head;
    return engine->pages.base + page * engine->sizes.page_bytes +
           tile * bq_kv_tile_bytes(engine->capacity.kv_type, engine->architecture.head_size);
}

void bq_kv_change_basis(const bq_engine *engine, float *head) {
    int size = engine->architecture.head_size, largest_power_of_two = size & -size;
    if (engine->capacity.kv_type == BQ_KV_Q8) engine->kernels->hadamard(head, largest_power_of_two, size);
}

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

void bq_kv_store(const bq_engine *engine, uint8_t *tile, int position, float *key, float *value) {
    const int size = engine->architecture.head_size, slot = position % BQ_PAGE_TOKENS;
    uint8_t *values = tile + bq_kv_key_bytes(engine->capacity.kv_type, size);
    bq_kv_change_basis(engine, key);
    bq_kv_change_basis(engine, value);
    if (engine->capacity.kv_type == BQ_KV_Q8) {
        store_q8_key(engine->kernels, tile, slot, key, size);
        store_q8_value(engine->kernels, values, slot, value, size);
        return;
    }
    for (int i = 0; i < size; i++) {
        ((uint16_t *)tile)[i * BQ_PAGE_TOKENS + slot] = bq_to_f16(key[i]);
        ((uint16_t *)values)[slot * size + i] = bq_to_f16(value[i]);
    }
}

bool bq_engine_copy_page(bq_engine *engine, int32_t to, int32_t from) {
    const size_t bytes = engine->sizes.page_bytes;
    if (bq_min(to, from) < 0 || bq_max(to, from) >= engine->capacity.pages)
        return bq_fail("cannot copy page %d to %d in a pool of %d", from, to, engine->capacity.pages);
    bq_copy(engine, engine->pages.base + to * bytes, engine->pages.base + from * bytes, bytes);
    return true;
}

// ---- Moving cells. A moved key is read back, turned and rounded again, so attention needs no notion of a move. ----

typedef struct {
    uint8_t *tile;
    int slot;
} cell;

typedef struct {
    const bq_engine *engine;
    const bq_cells *to, *from;
    int count;
    const float *angles; // of the distance moved; NULL if that is 0
} move;

static void move_q8_cell(const move *job, cell to, cell from) {
    const int size = job->engine->architecture.head_size, row = from.slot % BQ_PANEL_ROWS;
    const size_t values = bq_kv_key_bytes(BQ_KV_Q8, size), codes = values + BQ_PAGE_TOKENS * sizeof(float);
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
        bq_kv_change_basis(job->engine, key);
        bq_rope_turn(key, job->angles, job->engine->architecture.rope_dimensions, false);
        bq_kv_change_basis(job->engine, key);
    }
    store_q8_key(job->engine->kernels, to.tile, to.slot, key, size);
}

static void move_f16_cell(const move *job, cell to, cell from) {
    const int size = job->engine->architecture.head_size;
    const size_t values = bq_kv_key_bytes(BQ_KV_F16, size), value_bytes = size * sizeof(uint16_t);
    memcpy(to.tile + values + to.slot * value_bytes, from.tile + values + from.slot * value_bytes, value_bytes);

    float key[BQ_MAX_HEAD_SIZE];
    for (int i = 0; i < size; i++) key[i] = bq_from_f16(((const uint16_t *)from.tile)[i * BQ_PAGE_TOKENS + from.slot]);
    if (job->angles) bq_rope_turn(key, job->angles, job->engine->architecture.rope_dimensions, false);
    for (int i = 0; i < size; i++) ((uint16_t *)to.tile)[i * BQ_PAGE_TOKENS + to.slot] = bq_to_f16(key[i]);
}

static cell cell_at(const move *job, const bq_cells *cells, const bq_layer *layer, int head, int index) {
    const int position = cells->position + index;
    return (cell){bq_kv_tile(job->engine, layer, cells->pages, position, head), position % BQ_PAGE_TOKENS};
}

static void move_heads(void *context, int begin, int end, int thread) {
    (void)thread;
    const move *job = context;
    const bq_engine *engine = job->engine;
    for (int item = begin; item < end; item++) {
        const bq_layer *layer = &engine->layers[item / engine->architecture.kv_heads];
        const int head = item % engine->architecture.kv_heads;
        for (int i = 0; !layer->recurrent && i < job->count; i++)
            (engine->capacity.kv_type == BQ_KV_Q8 ? move_q8_cell : move_f16_cell)(
                job, cell_at(job, job->to, layer, head, i), cell_at(job, job->from, layer, head, i));
    }
}

bool bq_engine_move_cells(bq_engine *engine, const bq_cells *to, const bq_cells *from, int32_t count) {
    if (!bq_kv_check(engine, to, count) || !bq_kv_check(engine, from, count)) return false;
    if (engine->gpu) return bq_gpu_move_cells(engine, to, from, count);
    engine->booked_until = bq_seconds();
    float angles[BQ_MAX_HEAD_SIZE];
    bq_rope_angles(engine, to->position - from->position, angles);
    move job = {engine, to, from, count, to->position == from->position ? NULL : angles};
    bq_run(engine, BQ_STAGE_ATTENTION, move_heads, &job,
           bq_all_layers(&engine->architecture) * engine->architecture.kv_heads);
    return true;
}
