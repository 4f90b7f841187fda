// How a product is cut into blocks, and a block's columns into rounds that fit its shared memory.
#pragma once

#include "weights.cuh"

namespace {

constexpr int MMA_TOKENS = 8, LEAST_WARPS = 4, MOST_WARPS = 8;
// A warp with a whole panel takes this many tokens, a block this many such warps, and a processor up to this many
// blocks.
constexpr int WHOLE_TOKENS = 4 * MMA_TOKENS, WHOLE_PANELS = 4, WHOLE_BLOCKS = 3;
// The products of one token and group, where the warps share a panel. Padded, to spread over the banks.
constexpr int PRODUCTS_BYTES = PANEL_ROWS * sizeof(float) + PIECE;

// A block's share of one matrix. Shared memory holds two stages, each with a round's
//
//     [panels] weights | [tokens] inputs | [groups][tokens, an even number] headers
//
// and then, where the warps share a panel, [groups][tokens] products.
struct Share {
    int panels, tokens, token_blocks, blocks;
    int columns, panel_bytes; // of a round
    int panel_pitch, input_pitch, headers_at, stage_bytes, shared_bytes;
};

struct ProductPlan {
    bq_gpu_product product;
    Share shares[BQ_MAX_SHARED_INPUTS];
};

// With as few rounds as keep it within `room_bytes`, if any do.
Share share_of(const bq_gpu_product &job, const bq_gpu_matrix &matrix, bool whole, int warps, int room_bytes) {
    constexpr int LINE = BQ_QUAD_BYTES;
    const int rows = job.input.count, group = matrix.group;
    const int unit = matrix.blocks.group_bits ? BQ_LARGEST_BLOCK : BQ_LARGEST_GROUP;
    Share share;
    share.panels = whole && group ? WHOLE_PANELS : 1;
    share.tokens = !group ? least(rows, warps) : whole ? WHOLE_TOKENS : least(rows, MMA_TOKENS);
    share.token_blocks = ceil_div(rows, share.tokens);
    share.blocks = share.token_blocks * ceil_div(matrix.panel_count, share.panels);
    for (share.columns = round_up(ceil_div(job.columns, 2), unit);; share.columns -= unit) {
        const int groups = group ? share.columns / group : 0;
        share.panel_bytes = (int)(matrix.panel_bytes * share.columns / job.columns);
        share.panel_pitch = round_up(share.panel_bytes, LINE);
        // What four lanes read of a token at once is also what sets the next token off, to reach other banks.
        share.input_pitch = group ? share.columns + (group >= 64 ? 64 : 16) : share.columns * (int)sizeof(float);
        share.headers_at = share.panels * share.panel_pitch + share.tokens * share.input_pitch;
        share.stage_bytes =
            round_up(share.headers_at + groups * header_rows(share.tokens) * (int)sizeof(GroupHeader), LINE);
        share.shared_bytes = 2 * share.stage_bytes + (whole ? 0 : groups * share.tokens * PRODUCTS_BYTES);
        if (share.shared_bytes <= room_bytes || share.columns == unit) return share;
    }
}

struct ProductLaunch {
    ProductPlan plan;
    bool whole;
    int warps, room_bytes, blocks = 0, shared_bytes = 0;

    // So that `together` blocks fit a processor.
    ProductLaunch(const bq_gpu_stream &card, const bq_gpu_product &job, bool whole, int warps, int together)
        : plan{job, {}}, whole(whole), warps(warps) {
        const int reserved = card.processor_shared_bytes - card.block_shared_bytes;
        room_bytes = card.processor_shared_bytes / together - reserved;
        for (int m = 0; m < job.matrix_count; m++) {
            const Share &share = plan.shares[m] = share_of(job, job.matrices[m], whole, warps, room_bytes);
            blocks += share.blocks, shared_bytes = most(shared_bytes, share.shared_bytes);
        }
    }
};

// The largest blocks that still give each processor one.
ProductLaunch plan_product(const bq_gpu_stream &card, const bq_gpu_product &job) {
    if (job.input.count > MMA_TOKENS) {
        const ProductLaunch wide(card, job, true, WHOLE_PANELS, WHOLE_BLOCKS);
        if (wide.blocks >= card.processors) return wide;
    }
    const ProductLaunch many(card, job, false, LEAST_WARPS, 4);
    if (many.blocks > 2 * card.processors) return many;
    // Blocks start wherever an earlier launch leaves room. Taking half a processor keeps a few from crowding on one.
    ProductLaunch few(card, job, false, MOST_WARPS, 2);
    few.shared_bytes = most(few.shared_bytes, few.room_bytes);
    return few;
}

} // namespace
