// Takes tensors by role, checks each against its layer, and hands it to the back end.
#include <stdio.h>

#include "core/handle.h"
#include "core/numbers.h"
#include "core/portable_math.h"
#include "model/engine.h"

typedef enum { AS_STORED, NEGATED_EXP, ROPE_DIVISORS } conversion;

// Where a tensor goes: into a matrix, or into an array of floats, which is stored transposed and may be a norm's.
typedef struct {
    const char *name;
    int rows, columns;
    bq_matrix *matrix;
    const float **floats;
    conversion convert;
    bq_norm *norm;
    bq_norm_spec norm_spec;
    bool optional;
} destination;

enum { MAX_DESTINATIONS = 24 };

// Each of these appends to `next`. A lister returns the end of what it wrote.
#define MATRIX(name, rows, columns, ...)                                                                               \
    *next++ = (destination) { name, rows, columns, .matrix = &__VA_ARGS__ }
#define FLOATS(name, rows, columns, ...)                                                                               \
    *next++ = (destination) { name, rows, columns, .floats = &__VA_ARGS__ }
#define NORM(name, columns, to, ...) FLOATS(name, 1, columns, to.weights, .norm = &to, .norm_spec = __VA_ARGS__)

static destination *list_globals(bq_engine *engine, destination *next) {
    const bq_architecture *a = &engine->architecture;
    MATRIX("token_embd.weight", a->vocab_size, a->width, engine->embedding);
    MATRIX("output.weight", a->vocab_size, a->width, engine->output, .optional = true);
    NORM("output_norm.weight", a->width, engine->output_norm, a->output_norm);
    if (engine->kind_count)
        FLOATS("rope_freqs.weight", 1, engine->kinds->spec->rope.dimensions / 2, engine->rope_divisors, ROPE_DIVISORS,
               .optional = true);
    return next;
}

static destination *list_delta_net(int width, bq_layer *layer, destination *next) {
    const bq_delta_net_spec *d = &layer->spec.delta_net;
    MATRIX("attn_qkv.weight", bq_conv_channels(d), width, layer->mixer_in[BQ_DELTA_QKV]);
    MATRIX("attn_gate.weight", bq_delta_width(d), width, layer->mixer_in[BQ_DELTA_GATE]);
    MATRIX("ssm_alpha.weight", d->value_heads, width, layer->mixer_in[BQ_DELTA_ALPHA]);
    MATRIX("ssm_beta.weight", d->value_heads, width, layer->mixer_in[BQ_DELTA_BETA]);
    MATRIX("ssm_out.weight", width, bq_delta_width(d), layer->mixer_out);
    FLOATS("ssm_conv1d.weight", bq_conv_channels(d), d->conv_kernel, layer->conv);
    FLOATS("ssm_a", 1, d->value_heads, layer->decay_rate);
    FLOATS("ssm_a_log", 1, d->value_heads, layer->decay_rate, NEGATED_EXP); // a checkpoint's form of the same
    FLOATS("ssm_dt.bias", 1, d->value_heads, layer->decay_bias);
    NORM("ssm_norm.weight", d->head_size, layer->delta_norm, {.epsilon = layer->spec.norm.epsilon});
    return next;
}

static destination *list_attention(int width, bq_layer *layer, destination *next) {
    const bq_attention_spec *a = &layer->spec.attention;
    MATRIX("attn_q.weight", bq_query_width(a), width, layer->mixer_in[BQ_QUERY]);
    MATRIX("attn_k.weight", bq_kv_width(a), width, layer->mixer_in[BQ_KEY]);
    MATRIX("attn_v.weight", bq_kv_width(a), width, layer->mixer_in[BQ_VALUE]);
    MATRIX("attn_output.weight", width, bq_attention_width(a), layer->mixer_out);
    if (a->qk_norm) {
        NORM("attn_q_norm.weight", a->head_size, layer->query_norm, layer->spec.norm);
        NORM("attn_k_norm.weight", a->head_size, layer->key_norm, layer->spec.norm);
    }
    if (a->bias) {
        FLOATS("attn_q.bias", 1, bq_query_width(a), layer->biases[BQ_QUERY]);
        FLOATS("attn_k.bias", 1, bq_kv_width(a), layer->biases[BQ_KEY]);
        FLOATS("attn_v.bias", 1, bq_kv_width(a), layer->biases[BQ_VALUE]);
    }
    return next;
}

