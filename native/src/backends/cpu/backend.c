// The CPU's table of operations, and its memory. An operation is done when it returns.
#include <stdlib.h>

#include "backends/cpu/attention.h"
#include "backends/cpu/both_ways.h"
#include "backends/cpu/cells.h"
#include "backends/cpu/delta_net.h"
#include "backends/cpu/experts.h"
#include "backends/cpu/pack.h"
#include "backends/cpu/product.h"
#include "backends/cpu/rows.h"
#include "backends/cpu/short_conv.h"
#include "core/handle.h"
#include "model/spans.h"

static size_t workspace_bytes(const bq_engine *engine) {
    const int rows = engine->capacity.max_rows;
    const int mixers = engine->both_ways ? bq_both_ways_workspace_bytes()
                                         : bq_max(bq_attention_workspace_bytes(), bq_delta_workspace_bytes(rows));
    return bq_round_up(bq_max(mixers, bq_product_workspace_bytes(rows, engine->widest_input)), 4096);
}

// Attention that goes both ways needs no plan.
static int plan_count(const bq_engine *engine) { return engine->both_ways ? 0 : engine->kind_count; }

static bool measure(const bq_engine *engine, size_t *bytes) {
    *bytes = engine->capacity.threads * workspace_bytes(engine) + bq_batch_bytes(engine) +
             bq_experts_scratch_bytes(engine) + 2 * BQ_CACHE_LINE;
    for (int k = 0; k < plan_count(engine); k++)
        *bytes += bq_attention_plan_bytes(engine->kinds[k].spec, engine->capacity.max_rows) + BQ_CACHE_LINE;
    return true;
}

static bool open_cpu(bq_engine *engine) {
    bq_cpu *cpu = engine->device = calloc(1, sizeof *cpu);
    if (!cpu) return bq_fail("out of memory");
    if (!(cpu->kernels = bq_kernels_named(engine->capacity.instruction_set))) return false;
    engine->capacity.instruction_set = cpu->kernels->name;
    for (int i = 0; i < BQ_BUFFERS; i++)
        if (!bq_arena_open(&engine->buffers[i], engine->buffers[i].capacity)) return false;

    bq_arena *scratch = &engine->buffers[BQ_BACKEND_SCRATCH];
    cpu->workspace_bytes = workspace_bytes(engine);
    cpu->workspaces = bq_arena_take(scratch, engine->capacity.threads * cpu->workspace_bytes);
    engine->batch_room =
        (bq_arena){.base = bq_arena_take(scratch, bq_batch_bytes(engine)), .capacity = bq_batch_bytes(engine)};
    for (int k = 0; k < plan_count(engine); k++)
        cpu->plans[k] =
            bq_arena_take(scratch, bq_attention_plan_bytes(engine->kinds[k].spec, engine->capacity.max_rows));
    cpu->expert_scratch = bq_arena_take(scratch, bq_experts_scratch_bytes(engine));
    engine->host_logits = (float *)engine->buffers[BQ_LOGITS].base;
    return (cpu->pool = bq_pool_new(engine->capacity.threads));
}

static void close_cpu(bq_engine *engine) {
    bq_pool_free(bq_cpu_of(engine)->pool);
    for (int i = 0; i < BQ_BUFFERS; i++) bq_arena_close(&engine->buffers[i]);
    free(engine->device);
}

static bool load_matrix(bq_engine *engine, bq_matrix *matrix, const bq_tensor *tensor, const void *data) {
    return bq_matrix_pack(matrix, tensor, data, &engine->weights, bq_cpu_of(engine)->pool);
}

static const float *load_floats(bq_engine *engine, const float *values, size_t count) {
    (void)engine, (void)count;
    return values;
}

static bool begin(bq_engine *engine, bq_batch *batch) {
    bq_cpu *cpu = bq_cpu_of(engine);
    cpu->booked_until = bq_seconds();
    for (int k = 0; k < plan_count(engine); k++) bq_plan_attention(cpu->plans[k], engine->kinds[k].spec, batch);
    return true;
}

static void run(bq_engine *engine, const bq_batch *batch, bq_walk *walk) { walk(engine, batch); }

static bool finish(bq_engine *engine) {
    (void)engine;
    return true;
}

static void copy(bq_engine *engine, void *to, const void *from, size_t bytes) {
    (void)engine;
    if (to != from) memmove(to, from, bytes);
}

static void clear(bq_engine *engine, void *memory, size_t bytes) {
    (void)engine;
    memset(memory, 0, bytes);
}

static void attend(bq_engine *engine, const bq_batch *batch, const bq_layer *layer) {
    (engine->both_ways ? bq_attend_both_ways : bq_attend)(engine, batch, layer);
}

static uint64_t progress(const bq_engine *engine) { return bq_pool_runs(bq_cpu_of(engine)->pool); }

static void use_threads(bq_engine *engine, int threads) { bq_pool_use(bq_cpu_of(engine)->pool, threads); }

const bq_backend bq_cpu_backend = {
    .measure = measure,
    .open = open_cpu,
    .close = close_cpu,
    .load_matrix = load_matrix,
    .load_floats = load_floats,
    .begin = begin,
    .run = run,
    .finish = finish,
    .copy = copy,
    .clear = clear,
    .embed = bq_embed,
    .multiply = bq_product,
    .adjust = bq_adjust,
    .experts = bq_mix_experts,
    .mix = {[BQ_ATTENTION] = attend, [BQ_DELTA_NET] = bq_delta_net, [BQ_SHORT_CONV] = bq_short_conv},
    .store_keys = bq_store_keys,
    .keep_hidden = bq_keep_hidden,
    .gather = bq_gather,
    .move_cells = bq_move_cells,
    .progress = progress,
    .use_threads = use_threads,
};
