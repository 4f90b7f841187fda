#include "backends/cpu/rows.h"

const float *bq_input_row(const bq_engine *engine, const bq_input *input, int row, int columns, float *spare) {
    void (*const gates[BQ_ACTIVATIONS])(float *, const float *, const float *,
                                        int) = {[BQ_SILU] = bq_kernels_of(engine)->silu_gate};
    const float *x = bq_row(input->rows, row);
    if (input->norm.weights) bq_normalise(engine, spare, x, input->norm, columns);
    if (input->gates) gates[input->activation](spare, x, input->gates + row * input->rows.pitch, columns);
    return input->norm.weights || input->gates ? spare : x;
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
    for (const bq_batch_row *row = job->batch->rows + begin; row < job->batch->rows + end; row++) {
        float *out = bq_row(job->embedding.out, row - job->batch->rows);
        bq_matrix_row(table, row->token, out);
        if (table->signs) {
            kernels->hadamard(out, a->hadamard_block, a->width);
            kernels->multiply(out, out, table->signs, a->width);
        }
        kernels->scale(out, out, a->embedding_scale, a->width);
        if (!job->embedding.norm.weights) continue;
        bq_normalise(job->engine, out, out, job->embedding.norm, a->width);
        if (row->hidden_in) memcpy(out + a->width, row->hidden_in, a->width * sizeof *out);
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