static destination *list_draft_head(const bq_architecture *a, bq_norm_spec norm, bq_draft_head *head,
                                    destination *next) {
    MATRIX("nextn.eh_proj.weight", a->width, 2 * a->width, head->join);
    NORM("nextn.enorm.weight", a->width, head->token_norm, norm);
    NORM("nextn.hnorm.weight", a->width, head->hidden_norm, norm);
    NORM("nextn.shared_head_norm.weight", a->width, head->output_norm, norm, .optional = true);
    MATRIX("nextn.embed_tokens.weight", a->vocab_size, a->width, head->embedding, .optional = true);
    MATRIX("nextn.shared_head_head.weight", a->vocab_size, a->width, head->output, .optional = true);
    return next;
}

// The tensors of a layer, or for -1 those outside the layers.
static destination *list_destinations(bq_engine *engine, int index, destination *next) {
    const bq_architecture *a = &engine->architecture;
    if (index < 0) return list_globals(engine, next);
    if (index >= bq_all_layers(a)) return next;
    bq_layer *layer = &engine->layers[index];
    const bq_layer_spec *spec = &layer->spec;
    NORM("attn_norm.weight", a->width, layer->mixer_norm, spec->norm);
    NORM("ffn_norm.weight", a->width, layer->ffn_norm, spec->norm);
    MATRIX("ffn_gate.weight", spec->ffn.width, a->width, layer->ffn_in[BQ_FFN_GATE]);
    MATRIX("ffn_up.weight", spec->ffn.width, a->width, layer->ffn_in[BQ_FFN_UP]);
    MATRIX("ffn_down.weight", a->width, spec->ffn.width, layer->ffn_out);
    if (index == a->layer_count) next = list_draft_head(a, spec->norm, &engine->head, next);
    return (spec->mixer == BQ_ATTENTION ? list_attention : list_delta_net)(a->width, layer, next);
}

static bool is_loaded(const destination *to) { return to->matrix ? to->matrix->panels != NULL : *to->floats != NULL; }

static bool refuse(int layer, const char *name, const char *fault) {
    return layer < 0 ? bq_fail("tensor %.100s %s", name, fault)
                     : bq_fail("tensor blk.%d.%.100s %s", layer, name, fault);
}

uint64_t bq_tensor_bytes(const bq_tensor *tensor) {
    if (!bq_stored_bytes(tensor)) return 0;
    // Norms and biases have one row, and a convolution has too few columns for any matrix.
    bool is_array = tensor->rows == 1 || tensor->columns % BQ_Q8_GROUP;
    return bq_round_up(is_array ? sizeof(float) * tensor->rows * tensor->columns : bq_matrix_bytes(tensor),
                       BQ_CACHE_LINE);
}

// Matrices of one width share one sign vector, which is how a product knows that they can share a transform.
static const float *find_signs(bq_engine *engine, const bq_tensor *tensor) {
    for (int i = 0; i < BQ_MAX_SIGN_VECTORS; i++) {
        if (engine->signs[i].width == tensor->columns) return engine->signs[i].values;
        if (engine->signs[i].width) continue;
        float *values = bq_arena_take(&engine->weights, tensor->columns * sizeof *values);
        if (!values) return NULL;
        for (int column = 0; column < tensor->columns; column++) values[column] = tensor->signs[column];
        engine->signs[i].width = tensor->columns;
        return engine->signs[i].values = engine->backend->load_floats(engine, values, tensor->columns);
    }
    bq_fail("rotated tensors have more than %d input widths", BQ_MAX_SIGN_VECTORS);
    return NULL;
}

