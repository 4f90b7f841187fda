#include "engine/kv.h"

#include "core/numbers.h"

static size_t q8_panel_bytes(int head_size) { return head_size / BQ_Q8_GROUP * bq_panel_group_bytes(BQ_Q8_GROUP, 8); }

size_t bq_kv_key_bytes(bq_kv_type type, int head_size) {
    if (type == BQ_KV_F16) return sizeof(uint16_t) * BQ_PAGE_TOKENS * head_size;
    return BQ_PAGE_TOKENS / BQ_PANEL_ROWS * q8_panel_bytes(head_size);
}

size_t bq_kv_tile_bytes(bq_kv_type type, int head_size) {
    size_t keys = bq_kv_key_bytes(type, head_size);
    return type == BQ_KV_F16 ? 2 * keys : keys + BQ_PAGE_TOKENS * (sizeof(float) + head_size);
}

uint8_t *bq_kv_tile(const bq_engine *engine, const bq_layer *layer, const bq_span *span, int position, int head) {
    size_t page = span->pages[position / BQ_PAGE_TOKENS];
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
    for (int first = 0; first < size; first += BQ_Q8_GROUP, panel += bq_panel_group_bytes(BQ_Q8_GROUP, 8)) {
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
