#include "backends/cuda/launch.h"

#include "backends/cpu/delta_net.h"
#include "model/kv.h"

static bool same_form(bq_gpu_form a, bq_gpu_form b) { return a.signs == b.signs && a.group == b.group; }

// One launch prepares every form of the input, and one multiplies each run of matrices that share a layout.
static void multiply(const bq_engine *engine, bq_gpu_input input, const bq_matrix *matrices, int count, bq_gpu_rows out,
                     bool add) {
    const bq_gpu *gpu = engine->gpu;
    const uint8_t *forms[BQ_GPU_SHARED_INPUTS];
    input.norm = bq_gpu_floats(engine, input.norm), input.epsilon = engine->architecture.norm_epsilon;
    input.columns = matrices->columns, input.hadamard_block = engine->architecture.hadamard_block;
    for (int m = 0; m < count; m++) {
        // The kernels read bytes as signed, so only 2-bit codes have an offset left.
        const bq_gpu_form form = {.values = gpu->buffers[BQ_GPU_FORMS + m],
                                  .signs = bq_gpu_floats(engine, matrices[m].signs),
                                  .group = matrices[m].format.group,
                                  .offset = matrices[m].format.packing == BQ_2_BITS};
        int twin = 0;
        while (twin < input.form_count && !same_form(input.forms[twin], form)) twin++;
        if (twin == input.form_count) input.forms[input.form_count++] = form;
        forms[m] = input.forms[twin].values;
    }
    gpu->driver->prepare(gpu->stream, &input);

    for (int m = 0; m < count;) {
        bq_gpu_product product = {.rows = input.count, .out = out, .add = add};
        for (; m < count; m++, product.matrix_count++) {
            const bq_gpu_matrix matrix = bq_gpu_matrix_of(engine, &matrices[m]);
            if (product.matrix_count && matrix.layout != product.matrices[0].layout) break;
            product.matrices[product.matrix_count] = matrix, product.forms[product.matrix_count] = forms[m];
            product.panel_count += matrix.panel_count;
        }
        gpu->driver->multiply(gpu->stream, &product);
        out.values += product.panel_count * BQ_PANEL_ROWS;
    }
}

bq_gpu_kv bq_gpu_kv_of(const bq_engine *engine, int index_of_kind) {
    const bq_architecture *a = &engine->architecture;
    const size_t tile_bytes = bq_kv_tile_bytes(engine->capacity.kv_type, a->head_size);
    return (bq_gpu_kv){.base = engine->pages.base + tile_bytes * index_of_kind * a->kv_heads,
                       .page_bytes = engine->sizes.page_bytes,
                       .tile_bytes = tile_bytes,
                       .key_bytes = bq_kv_key_bytes(engine->capacity.kv_type, a->head_size),
                       .q8 = engine->capacity.kv_type == BQ_KV_Q8};
}

static void attend(const bq_engine *engine, const bq_gpu_batch *batch, const bq_layer *layer, bool attends) {
    const bq_gpu *gpu = engine->gpu;
    const bq_gpu_attention job = {.architecture = engine->architecture,
                                  .batch = *batch,
                                  .kv = bq_gpu_kv_of(engine, layer->index_of_kind),
                                  .projected = gpu->projected,
                                  .out = gpu->mixed,
                                  .query_norm = bq_gpu_floats(engine, layer->query_norm),
                                  .key_norm = bq_gpu_floats(engine, layer->key_norm),
                                  .query_bias = bq_gpu_floats(engine, layer->biases[BQ_QUERY]),
                                  .key_bias = bq_gpu_floats(engine, layer->biases[BQ_KEY]),
                                  .value_bias = bq_gpu_floats(engine, layer->biases[BQ_VALUE]),
                                  .partials = gpu->buffers[BQ_GPU_PARTIALS],
                                  .attends = attends};
    gpu->driver->attend(gpu->stream, &job);
}

void bq_gpu_launch_delta_net(const bq_engine *engine, const bq_gpu_batch *batch, const bq_layer *layer) {
    const bq_architecture *a = &engine->architecture;
    const bq_gpu *gpu = engine->gpu;
    const int drafts = engine->capacity.max_draft_rows;
    const bq_gpu_delta_net job = {.architecture = *a,
                                  .batch = *batch,
                                  .projected = gpu->projected,
                                  .out = gpu->mixed,
                                  .conv = bq_gpu_floats(engine, layer->conv),
                                  .decay_rate = bq_gpu_floats(engine, layer->decay_rate),
                                  .decay_bias = bq_gpu_floats(engine, layer->decay_bias),
                                  .norm = bq_gpu_floats(engine, layer->delta_norm),
                                  .state_at = layer->index_of_kind * bq_delta_state_bytes(a) / sizeof(float),
                                  .log_at = layer->index_of_kind * bq_delta_log_bytes(a, drafts) / sizeof(float),
                                  .change_floats = (int)bq_delta_change_floats(a->delta_head_size),
                                  .logged_drafts = drafts,
                                  .regroups = !a->grouped_heads && a->grouped_values && layer->mixer_out.signs};
    gpu->driver->delta_net(gpu->stream, &job);
}

