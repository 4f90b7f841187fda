#include "model/roles.h"

#include <stdio.h>

static bq_role *add(bq_roles *roles, const char *stem, const char *suffix, bq_role role) {
    snprintf(role.name, sizeof role.name, "%s%s", stem, suffix);
    roles->all[roles->count] = role;
    return &roles->all[roles->count++];
}

static bq_role *matrix(bq_roles *roles, const char *stem, int rows, int columns, bq_matrix *to) {
    return add(roles, stem, ".weight", (bq_role){.rows = rows, .columns = columns, .matrix = to});
}

static bq_role *floats(bq_roles *roles, const char *name, int rows, int columns, const float **to) {
    return add(roles, name, "", (bq_role){.rows = rows, .columns = columns, .floats = to});
}

static void bias(bq_roles *roles, const char *stem, int rows, int columns, const float **to) {
    add(roles, stem, ".bias", (bq_role){.rows = rows, .columns = columns, .floats = to});
}

// `count` matrices of this shape, one after the other, with their biases unless `biases` is NULL.
static void linear(bq_roles *roles, const char *stem, int count, int rows, int columns, bq_matrix *to,
                   const float **biases) {
    matrix(roles, stem, count * rows, columns, to);
    if (biases) bias(roles, stem, count, rows, biases);
}

static bq_role *norm(bq_roles *roles, const char *stem, int width, bq_norm *to, bq_norm_spec spec) {
    if (spec.centred) bias(roles, stem, 1, width, &to->bias);
    return add(roles, stem, ".weight",
               (bq_role){.rows = 1, .columns = width, .floats = &to->weights, .norm = to, .norm_spec = spec});
}

// ---- Outside the layers ----

static void list_embeddings(bq_roles *roles, bq_engine *engine) {
    const bq_architecture *a = &engine->architecture;
    const int all_inputs = a->layer_count * a->layer_input_width;
    if (a->vocab_size) matrix(roles, "token_embd", a->vocab_size, a->width, &engine->embedding);
    if (a->position_rows) floats(roles, "position_embd.weight", a->position_rows, a->width, &engine->positions);
    if (a->type_rows) floats(roles, "token_types.weight", a->type_rows, a->width, &engine->types);
    if (a->embedding_norm.epsilon) norm(roles, "token_embd_norm", a->width, &engine->embedding_norm, a->embedding_norm);
    if (!all_inputs) return;
    matrix(roles, "per_layer_token_embd", a->vocab_size, all_inputs, &engine->layer_embedding);
    matrix(roles, "per_layer_model_proj", all_inputs, a->width, &engine->layer_mixing);
    norm(roles, "per_layer_proj_norm", a->layer_input_width, &engine->layer_mixing_norm, a->output_norm);
}

static void list_projection(bq_roles *roles, int number, const bq_projection_spec *spec, bq_projection *to) {
    char stem[32];
    snprintf(stem, sizeof stem, "projection.%d", number);
    linear(roles, stem, 1, spec->outputs, spec->inputs, &to->matrix, spec->bias ? &to->bias : NULL);
    snprintf(stem, sizeof stem, "projection.%d.norm", number);
    if (spec->norm.epsilon) norm(roles, stem, spec->inputs, &to->norm, spec->norm);
}

static void list_globals(bq_roles *roles, bq_engine *engine) {
    const bq_architecture *a = &engine->architecture;
    list_embeddings(roles, engine);
    if (bq_has_output_norm(engine)) {
        if (a->vocab_size) matrix(roles, "output", a->vocab_size, a->width, &engine->output)->optional = true;
        norm(roles, "output_norm", a->width, &engine->output_norm, a->output_norm);
    }
    for (int k = 0; k < engine->kind_count; k++) {
        const bq_rope_spec *rope = &engine->kinds[k].spec->rope;
        if (!rope->dimensions || rope->ignores_rope_freqs) continue;
        bq_role *role = floats(roles, "rope_freqs.weight", 1, rope->dimensions / 2, &engine->rope_divisors);
        role->convert = BQ_ROPE_DIVISORS, role->optional = true;
        break;
    }
    for (int p = 0; p < BQ_MAX_PROJECTIONS; p++)
        if (a->projections[p].inputs) list_projection(roles, p, &a->projections[p], &engine->projections[p]);
}

