#include "backends/cpu/bands.h"

#include "backends/cpu/rows.h"

// Times for a panel, in tenths of what one token takes in a full look-up. Building a band's tables takes as long as
// looking up TABLE_PANELS panels in them. They were fitted to AVX2, and put AVX-512's break-even rightly near 20
// tokens.
enum { FULL_COST = 10 * BQ_LOOK_UP_TOKENS, HALF_COST = 185, DOT_TOKEN_COST = 17, TABLE_PANELS = 5 };

int bq_best_bands(int panels, int tokens, int threads, int register_tokens) {
    if (!panels || tokens <= BQ_TILE_TOKENS) return 0;
    const int tiles = bq_ceil_div(tokens, BQ_LOOK_UP_TOKENS), last = tokens - (tiles - 1) * BQ_LOOK_UP_TOKENS;
    const bool half = bq_ceil_div(last, register_tokens) * register_tokens < BQ_LOOK_UP_TOKENS;
    const int tile_cost = ((tiles - 1) * FULL_COST + (half ? HALF_COST : FULL_COST)) / tiles;
    const int fewest = bq_ceil_div(panels, BQ_LOOK_UP_PANELS);
    int64_t least = (int64_t)bq_ceil_div(panels, threads) * tokens * DOT_TOKEN_COST;
    int best = 0;
    for (int bands = fewest; bands < fewest + threads; bands++) {
        const int64_t rounds = bq_ceil_div(bands * tiles, threads);
        const int64_t cost = rounds * (bq_ceil_div(panels, bands) + TABLE_PANELS) * tile_cost;
        if (cost < least) least = cost, best = bands;
    }
    return best;
}

static void multiply_band(const bq_bands *job, int index, int first_token, bq_look_up_buffers *buffers) {
    const bq_matrix *first = job->matrices[0];
    const int begin = index * job->panels / job->bands, end = (index + 1) * job->panels / job->bands;
    bq_look_up_band band = {.buffers = buffers,
                            .panel_count = end - begin,
                            .group = first->format.group,
                            .groups = first->columns / first->format.group,
                            .activations = job->form,
                            .first_token = first_token,
                            .all_tokens = job->tokens};
    int out_columns[BQ_LOOK_UP_PANELS];
    for (int p = 0, m = 0, panel = begin; p < band.panel_count; p++, panel++) {
        while (panel >= bq_panel_count(job->matrices[m]->rows)) panel -= bq_panel_count(job->matrices[m++]->rows);
        band.panels[p] = job->matrices[m]->panels + panel * job->matrices[m]->panel_bytes;
        out_columns[p] = job->out_columns[m] + panel * BQ_PANEL_ROWS;
    }
    bq_kernels_of(job->engine)->look_up(&band);
    bq_write_sums(job->engine, job->output, first_token,
                  (bq_panel_sums){buffers->out[0], BQ_LOOK_UP_TOKENS * BQ_PANEL_ROWS, out_columns,
                                  .panels = band.panel_count,
                                  .tokens = bq_min(BQ_LOOK_UP_TOKENS, job->tokens - first_token)});
}

// A band's items are neighbours, so that a thread finds its weights in the cache from the second on.
static void multiply_items(void *context, int begin, int end, int thread) {
    const bq_bands *job = context;
    const int tiles = bq_ceil_div(job->tokens, BQ_LOOK_UP_TOKENS);
    for (int item = begin; item < end; item++)
        multiply_band(job, item / tiles, item % tiles * BQ_LOOK_UP_TOKENS, bq_workspace(job->engine, thread));
}

void bq_multiply_bands(bq_bands *job) {
    bq_run(job->engine, BQ_STAGE_PRODUCTS, multiply_items, job,
           job->bands * bq_ceil_div(job->tokens, BQ_LOOK_UP_TOKENS));
}
