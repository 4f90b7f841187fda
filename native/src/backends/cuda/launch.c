// Each operation is one call of the driver. None reads more of a batch than its counts and addresses.
#include "backends/cuda/gpu.h"
#include "model/delta_state.h"

static bq_gpu_layout layout_of(const bq_matrix *matrix) {
    static const bq_gpu_layout floats[] = {
        [BQ_ELEMENT_F32] = BQ_GPU_F32, [BQ_ELEMENT_F16] = BQ_GPU_F16, [BQ_ELEMENT_BF16] = BQ_GPU_BF16};
    if (!matrix->format.packing) return floats[matrix->element];
    if (bq_gpu_takes_blocks(matrix->format))
        return matrix->format.group == BQ_Q8_GROUP ? BQ_GPU_BLOCKS_32 : BQ_GPU_BLOCKS_16;
    return matrix->format.packing == BQ_BYTES ? BQ_GPU_BYTES
           : matrix->format.group == 128      ? BQ_GPU_2_BITS_128
                                              : BQ_GPU_2_BITS_64;
}

static bq_gpu_blocks blocks_of(bq_format format) {
    if (!bq_gpu_takes_blocks(format)) return (bq_gpu_blocks){0};
    return (bq_gpu_blocks){.bytes = (int)bq_block_bytes(format),
                           .group_bits = __builtin_ctz(bq_block_columns(format) / format.group),
                           .scale_factors_at = (int)bq_scale_factors_at(format),
                           .minimum_factors_at = (int)bq_minimum_factors_at(format),
                           .codes_at = (int)bq_codes_at(format),
                           .offset = format.offset,
                           .nibbles = format.packing == BQ_4_BITS,
                           .minima = format.minima,
                           .shares_factors = bq_shares_factors(format)};
}

static bq_gpu_matrix describe(const bq_matrix *matrix) {
    return (bq_gpu_matrix){matrix->panels, matrix->panel_bytes, bq_panel_count(matrix->rows),
                           .layout = layout_of(matrix), .blocks = blocks_of(matrix->format)};
}

void bq_gpu_multiply(bq_engine *engine, bq_input input, const bq_matrix *matrices, int count, bq_output output) {
    bq_gpu *gpu = bq_gpu_of(engine);
    bq_gpu_product job = {.input = input,
                          .output = output,
                          .columns = matrices->columns,
                          .hadamard_block = engine->architecture.hadamard_block,
                          .matrix_count = count};
    for (int m = 0, column = 0; m < count; column += bq_padded_rows(matrices[m++].rows)) {
        const bq_gpu_form form = {.values = engine->buffers[BQ_FORMS + m].base,
                                  .signs = matrices[m].signs,
                                  .group = matrices[m].format.group};
        int twin = 0;
        while (twin < job.form_count && (job.forms[twin].signs != form.signs || job.forms[twin].group != form.group))
            twin++;
        if (twin == job.form_count) job.forms[job.form_count++] = form;
        job.matrices[m] = describe(&matrices[m]);
        job.matrices[m].form = job.forms[twin].values, job.matrices[m].group = form.group;
        job.matrices[m].out_column = column;
    }
    gpu->driver->multiply(gpu->stream, &job);
}

static bq_gpu_mixer mixer_job(bq_engine *engine, const bq_batch *batch, const bq_layer *layer) {
    bq_gpu *gpu = bq_gpu_of(engine);
    return (bq_gpu_mixer){.layer = *layer,
                          .batch = *batch,
                          .projected = engine->projected,
                          .out = engine->mixed,
                          .pool = engine->buffers[BQ_PAGES].base,
                          .page_bytes = engine->sizes.page_bytes,
                          .q8 = engine->capacity.kv_type == BQ_KV_Q8,
                          .tasks = gpu->tasks[layer->attention_kind],
                          .partials = gpu->partials,
                          .change_floats = (int)bq_delta_change_floats(layer->spec.delta_net.head_size),
                          .logged_drafts = engine->capacity.max_draft_rows};
}

void bq_gpu_attend(bq_engine *engine, const bq_batch *batch, const bq_layer *layer) {
    const bq_gpu_mixer job = mixer_job(engine, batch, layer);
    bq_gpu_of(engine)->driver->attend(bq_gpu_of(engine)->stream, &job);
}

void bq_gpu_delta_net(bq_engine *engine, const bq_batch *batch, const bq_layer *layer) {
    const bq_gpu_mixer job = mixer_job(engine, batch, layer);
    bq_gpu_of(engine)->driver->delta_net(bq_gpu_of(engine)->stream, &job);
}

void bq_gpu_store_keys(bq_engine *engine, const bq_batch *batch, const bq_layer *layer) {
    const bq_gpu_mixer job = mixer_job(engine, batch, layer);
    bq_gpu_of(engine)->driver->store_keys(bq_gpu_of(engine)->stream, &job);
}

void bq_gpu_move_cells(bq_engine *engine, const bq_batch *batch, const bq_layer *layer, int count) {
    const bq_gpu_mixer job = mixer_job(engine, batch, layer);
    bq_gpu_of(engine)->driver->move_cells(bq_gpu_of(engine)->stream, &job, count);
}

void bq_gpu_embed(bq_engine *engine, const bq_batch *batch, bq_embedding embedding) {
    const bq_architecture *a = &engine->architecture;
    const bq_gpu_embedding job = {
        *batch,   describe(embedding.table), embedding.table->signs, embedding.norm, embedding.out,
        a->width, a->hadamard_block,         embedding.scale};
    bq_gpu_of(engine)->driver->embed(bq_gpu_of(engine)->stream, &job);
}

void bq_gpu_keep_hidden(bq_engine *engine, const bq_batch *batch, bq_norm norm) {
    const bq_gpu_hidden job = {*batch, engine->residual,         engine->projected,
                               norm,   engine->head.hidden_norm, engine->architecture.width};
    bq_gpu_of(engine)->driver->keep_hidden(bq_gpu_of(engine)->stream, &job);
}

void bq_gpu_gather(bq_engine *engine, const bq_batch *batch, bq_rows rows) {
    bq_gpu_of(engine)->driver->gather(bq_gpu_of(engine)->stream, &(bq_gpu_gathering){*batch, rows});
}
