// The KV pool. A page holds 64 positions as [attention layer][KV head] tiles, and a tile is its keys, then its values:
//
//     q8:  keys as two Q8 weight panels of 32 positions | [64] float scales | [64][head size] int8
//     f16: keys as [head size][64]                      | values as [64][head size]
//
// Either way the keys are laid out as the right-hand side of a product, with positions in lanes. q8 heads are
// Hadamard-transformed first, which spreads their outliers; queries get the same transform, and outputs its inverse.
//
// A layer with a window has no part of a page. Its tiles lie in the sequence's state, as a ring of [pages][KV heads]
// that is long enough for the window and a whole step. So a checkpoint holds it, and rejected drafts overwrite nothing
// that is still seen.
#pragma once

#include "model/engine.h"

size_t bq_kv_key_bytes(bq_kv_type type, int head_size);
size_t bq_kv_tile_bytes(bq_kv_type type, int head_size);

// Zeroes a tile's cells outside [first, end), in the host's memory. Returns where the tile ends.
uint8_t *bq_kv_cut_tile(uint8_t *tile, bq_kv_type type, int head_size, int first, int end);

// The most pages that a run of positions can touch.
static inline int bq_pages_touched(int positions) { return (positions + 2 * BQ_PAGE_TOKENS - 2) / BQ_PAGE_TOKENS; }

// The first position that a token at `position` sees.
static inline int bq_window_start(const bq_attention_spec *a, int position) {
    return a->window && position >= a->window ? position - a->window + 1 : 0;
}

bool bq_page_exists(const bq_engine *engine, int page);

// Whether the page table is sound for `count` positions from the given one.
bool bq_kv_check(const bq_engine *engine, const bq_cells *cells, int count);

// The tile that holds `position`.
static inline uint8_t *bq_kv_tile(const bq_engine *engine, const bq_layer *layer, const bq_batch_span *span,
                                  int position, int head) {
    const size_t page = position / BQ_PAGE_TOKENS, at = layer->kv_at + head * layer->tile_bytes;
    if (!layer->ring_pages) return engine->buffers[BQ_PAGES].base + span->pages[page] * engine->sizes.page_bytes + at;
    return span->state + page % layer->ring_pages * layer->spec.attention.kv_heads * layer->tile_bytes + at;
}
