#include "model/branches.h"

#include <math.h>

static bq_rows from_column(bq_rows rows, int column) { return (bq_rows){rows.values + column, rows.pitch}; }

static bq_input normed(bq_rows rows, int count, bq_norm norm) { return (bq_input){rows, count, .norm = norm}; }

static bq_output added(bq_rows rows, float scale) { return (bq_output){rows, scale, .adds = true}; }

static bq_output biased(bq_output output, const float *bias) {
    output.bias = bias;
    return output;
}

static void normalise(bq_engine *engine, bq_rows rows, int count, bq_norm norm, bq_output output) {
    engine->backend->adjust(engine, normed(rows, count, norm), engine->architecture.width, output);
}

// A mixer's or an FFN's result goes to the first, and the second follows it.
static bq_output branch_output(const bq_engine *engine, const bq_layer *layer) {
    return layer->spec.norm_place == BQ_NORM_AROUND ? bq_stored(engine->branch)
                                                    : added(engine->residual, layer->spec.residual_scale);
}

static void end_branch(bq_engine *engine, const bq_layer *layer, int rows, bq_norm norm) {
    if (layer->spec.norm_place == BQ_NORM_AROUND)
        normalise(engine, engine->branch, rows, norm, added(engine->residual, layer->spec.residual_scale));
    if (layer->spec.norm_place == BQ_NORM_AFTER)
        normalise(engine, engine->residual, rows, norm, bq_stored(engine->residual));
}

void bq_mix(bq_engine *engine, const bq_batch *batch, const bq_layer *layer) {
    if (!batch->resumes)
        engine->backend->multiply(engine, normed(engine->residual, batch->row_count, layer->mixer_norm),
                                  layer->mixer_in, layer->mixer_inputs, bq_stored(engine->projected));
    engine->backend->mix[layer->spec.mixer](engine, batch, layer);
}

// The dense FFN's first product. Returns its second's input.
static bq_input expand(bq_engine *engine, const bq_layer *layer, bq_input input) {
    const bq_ffn_spec *spec = &layer->spec.ffn;
    const int first = spec->ungated ? BQ_FFN_UP : BQ_FFN_GATE;
    engine->backend->multiply(engine, input, &layer->ffn.in[first], BQ_FFN_INPUTS - first, bq_stored(engine->hidden));
    return (bq_input){from_column(engine->hidden, spec->ungated ? 0 : bq_padded_rows(spec->width)),
                      input.count,
                      .gates = spec->ungated ? NULL : engine->hidden.values,
                      .activation = spec->activation,
                      .bias = layer->ffn.in_biases[BQ_FFN_UP],
                      .gate_bias = layer->ffn.in_biases[BQ_FFN_GATE]};
}

static void contract(bq_engine *engine, const bq_layer *layer, bq_input hidden, bq_output output) {
    engine->backend->multiply(engine, hidden, &layer->ffn.out, 1, biased(output, layer->ffn.out_bias));
}

// The routed experts may add to the rows that all read, so the shared one begins before them and ends after them.
static void run_experts(bq_engine *engine, const bq_layer *layer, bq_input input, bq_output output) {
    const bq_experts_spec *spec = &layer->spec.experts;
    const bq_experts *experts = &layer->experts;
    const int rows = engine->routed_rows[layer - engine->layers] = input.count;
    const bq_rows scores = engine->mixed;
    engine->backend->multiply(engine, spec->own_norms ? normed(input.rows, rows, experts->router_norm) : input,
                              experts->router, 1 + spec->shared_gate, biased(bq_stored(scores), experts->router_bias));
    bq_input shared = layer->spec.ffn.width ? expand(engine, layer, input) : (bq_input){0};
    if (spec->shared_gate) shared.row_gates = from_column(scores, bq_padded_rows(spec->count));
    engine->backend->experts(engine, layer, spec->own_norms ? normed(input.rows, rows, experts->input_norm) : input,
                             scores, output);
    if (spec->own_norms) {
        normalise(engine, output.rows, rows, experts->output_norm, output);
        contract(engine, layer, shared, bq_stored(engine->mixed));
        normalise(engine, engine->mixed, rows, experts->shared_norm, added(output.rows, 1));
    } else if (shared.count) {
        contract(engine, layer, shared, added(output.rows, output.scale));
    }
}

void bq_embed_for_layers(bq_engine *engine, const bq_batch *batch) {
    const bq_backend *backend = engine->backend;
    const bq_architecture *a = &engine->architecture;
    const int width = a->layer_input_width;
    const float half = sqrtf(0.5f); // of the variance, for each of the two terms
    backend->embed(engine, batch, (bq_embedding){&engine->embedding, a->embedding_scale, .out = engine->branch});
    backend->embed(engine, batch,
                   (bq_embedding){&engine->layer_embedding, sqrtf((float)width) * half, .out = engine->layer_inputs});
    backend->multiply(engine, (bq_input){engine->branch, .count = batch->row_count}, &engine->layer_mixing, 1,
                      (bq_output){engine->projected, .scale = 1 / sqrtf((float)a->width)});
    for (int l = batch->layers.first; l < batch->layers.end; l++)
        backend->adjust(engine,
                        normed(from_column(engine->projected, l * width), batch->row_count, engine->layer_mixing_norm),
                        width, added(from_column(engine->layer_inputs, l * width), half));
}

static void add_layer_input(bq_engine *engine, const bq_layer *layer, int rows) {
    const int width = engine->architecture.layer_input_width;
    const bq_rows own = from_column(engine->layer_inputs, (int)(layer - engine->layers) * width);
    const bq_rows gates = from_column(engine->layer_inputs, engine->architecture.layer_count * width);
    engine->backend->multiply(engine, (bq_input){engine->residual, .count = rows}, &layer->layer_input_gate, 1,
                              bq_stored(gates));
    engine->backend->multiply(engine,
                              (bq_input){own, rows, .gates = gates.values, .activation = layer->spec.ffn.activation},
                              &layer->layer_input_out, 1, bq_stored(engine->branch));
    normalise(engine, engine->branch, rows, layer->layer_input_norm, added(engine->residual, 1));
}

void bq_end_mixer(bq_engine *engine, const bq_layer *layer, int rows) {
    engine->backend->multiply(engine, (bq_input){engine->mixed, .count = rows}, &layer->mixer_out, 1,
                              biased(branch_output(engine, layer), layer->mixer_bias));
    end_branch(engine, layer, rows, layer->after_mixer_norm);
}

void bq_feed_forward(bq_engine *engine, const bq_layer *layer, int rows) {
    const bq_output output = branch_output(engine, layer);
    const bq_input input = normed(engine->residual, rows, layer->ffn_norm);
    if (layer->spec.experts.count)
        run_experts(engine, layer, input, output);
    else
        contract(engine, layer, expand(engine, layer, input), output);
    end_branch(engine, layer, rows, layer->after_ffn_norm);
    if (engine->architecture.layer_input_width) add_layer_input(engine, layer, rows);
    if (layer->output_scale)
        engine->backend->adjust(engine, (bq_input){engine->residual, .count = rows}, engine->architecture.width,
                                (bq_output){engine->residual, .scale = *layer->output_scale});
}
