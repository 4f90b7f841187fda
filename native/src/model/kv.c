#include "model/kv.h"

#include "core/handle.h"
#include "core/numbers.h"

size_t bq_kv_key_bytes(bq_kv_type type, int head_size) {
    if (type == BQ_KV_F16) return sizeof(uint16_t) * BQ_PAGE_TOKENS * head_size;
    return BQ_PAGE_TOKENS / BQ_PANEL_ROWS * head_size / BQ_Q8_GROUP * bq_block_bytes(BQ_Q8_FORMAT);
}

size_t bq_kv_tile_bytes(bq_kv_type type, int head_size) {
    size_t keys = bq_kv_key_bytes(type, head_size);
    return type == BQ_KV_F16 ? 2 * keys : keys + BQ_PAGE_TOKENS * (sizeof(float) + head_size);
}

bool bq_page_exists(const bq_engine *engine, int page) {
    return (page >= 0 && page < engine->capacity.pages) ||
           bq_fail("page %d is outside the pool of %d", page, engine->capacity.pages);
}

bool bq_kv_check(const bq_engine *engine, const bq_cells *cells, int count) {
    const int64_t end = (int64_t)cells->position + count;
    if (count < 1 || cells->position < 0 || end > INT32_MAX / 2)
        return bq_fail("a run of %d tokens at position %d is out of range", count, cells->position);
    if (end > (int64_t)cells->page_count * BQ_PAGE_TOKENS)
        return bq_fail("%d pages cannot hold %lld tokens", cells->page_count, (long long)end);
    for (int i = 0; i < bq_ceil_div((int)end, BQ_PAGE_TOKENS); i++)
        if (!bq_page_exists(engine, cells->pages[i])) return false;
    return true;
}

// Zeroes the cells outside [first, end) in each of some lines of `cells`, and returns where the lines end.
static uint8_t *cut_lines(uint8_t *at, int lines, int cells, int first, int end, size_t cell_bytes) {
    first = bq_max(0, bq_min(first, cells)), end = bq_max(0, bq_min(end, cells));
    for (int line = 0; line < lines; line++, at += cells * cell_bytes) {
        memset(at, 0, first * cell_bytes);
        memset(at + end * cell_bytes, 0, (cells - end) * cell_bytes);
    }
    return at;
}

uint8_t *bq_kv_cut_tile(uint8_t *at, bq_kv_type type, int size, int first, int end) {
    if (type == BQ_KV_F16) {
        at = cut_lines(at, size, BQ_PAGE_TOKENS, first, end, sizeof(uint16_t));
        return cut_lines(at, 1, BQ_PAGE_TOKENS, first, end, size * sizeof(uint16_t));
    }
    for (int row = 0; row < BQ_PAGE_TOKENS; row += BQ_PANEL_ROWS)
        for (int group = 0; group < size / BQ_Q8_GROUP; group++) {
            at = cut_lines(at, 1, BQ_PANEL_ROWS, first - row, end - row, sizeof(uint16_t));
            at = cut_lines(at, BQ_Q8_GROUP / 4, BQ_PANEL_ROWS, first - row, end - row, 4);
        }
    at = cut_lines(at, 1, BQ_PAGE_TOKENS, first, end, sizeof(float));
    return cut_lines(at, 1, BQ_PAGE_TOKENS, first, end, size);
}
