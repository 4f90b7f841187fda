#include "backends/cpu/rows.h"

#include "core/portable_math.h"

static const float *from_column(const float *row, int column) { return row ? row + column : NULL; }

const float *bq_input_row(const bq_engine *engine, const bq_input *input, int row, int width, bq_columns wanted,
                          float *spare) {
    const bq_kernel_table *kernels = bq_kernels_of(engine);
    const int at = wanted.first;
    const float *x = bq_row(input->rows, row);
    if (input->norm.weights) bq_normalise(engine, spare, x, input->norm, width), x = spare;
    if (input->gates || input->activation || input->bias) {
        const bq_biased gate = {input->gates ? input->gates + row * input->rows.pitch + at : NULL,
                                from_column(input->gate_bias, at)};
        kernels->activate(spare + at, (bq_biased){x + at, from_column(input->bias, at)}, gate, input->activation,
                          wanted.count),
            x = spare;
    }
    if (input->row_gates.values)
        kernels->scale(spare + at, x + at, (float)(1 / (1 + bq_exp(-*bq_row(input->row_gates, row)))), wanted.count),
            x = spare;
    return x;
}

typedef struct {
    const bq_engine *engine;
    bq_input input;
    int columns;
    bq_output output;
} adjustment;

// A row that is stored needs no room of its own, so it may be as wide as the vocabulary.
static void adjust_rows(void *context, int begin, int end, int thread) {
    const adjustment *job = context;
    const bq_kernel_table *kernels = bq_kernels_of(job->engine);
    for (int row = begin; row < end; row++) {
        float *out = bq_row(job->output.rows, row);
        const float *x = bq_input_row(job->engine, &job->input, row, job->columns, (bq_columns){0, job->columns},
                                      job->output.adds ? bq_workspace(job->engine, thread) : out);
        if (job->output.adds)
            kernels->blend(out, 1, x, job->output.scale, job->columns);
        else if (x != out || job->output.scale != 1)
            kernels->scale(out, x, job->output.scale, job->columns);
    }
}

void bq_adjust(bq_engine *engine, bq_input input, int columns, bq_output output) {
    bq_run(engine, BQ_STAGE_INPUTS, adjust_rows, &(adjustment){engine, input, columns, output}, input.count);
}

typedef struct {
    const bq_engine *engine;
    const bq_batch *batch;
    bq_embedding embedding;
} rows_job;

static void embed_rows(void *context, int begin, int end, int thread) {
    (void)thread;
    const rows_job *job = context;
    const bq_architecture *a = &job->engine->architecture;
    const bq_kernel_table *kernels = bq_kernels_of(job->engine);
    const bq_matrix *table = job->embedding.table;
    const int width = table->columns;
    for (const bq_batch_row *row = job->batch->rows + begin; row < job->batch->rows + end; row++) {
        float *out = bq_row(job->embedding.out, row - job->batch->rows);
        bq_matrix_row(table, row->token, out);
        if (table->signs) {
            kernels->hadamard(out, a->hadamard_block, width);
            kernels->multiply(out, out, table->signs, width);
        }
        kernels->scale(out, out, job->embedding.scale, width);
        if (job->embedding.types) kernels->blend(out, 1, job->embedding.types + (size_t)row->type * width, 1, width);
        if (job->embedding.positions)
            kernels->blend(out, 1, job->embedding.positions + (size_t)row->position * width, 1, width);
        if (!job->embedding.norm.weights) continue;
        bq_normalise(job->engine, out, out, job->embedding.norm, width);
        if (row->hidden_in) memcpy(out + width, row->hidden_in, width * sizeof *out);
    }
}

void bq_embed(bq_engine *engine, const bq_batch *batch, bq_embedding embedding) {
    bq_run(engine, BQ_STAGE_INPUTS, embed_rows, &(rows_job){engine, batch, embedding}, batch->row_count);
}

void bq_keep_hidden(bq_engine *engine, const bq_batch *batch, bq_norm norm) {
    const int width = engine->architecture.width;
    for (int row = 0; row < batch->row_count; row++) {
        const bool feeds_next = row + 1 < batch->row_count && !batch->rows[row + 1].hidden_in;
        float *kept = batch->rows[row].hidden_out,
              *out = feeds_next ? bq_row(engine->projected, row + 1) + width : kept;
        bq_normalise(engine, out, bq_row(engine->residual, row), norm, width);
        bq_normalise(engine, out, out, engine->head.hidden_norm, width);
        if (feeds_next && kept) memcpy(kept, out, width * sizeof *out);
    }
}

void bq_gather(bq_engine *engine, const bq_batch *batch, bq_rows rows) {
    (void)engine;
    for (int i = 0; i < batch->output_count; i++)
        memmove(bq_row(rows, i), bq_row(rows, batch->outputs[i]), rows.pitch * sizeof(float));
}
