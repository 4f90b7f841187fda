// Matrices outside the walk, on the same products.
#include "core/handle.h"
#include "core/numbers.h"
#include "model/branches.h"

bool bq_engine_project(bq_engine *engine, int32_t number, const float *inputs, int32_t rows, float *outputs) {
    if (!engine->sealed) return bq_fail("the engine is not sealed");
    if (number < 0 || number >= BQ_MAX_PROJECTIONS || !engine->architecture.projections[number].inputs)
        return bq_fail("the model has no projection %d", number);
    const bq_backend *backend = engine->backend;
    const bq_projection_spec *spec = &engine->architecture.projections[number];
    const bq_projection *own = &engine->projections[number];
    const bq_rows in = {engine->mixed.values, bq_pitch(spec->inputs)},
                  out = {engine->projected.values, bq_pitch(spec->outputs)};
    const int most = bq_min(engine->capacity.max_rows, BQ_PROJECTION_ROWS);
    engine->unfinished = (bq_batch){0};
    if (!backend->begin(engine, &(bq_batch){0})) return false;
    for (int first = 0; first < rows; first += most) {
        const int count = bq_min(most, rows - first);
        for (int row = 0; row < count; row++, inputs += spec->inputs) {
            backend->copy(engine, bq_row(in, row), inputs, sizeof(float) * spec->inputs);
            backend->clear(engine, bq_row(in, row) + spec->inputs,
                           sizeof(float) * (own->matrix.columns - spec->inputs));
        }
        backend->multiply(engine, (bq_input){in, count, .norm = own->norm}, &own->matrix, 1,
                          (bq_output){out, 1, .bias = own->bias});
        if (spec->activation)
            backend->adjust(engine, (bq_input){out, count, .activation = spec->activation},
                            bq_padded_rows(spec->outputs), bq_stored(out));
        for (int row = 0; row < count; row++, outputs += spec->outputs)
            backend->copy(engine, outputs, bq_row(out, row), sizeof(float) * spec->outputs);
    }
    return backend->finish(engine);
}
