// A small hybrid model with an MTP head, through every call of the engine, for the sanitizers.
#include <math.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "core/numbers.h"
#include "model/model.h"

enum { WIDTH = 128, FFN = 256, VOCAB = 100, HEAD = 32, TOKENS = 290, PAGES = 5, DRAFTS = 3 };

static const bool RECURRENT[] = {true, false};
static const bq_architecture ARCHITECTURE = {
    .layers = 2,
    .width = WIDTH,
    .ffn_width = FFN,
    .vocab_size = VOCAB,
    .recurrent = RECURRENT,
    .norm_epsilon = 1e-6f,
    .draft_head = true,
    .heads = 4,
    .kv_heads = 2,
    .head_size = HEAD,
    .rope_dimensions = 16,
    .rope_base = 1e4,
    .gated_attention = true,
    .qk_norm = true,
    .delta_key_heads = 2,
    .delta_value_heads = 4,
    .delta_head_size = HEAD,
    .conv_taps = 4,
    .grouped_values = true,
    .hadamard_block = 64,
};

static uint32_t seed;
static uint32_t next_random(void) { return (seed = seed * 1664525 + 1013904223) >> 8; }

static void load(bq_engine *engine, int layer, const char *name, bq_type type, int rows, int columns) {
    static int8_t signs[FFN];
    for (int i = 0; i < FFN; i++) signs[i] = i % 3 ? 1 : -1;
    const bq_tensor tensor = {type, rows, columns, .signs = type == BQ_PQ2_0 ? signs : NULL};
    const size_t bytes = bq_stored_bytes(&tensor);
    uint8_t *data = malloc(bytes); // of the exact size, so that ASan sees a read past the end
    for (size_t i = 0; i < bytes; i++) data[i] = (uint8_t)next_random();
    for (size_t i = 0; type != BQ_F32 && i < bytes; i += 34) data[i + 1] = type == BQ_Q8_0 ? 0x14 : 0x28; // the scales
    for (size_t i = 0; type == BQ_F32 && i < bytes / 4; i++)
        ((float *)data)[i] = (float)(next_random() % 200) / 100 - 1;
    CHECK(bq_engine_load(engine, layer, name, &tensor, data, bytes));
    free(data);
}

static void load_layer(bq_engine *engine, int layer) {
    const bq_type type = layer == 2 ? BQ_Q8_0 : BQ_PQ2_0;
    load(engine, layer, "attn_norm.weight", BQ_F32, 1, WIDTH);
    load(engine, layer, "ffn_norm.weight", BQ_F32, 1, WIDTH);
    load(engine, layer, "ffn_gate.weight", type, FFN, WIDTH);
    load(engine, layer, "ffn_up.weight", BQ_Q8_0, FFN, WIDTH);
    load(engine, layer, "ffn_down.weight", type, WIDTH, FFN);
    if (layer == 0) {
        load(engine, layer, "attn_qkv.weight", type, 8 * HEAD, WIDTH);
        load(engine, layer, "attn_gate.weight", type, 4 * HEAD, WIDTH);
        load(engine, layer, "ssm_alpha.weight", BQ_F32, 4, WIDTH);
        load(engine, layer, "ssm_beta.weight", BQ_F32, 4, WIDTH);
        load(engine, layer, "ssm_out.weight", type, WIDTH, 4 * HEAD);
        load(engine, layer, "ssm_conv1d.weight", BQ_F32, 8 * HEAD, 4);
        load(engine, layer, "ssm_a_log", BQ_F32, 1, 4);
        load(engine, layer, "ssm_dt.bias", BQ_F32, 1, 4);
        load(engine, layer, "ssm_norm.weight", BQ_F32, 1, HEAD);
        return;
    }
    load(engine, layer, "attn_q.weight", type, 8 * HEAD, WIDTH);
    load(engine, layer, "attn_k.weight", type, 2 * HEAD, WIDTH);
    load(engine, layer, "attn_v.weight", type, 2 * HEAD, WIDTH);
    load(engine, layer, "attn_output.weight", type, WIDTH, 4 * HEAD);
    load(engine, layer, "attn_q_norm.weight", BQ_F32, 1, HEAD);
    load(engine, layer, "attn_k_norm.weight", BQ_F32, 1, HEAD);
}

