// The rates that bound a step: how fast the pool's threads read memory, and how fast they multiply.
#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/pool.h"
#include "bonsaiq.h"
#include "core/arena.h"
#include "core/handle.h"
#include "core/numbers.h"

enum {
    MAX_THREADS = 1024,
    BLOCK_BYTES = 1 << 20,
    PREFETCH_BYTES = 4096,
    INTERLEAVED_RUNS = 8,
    STAGGER_BYTES = 4096 + 9 * BQ_CACHE_LINE,
    // A panel and a full tile of this width take 23 KB, which fits the smallest L1 in use.
    COLUMNS = 512,
    PRODUCTS_PER_ITEM = 64,
    ITEMS_PER_THREAD = 64,
    LOOK_UP_COLUMNS = 8192,
    FLOAT_COLUMNS = 64,
};

static const bq_format TERNARY = {.packing = BQ_SMALL_BYTES, .offset = 1, .group = BQ_LARGEST_GROUP};

// Long enough for the clock speed to settle, whether the kernel is scalar or 512 bits wide.
static const double PRODUCT_SECONDS = 0.04;

struct bq_probe {
    const bq_kernel_table *kernels;
    bq_pool *pool;
    bq_arena memory;
    int threads, blocks;
    uint8_t *panel, *activations;
    uint8_t *packed_panel, *zeros;       // the weights and activations of look-ups
    bq_look_up_buffers *look_up_buffers; // one for each thread
};

static void fill_blocks(void *context, int begin, int end, int thread) {
    (void)thread;
    const bq_probe *probe = context;
    // No two pages are equal, so a hypervisor cannot merge them into one that stays in cache.
    for (size_t at = (size_t)begin * BLOCK_BYTES; at < (size_t)end * BLOCK_BYTES; at += BQ_CACHE_LINE)
        memcpy(probe->memory.base + at, &at, sizeof at);
}

// Memory arrives in whole lines, so one load for each is as fast as reading can be, with any instruction set.
static inline void read_in_runs(const bq_probe *probe, int begin, int end, size_t runs) {
    const uint8_t *first = probe->memory.base + (size_t)begin * BLOCK_BYTES;
    const size_t run_bytes = (size_t)(end - begin) * BLOCK_BYTES / runs;
    for (size_t at = 0; at < run_bytes; at += BQ_CACHE_LINE)
        for (size_t run = 0; run < runs; run++) {
            // The runs start at different lines and wrap, or they would all fall into one set of the cache.
            size_t offset = at + run * STAGGER_BYTES;
            const uint8_t *line = first + run * run_bytes + (offset < run_bytes ? offset : offset - run_bytes);
            __builtin_prefetch(line + PREFETCH_BYTES / runs, 0, 2);
            (void)*(const volatile uint8_t *)line;
        }
}

static void read_straight(void *context, int begin, int end, int thread) {
    (void)thread;
    read_in_runs(context, begin, end, 1);
}

static void read_interleaved(void *context, int begin, int end, int thread) {
    (void)thread;
    read_in_runs(context, begin, end, INTERLEAVED_RUNS);
}

static void multiply(void *context, int begin, int end, int thread) {
    (void)thread;
    const bq_probe *probe = context;
    _Alignas(BQ_CACHE_LINE) float sums[BQ_TILE_TOKENS * BQ_PANEL_ROWS] = {0};
    const bq_int_tile tile = {.out = sums,
                              .out_pitch = BQ_PANEL_ROWS,
                              .weights = probe->panel,
                              .format = TERNARY,
                              .activations = probe->activations,
                              .tokens = BQ_TILE_TOKENS,
                              .groups = COLUMNS / BQ_LARGEST_GROUP,
                              .ahead = probe->panel};
    for (int i = 0; i < (end - begin) * PRODUCTS_PER_ITEM; i++) probe->kernels->int_tile(&tile);
}

static void multiply_floats(void *context, int begin, int end, int thread) {
    (void)thread;
    const bq_probe *probe = context;
    _Alignas(BQ_CACHE_LINE) float sums[BQ_TILE_TOKENS * FLOAT_COLUMNS] = {0};
    // Every row of each side is the same one.
    const bq_float_tile tile = {.out = sums,
                                .out_pitch = FLOAT_COLUMNS,
                                .left = (const float *)probe->zeros,
                                .right = probe->zeros,
                                .rows = BQ_TILE_TOKENS,
                                .columns = FLOAT_COLUMNS,
                                .depth = COLUMNS};
    for (int i = begin; i < end; i++) probe->kernels->float_tile(&tile);
}

// A whole band, in which every panel is the same one.
static void look_up(void *context, int begin, int end, int thread) {
    const bq_probe *probe = context;
    bq_look_up_band band = {.buffers = probe->look_up_buffers + thread,
                            .panel_count = BQ_LOOK_UP_PANELS,
                            .group = BQ_LARGEST_GROUP,
                            .groups = LOOK_UP_COLUMNS / BQ_LARGEST_GROUP,
                            .activations = probe->zeros,
                            .all_tokens = BQ_LOOK_UP_TOKENS};
    for (int p = 0; p < BQ_LOOK_UP_PANELS; p++) band.panels[p] = probe->packed_panel;
    for (int i = begin; i < end; i++) probe->kernels->look_up(&band);
}

