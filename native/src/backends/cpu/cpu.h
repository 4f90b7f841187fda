// The CPU's back end: what its operations share.
#pragma once

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/pool.h"
#include "core/numbers.h"
#include "model/engine.h"

extern const bq_backend bq_cpu_backend;

typedef struct bq_attention_plan bq_attention_plan;

typedef struct {
    const bq_kernel_table *kernels;
    bq_pool *pool;
    uint8_t *workspaces; // one per thread
    size_t workspace_bytes;
    bq_attention_plan *plans[BQ_MAX_ATTENTION_KINDS];
    void *expert_scratch;
    double booked_until;
} bq_cpu;

static inline bq_cpu *bq_cpu_of(const bq_engine *engine) { return engine->device; }
static inline const bq_kernel_table *bq_kernels_of(const bq_engine *engine) { return bq_cpu_of(engine)->kernels; }

static inline void *bq_workspace(const bq_engine *engine, int thread) {
    return bq_cpu_of(engine)->workspaces + thread * bq_cpu_of(engine)->workspace_bytes;
}

static inline void bq_normalise(const bq_engine *engine, float *out, const float *x, bq_norm norm, int n) {
    if (norm.bias)
        bq_kernels_of(engine)->layer_norm(out, x, norm.weights, norm.bias, norm.epsilon, n);
    else
        bq_kernels_of(engine)->rms_norm(out, x, norm.weights, norm.epsilon, n);
}

// Runs a task on the pool. The stage gets all the time since `booked_until`, so setting the task up counts too.
static inline void bq_run(bq_engine *engine, bq_stage stage, bq_task *task, void *context, int items) {
    bq_cpu *cpu = bq_cpu_of(engine);
    if (!items) return;
    bq_pool_run(cpu->pool, task, context, items);
    const double now = bq_seconds();
    engine->stage_seconds[stage] += now - cpu->booked_until;
    cpu->booked_until = now;
}
