// Gives an engine its back end.
#include "backends/cpu/cpu.h"
#include "backends/cuda/gpu.h"
#include "model/setup.h"

static bq_engine *plan(const bq_architecture *architecture, const bq_capacity *capacity) {
    return bq_engine_plan(architecture, capacity, capacity->gpu ? &bq_cuda_backend : &bq_cpu_backend);
}

bool bq_measure(const bq_architecture *architecture, const bq_capacity *capacity, bq_sizes *sizes) {
    bq_engine *engine = plan(architecture, capacity);
    if (!engine) return false;
    *sizes = engine->sizes;
    bq_engine_free(engine);
    return true;
}

bq_engine *bq_engine_new(const bq_architecture *architecture, const bq_capacity *capacity) {
    bq_engine *engine = plan(architecture, capacity);
    if (!engine || bq_engine_open(engine)) return engine;
    bq_engine_free(engine);
    return NULL;
}
