// Experts, windows, convolutions and attention both ways, through every call that differs for them, for the sanitizers.
#include <math.h>
#include <string.h>

#include "check.h"
#include "model/roles.h"

enum { WIDTH = 64, VOCAB = 100, TOKENS = 300, PAGES = 5, DRAFTS = 3, INPUTS = 37, OUTPUTS = 5 };

static const int32_t pages[PAGES] = {4, 2, 0, 1, 3};
static int32_t tokens[TOKENS];

#define SPAN(first, count, ...) (&(bq_span){tokens + (first), count, first, pages, PAGES, __VA_ARGS__})

static void load_all(bq_engine *engine, int layer) {
    static bq_roles roles;
    uint32_t seed = (uint32_t)layer;
    bq_list_roles(engine, layer, &roles);
    for (const bq_role *role = roles.all; role < roles.all + roles.count; role++) {
        if (role->optional) continue;
        const bq_tensor tensor = {BQ_F32, role->rows, role->columns, .to_q8 = layer % 2};
        const size_t count = (size_t)role->rows * role->columns;
        float *values = malloc(count * sizeof *values); // of the exact size, so that ASan sees a read past the end
        for (size_t i = 0; i < count; i++)
            values[i] = (float)((seed = seed * 1664525 + 1013904223) >> 24) / 512 - 0.25f;
        CHECK(bq_engine_load(engine, layer, role->name, &tensor, values, count * sizeof *values));
        free(values);
    }
}

static bq_engine *new_engine(const bq_architecture *a, bq_kv_type kv_type, int threads, int rows) {
    const bq_capacity capacity = {kv_type, threads, PAGES, 2, rows, 1, 2, DRAFTS, .weight_bytes = 8 << 20};
    bq_engine *engine = bq_engine_new(a, &capacity);
    CHECK(engine);
    for (int layer = -1; layer < a->layer_count; layer++) load_all(engine, layer);
    CHECK(bq_engine_seal(engine));
    return engine;
}

static bq_layer_spec attention_layer(int head_size) {
    return (bq_layer_spec){.attention = {4, 2, head_size, .rope = {16, .base = 1e4}, .bias = true, .output_bias = true},
                           .ffn = {96, BQ_GELU_TANH},
                           .norm.epsilon = 1e-6f,
                           .residual_scale = 1};
}

static bq_architecture model_of(const bq_layer_spec *layers, int count) {
    return (bq_architecture){
        WIDTH, VOCAB, count, .layers = layers, .output_norm = layers->norm, .embedding_scale = 1, .logit_scale = 1};
}

static void run_decoder(bq_kv_type kv_type) {
    bq_layer_spec layers[] = {attention_layer(32), attention_layer(512), attention_layer(32), attention_layer(32)};
    layers[0].attention.window = layers[3].attention.window = 70;
    layers[0].attention.sinks = layers[3].attention.shares_kv = true;
    layers[0].experts = (bq_experts_spec){5, 2, 32, BQ_CLAMPED_SWIGLU, .weight_scale = 1, .bias = true};
    layers[1].experts = (bq_experts_spec){33, 3, 64, BQ_GELU, .normalised = true, .weight_scale = 1, .own_norms = true};
    layers[1].attention.value_norm = layers[1].attention.values_from_keys = layers[1].scaled_output = true;
    layers[1].norm_place = BQ_NORM_AROUND;
    layers[2].experts =
        (bq_experts_spec){4, 4, 32, BQ_SILU, true, .weight_scale = 2, .choice_bias = true, .shared_gate = true};
    layers[2].mixer = BQ_SHORT_CONV, layers[2].short_conv.conv_kernel = 3;
    bq_architecture a = model_of(layers, 4);
    a.logit_cap = 3, a.layer_input_width = 32;
    const bq_layers trunk = {0, a.layer_count};
    float expected[VOCAB];
    bq_logits logits;
    bq_sizes sizes;

    bq_engine *whole = new_engine(&a, kv_type, 1, TOKENS), *pieces = new_engine(&a, kv_type, 3, 20);
    CHECK(bq_engine_step(whole, SPAN(0, TOKENS, .logit_rows = 1), 1, trunk, &logits));
    memcpy(expected, logits.values, sizeof expected);
    CHECK(isfinite(expected[0]) && expected[0] != expected[1]);

    // The same tokens with drafts of which one stands, round a shorter ring, and at last from its exported state.
    for (int first = 0; first < 288; first += 18)
        CHECK(bq_engine_step(pieces, SPAN(first, 20, .draft_rows = DRAFTS), 1, trunk, &logits));
    CHECK(bq_engine_part_sizes(pieces, trunk, &sizes));
    uint8_t *state = malloc(sizes.state_bytes);
    CHECK(bq_engine_export_state(pieces, 0, 288, trunk, state, sizes.state_bytes));
    CHECK(bq_engine_import_state(whole, 1, 288, trunk, state, sizes.state_bytes));
    CHECK(bq_engine_step(whole, SPAN(288, 12, .state = 1, .logit_rows = 1), 1, trunk, &logits));
    CHECK(!memcmp(logits.values, expected, sizeof expected));
    CHECK(bq_engine_move_state(pieces, 0, 30) && bq_engine_move_state(pieces, 0, 299));
    CHECK(bq_engine_step(pieces, SPAN(299, 1, .logit_rows = 1), 1, trunk, &logits) && isfinite(logits.values[0]));
    free(state), bq_engine_free(whole), bq_engine_free(pieces);
}

static void run_encoder(void) {
    bq_layer_spec layer = attention_layer(48);
    layer.attention.both_ways = layer.attention.rope.grid = layer.norm.centred = true;
    layer.ffn = (bq_ffn_spec){75, BQ_GELU, true, true}, layer.norm_place = BQ_NORM_AFTER;
    bq_architecture a = model_of(&layer, 1);
    a.position_rows = TOKENS + 2, a.first_position = 2, a.type_rows = 2, a.embedding_norm = layer.norm;
    a.projections[0] = (bq_projection_spec){INPUTS, OUTPUTS, true, .activation = BQ_TANH};
    static float whole[TOKENS * WIDTH], sliced[TOKENS * WIDTH], projected[TOKENS * OUTPUTS];

    bq_engine *engine = new_engine(&a, BQ_KV_Q8, 3, TOKENS);
    CHECK(bq_engine_step_to_vectors(engine, SPAN(0, TOKENS, .logit_rows = TOKENS, .pair_at = 9), 1, (bq_layers){0, 1},
                                    false, whole));
    CHECK(bq_engine_step_to_vectors(engine, SPAN(0, TOKENS, .pair_at = 9), 1, (bq_layers){0, 1}, false, NULL));
    for (int row = 0; row < TOKENS; row += 100) CHECK(bq_engine_next_vectors(engine, 100, false, sliced + row * WIDTH));
    CHECK(isfinite(whole[0]) && whole[0] != whole[1] && !memcmp(whole, sliced, sizeof whole));
    CHECK(bq_engine_project(engine, 0, whole, TOKENS, projected) && fabsf(projected[TOKENS * OUTPUTS - 1]) < 1);
    bq_engine_free(engine);
}

int main(void) {
    for (int i = 0; i < TOKENS; i++) tokens[i] = i * 37 % VOCAB;
    run_decoder(BQ_KV_Q8);
    run_decoder(BQ_KV_F16);
    run_encoder();
    CHECK(bq_live_handles() == 0);
    return 0;
}