// ---- Mixers ----

static void list_attention(bq_roles *roles, int width, bq_layer *layer) {
    static const char *const stems[] = {[BQ_QUERY] = "attn_q", [BQ_KEY] = "attn_k", [BQ_VALUE] = "attn_v"};
    const bq_attention_spec *a = &layer->spec.attention;
    for (int i = 0; i < layer->mixer_inputs; i++)
        linear(roles, stems[i], 1, i == BQ_QUERY ? bq_query_width(a) : bq_kv_width(a), width, &layer->mixer_in[i],
               a->bias ? &layer->biases[i] : NULL);
    linear(roles, "attn_output", 1, width, bq_attention_width(a), &layer->mixer_out,
           a->output_bias ? &layer->mixer_bias : NULL);
    if (a->qk_norm) norm(roles, "attn_q_norm", a->head_size, &layer->query_norm, layer->spec.norm);
    if (a->qk_norm && !a->shares_kv) norm(roles, "attn_k_norm", a->head_size, &layer->key_norm, layer->spec.norm);
    if (a->sinks) floats(roles, "attn_sinks.weight", 1, a->heads, &layer->sinks);
}

static void list_delta_net(bq_roles *roles, int width, bq_layer *layer) {
    const bq_delta_net_spec *d = &layer->spec.delta_net;
    matrix(roles, "attn_qkv", bq_conv_channels(d), width, &layer->mixer_in[BQ_DELTA_QKV]);
    matrix(roles, "attn_gate", bq_delta_width(d), width, &layer->mixer_in[BQ_DELTA_GATE]);
    matrix(roles, "ssm_alpha", d->value_heads, width, &layer->mixer_in[BQ_DELTA_ALPHA]);
    matrix(roles, "ssm_beta", d->value_heads, width, &layer->mixer_in[BQ_DELTA_BETA]);
    matrix(roles, "ssm_out", width, bq_delta_width(d), &layer->mixer_out);
    floats(roles, "ssm_conv1d.weight", bq_conv_channels(d), d->conv_kernel, &layer->conv)->convert = BQ_TRANSPOSED;
    floats(roles, "ssm_a", 1, d->value_heads, &layer->decay_rate);
    floats(roles, "ssm_a_log", 1, d->value_heads, &layer->decay_rate)->convert = BQ_NEGATED_EXP; // a checkpoint's form
    floats(roles, "ssm_dt.bias", 1, d->value_heads, &layer->decay_bias);
    norm(roles, "ssm_norm", d->head_size, &layer->delta_norm, (bq_norm_spec){.epsilon = layer->spec.norm.epsilon});
}

static void list_short_conv(bq_roles *roles, int width, bq_layer *layer) {
    matrix(roles, "shortconv.in_proj", 3 * width, width, layer->mixer_in);
    matrix(roles, "shortconv.out_proj", width, width, &layer->mixer_out);
    floats(roles, "shortconv.conv.weight", width, layer->spec.short_conv.conv_kernel, &layer->conv)->convert =
        BQ_TRANSPOSED;
}

// ---- The rest of a layer ----

static void list_ffn(bq_roles *roles, const char *const stems[3], int count, int width, bq_ffn_spec spec, bq_ffn *to) {
    for (int i = spec.ungated ? BQ_FFN_UP : BQ_FFN_GATE; i < BQ_FFN_INPUTS; i++)
        linear(roles, stems[i], count, spec.width, width, &to->in[i], spec.bias ? &to->in_biases[i] : NULL);
    linear(roles, stems[BQ_FFN_INPUTS], count, width, spec.width, &to->out, spec.bias ? &to->out_bias : NULL);
}

