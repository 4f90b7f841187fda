// The KV pool. A page holds 64 positions as [attention layer][KV head] tiles, and a tile is its keys, then its values:
//
//     q8:  keys as two Q8 weight panels of 32 positions | [64] float scales | [64][head size] int8
//     f16: keys as [head size][64]                      | values as [64][head size]
//
// Either way the keys are laid out as the right-hand side of a product, with positions in lanes. q8 heads are
// Hadamard-transformed first, which spreads their outliers; queries get the same transform, and outputs its inverse.
#pragma once

#include "model/engine.h"

size_t bq_kv_key_bytes(bq_kv_type type, int head_size);
size_t bq_kv_tile_bytes(bq_kv_type type, int head_size);

// Zeroes a tile's cells past the first `tokens`, in the host's memory. Returns where the tile ends.
uint8_t *bq_kv_cut_tile(uint8_t *tile, bq_kv_type type, int head_size, int tokens);

bool bq_page_exists(const bq_engine *engine, int page);

// Whether the page table is sound for `count` positions from the given one.
bool bq_kv_check(const bq_engine *engine, const bq_cells *cells, int count);

// The tile that holds `position`.
static inline uint8_t *bq_kv_tile(const bq_engine *engine, const bq_layer *layer, const int32_t *pages, int position,
                                  int head) {
    return engine->buffers[BQ_PAGES].base + pages[position / BQ_PAGE_TOKENS] * engine->sizes.page_bytes +
           layer->page_at + head * layer->tile_bytes;
}