static bool make_look_up_operands(bq_probe *probe) {
    const size_t groups = LOOK_UP_COLUMNS / BQ_LARGEST_GROUP;
    const size_t block_bytes = bq_block_bytes((bq_format){.packing = BQ_2_BITS, .group = BQ_LARGEST_GROUP});
    probe->packed_panel = bq_arena_take(&probe->memory, groups * block_bytes);
    probe->zeros = bq_arena_take(&probe->memory, groups * bq_tile_group_bytes(BQ_LARGEST_GROUP, BQ_LOOK_UP_TOKENS));
    probe->look_up_buffers = bq_arena_take(&probe->memory, probe->threads * sizeof *probe->look_up_buffers);
    if (!probe->packed_panel || !probe->zeros || !probe->look_up_buffers) return false;
    // The codes pick entries at random, as real weights do.
    uint32_t state = 1;
    for (size_t i = 0; i < groups * block_bytes; i++)
        for (int shift = 0; shift < 8 && i % block_bytes >= BQ_PANEL_SCALE_BYTES; shift += 2) {
            state = state * 1664525 + 1013904223;
            probe->packed_panel[i] |= (state >> 16) % 3 << shift;
        }
    return true;
}

static bool make_operands(bq_probe *probe) {
    const size_t groups = COLUMNS / BQ_LARGEST_GROUP, group_bytes = bq_block_bytes(TERNARY);
    probe->panel = bq_arena_take(&probe->memory, groups * group_bytes);
    probe->activations = bq_arena_take(&probe->memory, groups * bq_tile_group_bytes(BQ_LARGEST_GROUP, BQ_TILE_TOKENS));
    if (!probe->panel || !probe->activations) return false;

    const uint16_t scale = bq_to_f16(1.0f);
    for (uint8_t *group = probe->panel; group < probe->panel + groups * group_bytes; group += group_bytes) {
        for (size_t i = 0; i < group_bytes; i++) group[i] = i % 3;
        for (int row = 0; row < BQ_PANEL_ROWS; row++) memcpy(group + row * sizeof scale, &scale, sizeof scale);
    }
    float row[COLUMNS];
    for (int i = 0; i < COLUMNS; i++) row[i] = (float)(i % 37 - 18);
    for (int token = 0; token < BQ_TILE_TOKENS; token++)
        probe->kernels->quantize(probe->activations, token, BQ_TILE_TOKENS, row, COLUMNS, BQ_LARGEST_GROUP,
                                 TERNARY.offset);
    return true;
}

static bool set_up(bq_probe *probe, int threads, uint64_t memory_bytes, const char *instruction_set) {
    if (threads < 1 || threads > MAX_THREADS) return bq_fail("a probe takes 1 to %d threads", MAX_THREADS);
    if (memory_bytes < BLOCK_BYTES || memory_bytes / BLOCK_BYTES > INT32_MAX / 2)
        return bq_fail("a probe cannot read %llu bytes", (unsigned long long)memory_bytes);
    probe->threads = threads;
    probe->blocks = (int)(memory_bytes / BLOCK_BYTES);
    const size_t read_bytes = (size_t)probe->blocks * BLOCK_BYTES;
    const size_t operand_bytes = BLOCK_BYTES + threads * sizeof(bq_look_up_buffers);
    if (!(probe->kernels = bq_kernels_named(instruction_set)) || !(probe->pool = bq_pool_new(threads)) ||
        !bq_arena_open(&probe->memory, read_bytes + operand_bytes) || !bq_arena_take(&probe->memory, read_bytes))
        return false;
    bq_pool_run(probe->pool, fill_blocks, probe, probe->blocks);
    return make_operands(probe) && make_look_up_operands(probe);
}

bq_probe *bq_probe_new(int32_t threads, uint64_t memory_bytes, const char *instruction_set) {
    bq_probe *probe = bq_handle_new(sizeof *probe);
    if (!probe || set_up(probe, threads, memory_bytes, instruction_set)) return probe;
    bq_probe_free(probe);
    return NULL;
}

void bq_probe_free(bq_probe *probe) {
    if (!probe) return;
    bq_pool_free(probe->pool);
    bq_arena_close(&probe->memory);
    bq_handle_free(probe);
}

double bq_probe_read_rate(bq_probe *probe, bool interleaved) {
    const double began = bq_seconds();
    bq_pool_run(probe->pool, interleaved ? read_interleaved : read_straight, probe, probe->blocks);
    return (double)probe->blocks * BLOCK_BYTES / (bq_seconds() - began);
}

static double items_per_second(bq_probe *probe, bq_task *task, int items) {
    const double began = bq_seconds();
    double done = 0, seconds;
    do {
        bq_pool_run(probe->pool, task, probe, items);
        done += items;
    } while ((seconds = bq_seconds() - began) < PRODUCT_SECONDS);
    return done / seconds;
}

double bq_probe_product_rate(bq_probe *probe, bool large_batch) {
    if (large_batch && probe->kernels->look_up)
        return items_per_second(probe, look_up, 4 * probe->threads) * BQ_LOOK_UP_PANELS * BQ_PANEL_ROWS *
               BQ_LOOK_UP_TOKENS * LOOK_UP_COLUMNS;
    return items_per_second(probe, multiply, probe->threads * ITEMS_PER_THREAD) * PRODUCTS_PER_ITEM * BQ_TILE_TOKENS *
           BQ_PANEL_ROWS * COLUMNS;
}

double bq_probe_float_rate(bq_probe *probe) {
    return items_per_second(probe, multiply_floats, probe->threads * ITEMS_PER_THREAD) * BQ_TILE_TOKENS *
           FLOAT_COLUMNS * COLUMNS;
}