static void run_layer(const bq_engine *engine, const bq_gpu_batch *batch, const bq_layer *layer) {
    const bq_gpu *gpu = engine->gpu;
    const int rows = batch->row_count;
    multiply(engine, (bq_gpu_input){.rows = gpu->residual, .count = rows, .norm = layer->mixer_norm}, layer->mixer_in,
             layer->recurrent ? BQ_DELTA_INPUTS : BQ_ATTENTION_INPUTS, gpu->projected, false);
    if (layer->recurrent)
        bq_gpu_launch_delta_net(engine, batch, layer);
    else
        attend(engine, batch, layer, true);
    multiply(engine, (bq_gpu_input){.rows = gpu->mixed, .count = rows}, &layer->mixer_out, 1, gpu->residual, true);
    multiply(engine, (bq_gpu_input){.rows = gpu->residual, .count = rows, .norm = layer->ffn_norm}, layer->ffn_in,
             BQ_FFN_INPUTS, gpu->projected, false);
    const bq_gpu_rows ups = {gpu->projected.values + engine->architecture.ffn_width, gpu->projected.pitch};
    multiply(engine, (bq_gpu_input){.rows = ups, .count = rows, .gates = gpu->projected.values}, &layer->ffn_out, 1,
             gpu->residual, true);
}

static void embed(const bq_engine *engine, const bq_gpu_batch *batch, const bq_matrix *table, const float *norm,
                  bq_gpu_rows out) {
    const bq_gpu_embedding job = {.batch = *batch,
                                  .table = bq_gpu_matrix_of(engine, table),
                                  .out = out,
                                  .norm = bq_gpu_floats(engine, norm),
                                  .hadamard_block = engine->architecture.hadamard_block,
                                  .epsilon = engine->architecture.norm_epsilon};
    engine->gpu->driver->embed(engine->gpu->stream, &job);
}

static void keep_hidden(const bq_engine *engine, const bq_gpu_batch *batch, const float *final_norm) {
    const bq_gpu *gpu = engine->gpu;
    const bq_gpu_hidden job = {.batch = *batch,
                               .residual = gpu->residual,
                               .halves = gpu->projected,
                               .final_norm = bq_gpu_floats(engine, final_norm),
                               .hidden_norm = bq_gpu_floats(engine, engine->head.hidden_norm),
                               .width = engine->architecture.width,
                               .epsilon = engine->architecture.norm_epsilon};
    gpu->driver->keep_hidden(gpu->stream, &job);
}

static void join(const bq_engine *engine, const bq_gpu_batch *batch, bq_gpu_rows out) {
    const bq_gpu_input halves = {.rows = engine->gpu->projected, .count = batch->row_count};
    multiply(engine, halves, &engine->head.join, 1, out, false);
}

// Gives the MTP head its keys and values. The embedding goes first, since it reads a hidden row that is then replaced.
static void follow_with_head(const bq_engine *engine, const bq_gpu_batch *batch) {
    const bq_gpu *gpu = engine->gpu;
    const bq_layer *layer = &engine->layers[engine->architecture.layers];
    embed(engine, batch, &engine->head.embedding, engine->head.token_norm, gpu->projected);
    keep_hidden(engine, batch, engine->output_norm);
    join(engine, batch, gpu->mixed);
    const bq_gpu_rows keys = {gpu->projected.values + bq_query_width(&engine->architecture), gpu->projected.pitch};
    multiply(engine, (bq_gpu_input){.rows = gpu->mixed, .count = batch->row_count, .norm = layer->mixer_norm},
             &layer->mixer_in[BQ_KEY], 2, keys, false);
    attend(engine, batch, layer, false);
}

static void give_logits(const bq_engine *engine, const bq_gpu_batch *batch, const float *norm, const bq_matrix *table) {
    const bq_gpu *gpu = engine->gpu;
    const bq_gpu_input normed = {gpu->residual, batch->logit_rows, norm, .count = batch->logit_count};
    if (batch->logit_count) multiply(engine, normed, table, 1, gpu->logits, false);
}

void bq_gpu_launch_trunk(const bq_engine *engine, const bq_gpu_batch *batch) {
    embed(engine, batch, &engine->embedding, NULL, engine->gpu->residual);
    for (int l = 0; l < engine->architecture.layers; l++) run_layer(engine, batch, &engine->layers[l]);
    if (engine->architecture.draft_head) follow_with_head(engine, batch);
    give_logits(engine, batch, engine->output_norm, &engine->output);
}

void bq_gpu_launch_head(const bq_engine *engine, const bq_gpu_batch *batch) {
    embed(engine, batch, &engine->head.embedding, engine->head.token_norm, engine->gpu->projected);
    join(engine, batch, engine->gpu->residual);
    run_layer(engine, batch, &engine->layers[engine->architecture.layers]);
    keep_hidden(engine, batch, engine->head.output_norm);
    give_logits(engine, batch, engine->head.output_norm, &engine->head.output);
}