static bool load_matrix(bq_engine *engine, int layer, const destination *to, const bq_tensor *tensor,
                        const void *data) {
    const float *signs = NULL;
    if (tensor->signs) {
        const int block = engine->architecture.hadamard_block;
        if (block < BQ_LANES || block & (block - 1) || tensor->columns % block)
            return refuse(layer, to->name,
                          "needs a Hadamard block that divides its width and is a power of two from 16");
        if (!(signs = find_signs(engine, tensor))) return false;
    }
    if (!engine->backend->load_matrix(engine, to->matrix, tensor, data)) return false;
    to->matrix->signs = signs;
    return true;
}

static bool load_floats(bq_engine *engine, int layer, const destination *to, const bq_tensor *tensor,
                        const void *data) {
    if (tensor->type > BQ_BF16 || tensor->signs) return refuse(layer, to->name, "must be plain F32, F16 or BF16");
    float *values = bq_arena_take(&engine->weights, sizeof *values * to->rows * to->columns);
    if (!values) return false;
    for (size_t row = 0; row < (size_t)to->rows; row++)
        for (size_t column = 0; column < (size_t)to->columns; column++)
            values[column * to->rows + row] = bq_stored_float(tensor->type, data, row * to->columns + column);
    for (int i = 0; i < to->columns; i++) {
        if (to->norm) values[i] += to->norm_spec.offset;
        if (to->convert == NEGATED_EXP) values[i] = (float)-bq_exp(values[i]);
        for (int k = 0; to->convert == ROPE_DIVISORS && k < engine->kind_count; k++)
            engine->kinds[k].frequencies[i] /= values[i];
    }
    if (to->norm) to->norm->epsilon = to->norm_spec.epsilon;
    return (*to->floats = engine->backend->load_floats(engine, values, (size_t)to->rows * to->columns));
}

bool bq_engine_load(bq_engine *engine, int32_t layer, const char *name, const bq_tensor *tensor, const void *data,
                    uint64_t data_bytes) {
    if (engine->sealed) return refuse(layer, name, "comes after the engine was sealed");
    destination all[MAX_DESTINATIONS];
    for (const destination *to = all, *end = list_destinations(engine, layer, all); to < end; to++) {
        if (strcmp(to->name, name)) continue;
        if (is_loaded(to)) return refuse(layer, name, "is loaded twice");
        if (tensor->rows != to->rows || tensor->columns != to->columns) {
            char fault[100];
            snprintf(fault, sizeof fault, "is %d x %d, not %d x %d", tensor->rows, tensor->columns, to->rows,
                     to->columns);
            return refuse(layer, name, fault);
        }
        if (!data_bytes || data_bytes != bq_stored_bytes(tensor))
            return refuse(layer, name, "does not have the size that its type and shape need");
        return (to->matrix ? load_matrix : load_floats)(engine, layer, to, tensor, data);
    }
    return refuse(layer, name, "has no place in this architecture");
}

bool bq_engine_seal(bq_engine *engine) {
    for (int layer = -1; layer < bq_all_layers(&engine->architecture); layer++) {
        destination all[MAX_DESTINATIONS];
        for (const destination *to = all, *end = list_destinations(engine, layer, all); to < end; to++)
            if (!to->optional && !is_loaded(to)) return refuse(layer, to->name, "is missing");
    }
    if (!engine->output.panels) engine->output = engine->embedding; // a tied head; rotated if the table is
    if (!engine->head.embedding.panels) engine->head.embedding = engine->embedding;
    if (!engine->head.output.panels) engine->head.output = engine->output;
    if (!engine->head.output_norm.weights) engine->head.output_norm = engine->output_norm;
    for (bq_layer *layer = engine->layers; layer < engine->layers + engine->architecture.layer_count; layer++)
        layer->regroups =
            !layer->spec.delta_net.grouped_heads && engine->architecture.grouped_values && layer->mixer_out.signs;
    return engine->sealed = bq_arena_make_read_only(&engine->weights);
}