static bq_engine *new_engine(bq_kv_type kv_type, int threads) {
    const bq_capacity capacity = {.kv_type = kv_type,
                                  .threads = threads,
                                  .pages = 2 * PAGES,
                                  .states = 2,
                                  .max_rows = TOKENS,
                                  .max_logit_rows = 8,
                                  .drafting_states = 2,
                                  .max_draft_rows = DRAFTS,
                                  .weight_bytes = 1 << 20};
    bq_engine *engine = bq_engine_new(&ARCHITECTURE, &capacity);
    CHECK(engine);
    seed = 1;
    load(engine, -1, "token_embd.weight", BQ_PQ2_0, VOCAB, WIDTH);
    load(engine, -1, "output_norm.weight", BQ_F32, 1, WIDTH);
    for (int layer = 0; layer < 3; layer++) load_layer(engine, layer);
    load(engine, 2, "nextn.eh_proj.weight", BQ_Q8_0, WIDTH, 2 * WIDTH);
    load(engine, 2, "nextn.enorm.weight", BQ_F32, 1, WIDTH);
    load(engine, 2, "nextn.hnorm.weight", BQ_F32, 1, WIDTH);
    CHECK(bq_engine_seal(engine));
    return engine;
}

static void weights_are_read_only(const bq_engine *engine) {
    pid_t child = fork();
    if (!child) {
        close(STDERR_FILENO); // a sanitizer would report the fault
        *(volatile uint8_t *)engine->layers[1].ffn_out.panels = 0;
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status != 0);
}

static void run(bq_kv_type kv_type) {
    static const int32_t pages[2][PAGES] = {{9, 7, 5, 3, 1}, {0, 2, 4, 6, 8}};
    int32_t tokens[TOKENS];
    for (int i = 0; i < TOKENS; i++) tokens[i] = i * 37 % VOCAB;
    float expected[VOCAB];
    bq_logits logits;

    bq_engine *engine = new_engine(kv_type, 1);
    weights_are_read_only(engine);
    const size_t scratch_at_rest = bq_round_up(engine->scratch.used, BQ_CACHE_LINE);
    CHECK(bq_engine_step(engine, &(bq_span){tokens, TOKENS, 0, pages[0], PAGES, 0, 1, 0}, 1, &logits));
    memcpy(expected, logits.values, sizeof expected);
    CHECK(isfinite(expected[0]) && expected[0] != expected[1] && engine->scratch.used == scratch_at_rest);
    bq_engine_free(engine);

    // The same tokens again: threaded, in pieces, with drafts of which two stand, and twice over from a copy.
    engine = new_engine(kv_type, 3);
    CHECK(bq_engine_step(engine, &(bq_span){tokens, 270, 0, pages[0], PAGES, 0, 0, DRAFTS}, 1, &logits));
    CHECK(bq_engine_draft(engine, &(bq_span){tokens + 269, 1, 269, pages[0], PAGES, 0, 1, 0}, 1, false, &logits));
    CHECK(bq_engine_draft(engine, &(bq_span){tokens, 1, 270, pages[0], PAGES, 0, 1, 0}, 1, true, &logits));
    CHECK(bq_engine_step(engine, &(bq_span){tokens + 269, 8, 269, pages[0], PAGES, 0, 8, DRAFTS}, 1, &logits));
    CHECK(bq_engine_copy_state(engine, 1, 0, 275));
    CHECK(bq_engine_move_cells(engine, &(bq_cells){pages[1], PAGES, 30}, &(bq_cells){pages[0], PAGES, 0}, 275));
    CHECK(bq_engine_move_cells(engine, &(bq_cells){pages[1], PAGES, 0}, &(bq_cells){pages[0], PAGES, 0}, 275));
    CHECK(bq_engine_copy_page(engine, pages[1][0], pages[0][0]));
    const bq_span rest[] = {{tokens + 275, 15, 275, pages[0], PAGES, 0, 1, 0},
                            {tokens + 275, 15, 275, pages[1], PAGES, 1, 1, 0}};
    CHECK(bq_engine_step(engine, rest, 2, &logits) && logits.rows == 2);
    CHECK(!memcmp(logits.values, expected, sizeof expected));
    CHECK(!memcmp(logits.values + logits.pitch, expected, sizeof expected));
    bq_engine_free(engine);
}

int main(void) {
    run(BQ_KV_Q8);
    run(BQ_KV_F16);
    CHECK(bq_live_handles() == 0);
    return 0;
}