static void list_experts(bq_roles *roles, int width, bq_layer *layer) {
    static const char *const routed[] = {"ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"};
    static const char *const shared[] = {"ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"};
    const bq_experts_spec *e = &layer->spec.experts;
    bq_experts *to = &layer->experts;
    linear(roles, "ffn_gate_inp", 1, e->count, width, &to->router[BQ_ROUTER], e->bias ? &to->router_bias : NULL);
    list_ffn(roles, routed, e->count, width, (bq_ffn_spec){.width = e->width, .bias = e->bias}, &to->all);
    if (e->choice_bias) bias(roles, "exp_probs_b", 1, e->count, &to->choice_bias);
    if (layer->spec.ffn.width) list_ffn(roles, shared, 1, width, layer->spec.ffn, &layer->ffn);
    if (e->shared_gate) matrix(roles, "ffn_gate_inp_shexp", 1, width, &to->router[BQ_SHARED_GATE]);
    if (!e->own_norms) return;
    bq_role *scale = floats(roles, "ffn_gate_inp.scale", 1, width, &to->router_norm.weights);
    scale->convert = BQ_OVER_ROOT_OF_WIDTH, scale->norm = &to->router_norm;
    scale->norm_spec.epsilon = layer->spec.norm.epsilon;
    floats(roles, "ffn_down_exps.scale", 1, e->count, &to->scales);
    norm(roles, "pre_ffw_norm_2", width, &to->input_norm, layer->spec.norm);
    norm(roles, "post_ffw_norm_1", width, &to->shared_norm, layer->spec.norm);
    norm(roles, "post_ffw_norm_2", width, &to->output_norm, layer->spec.norm);
}

static void list_draft_head(bq_roles *roles, const bq_architecture *a, bq_norm_spec spec, bq_draft_head *head) {
    matrix(roles, "nextn.eh_proj", a->width, 2 * a->width, &head->join);
    norm(roles, "nextn.enorm", a->width, &head->token_norm, spec);
    norm(roles, "nextn.hnorm", a->width, &head->hidden_norm, spec);
    norm(roles, "nextn.shared_head_norm", a->width, &head->output_norm, spec)->optional = true;
    matrix(roles, "nextn.embed_tokens", a->vocab_size, a->width, &head->embedding)->optional = true;
    matrix(roles, "nextn.shared_head_head", a->vocab_size, a->width, &head->output)->optional = true;
}

static void list_layer(bq_roles *roles, const bq_architecture *a, bq_layer *layer) {
    static void (*const list_mixer[BQ_MIXERS])(bq_roles *, int, bq_layer *) = {
        [BQ_ATTENTION] = list_attention, [BQ_DELTA_NET] = list_delta_net, [BQ_SHORT_CONV] = list_short_conv};
    static const char *const dense[] = {"ffn_gate", "ffn_up", "ffn_down"};
    const bq_layer_spec *spec = &layer->spec;
    const bool after = spec->norm_place == BQ_NORM_AFTER;
    norm(roles, "attn_norm", a->width, after ? &layer->after_mixer_norm : &layer->mixer_norm, spec->norm);
    norm(roles, "ffn_norm", a->width, after ? &layer->after_ffn_norm : &layer->ffn_norm, spec->norm);
    if (spec->norm_place == BQ_NORM_AROUND) {
        norm(roles, "post_attention_norm", a->width, &layer->after_mixer_norm, spec->norm);
        norm(roles, "post_ffw_norm", a->width, &layer->after_ffn_norm, spec->norm);
    }
    if (spec->experts.count)
        list_experts(roles, a->width, layer);
    else
        list_ffn(roles, dense, 1, a->width, spec->ffn, &layer->ffn);
    list_mixer[spec->mixer](roles, a->width, layer);
    if (spec->scaled_output) floats(roles, "layer_output_scale.weight", 1, 1, &layer->output_scale);
    if (!a->layer_input_width) return;
    matrix(roles, "inp_gate", a->layer_input_width, a->width, &layer->layer_input_gate);
    matrix(roles, "proj", a->width, a->layer_input_width, &layer->layer_input_out);
    norm(roles, "post_norm", a->width, &layer->layer_input_norm, spec->norm);
}

void bq_list_roles(bq_engine *engine, int index, bq_roles *roles) {
    const bq_architecture *a = &engine->architecture;
    roles->count = 0;
    if (index < 0) list_globals(roles, engine);
    if (index < 0 || index >= bq_all_layers(a)) return;
    list_layer(roles, a, &engine->layers[index]);
    if (index == a->layer_count) list_draft_head(roles, a, engine->layers[index].spec.norm, &engine->head);
}
