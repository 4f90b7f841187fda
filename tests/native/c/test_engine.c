// A small hybrid model with an MTP head, through every call of the engine, for the sanitizers.
#include <math.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "hybrid.h"
#include "model/engine.h"

enum { WIDTH = 128, FFN = 256, VOCAB = 100, HEAD = 32, TOKENS = 290, PAGES = 5, DRAFTS = 3 };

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
    const bq_rope_spec rope = {.dimensions = 16, .base = 1e4};
    const bq_layer_spec attention = hybrid_layer(BQ_ATTENTION, HEAD, FFN, rope);
    const bq_layer_spec layers[] = {hybrid_layer(BQ_DELTA_NET, HEAD, FFN, rope), attention, attention};
    bq_architecture architecture = two_layers(layers, WIDTH, VOCAB, 64);
    architecture.draft_head = architecture.grouped_values = true;
    bq_engine *engine = bq_engine_new(&architecture, &capacity);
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
        *(volatile uint8_t *)engine->layers[1].ffn.out.panels = 0;
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status != 0);
}

// Through buffers of the exact size.
static void hand_over(bq_engine *to, bq_engine *from, const int32_t *pages, int position, bq_layers layers) {
    bq_sizes sizes;
    CHECK(bq_engine_part_sizes(from, layers, &sizes));
    void *page = malloc(sizes.page_bytes), *state = malloc(sizes.state_bytes);
    for (int left = position; left > 0; left -= BQ_PAGE_TOKENS, pages++) {
        CHECK(bq_engine_export_page(from, *pages, left < BQ_PAGE_TOKENS ? left : BQ_PAGE_TOKENS, layers, page,
                                    sizes.page_bytes));
        CHECK(bq_engine_import_page(to, *pages, layers, page, sizes.page_bytes));
    }
    CHECK(bq_engine_export_state(from, 0, position, layers, state, sizes.state_bytes));
    CHECK(bq_engine_import_state(to, 0, position, layers, state, sizes.state_bytes));
    free(page), free(state);
}

#define SPAN(...) (&(bq_span){__VA_ARGS__, .pages = pages[0], .page_count = PAGES})

static void run(bq_kv_type kv_type) {
    static const int32_t pages[2][PAGES] = {{9, 7, 5, 3, 1}, {0, 2, 4, 6, 8}};
    int32_t tokens[TOKENS];
    for (int i = 0; i < TOKENS; i++) tokens[i] = i * 37 % VOCAB;
    float expected[VOCAB];
    bq_logits logits;

    bq_engine *engine = new_engine(kv_type, 1);
    weights_are_read_only(engine);
    CHECK(bq_engine_step(engine, SPAN(tokens, TOKENS, 0, .logit_rows = 1), 1, TRUNK, &logits));
    memcpy(expected, logits.values, sizeof expected);
    CHECK(isfinite(expected[0]) && expected[0] != expected[1]);
    bq_engine_free(engine);

    // The same tokens again: threaded, in pieces, with drafts of which two stand, and twice over from a copy.
    engine = new_engine(kv_type, 3);
    CHECK(bq_engine_step(engine, SPAN(tokens, 270, 0, .draft_rows = DRAFTS), 1, TRUNK, &logits));
    CHECK(bq_engine_draft(engine, SPAN(tokens + 269, 1, 269, .logit_rows = 1), 1, false, &logits));
    CHECK(bq_engine_draft(engine, SPAN(tokens, 1, 270, .logit_rows = 1), 1, true, &logits));
    CHECK(bq_engine_step(engine, SPAN(tokens + 269, 8, 269, .logit_rows = 8, .draft_rows = DRAFTS), 1, TRUNK, &logits));
    CHECK(bq_engine_copy_state(engine, 1, 0, 275));
    CHECK(bq_engine_move_cells(engine, &(bq_cells){pages[1], PAGES, 30}, &(bq_cells){pages[0], PAGES, 0}, 275));
    CHECK(bq_engine_move_cells(engine, &(bq_cells){pages[1], PAGES, 0}, &(bq_cells){pages[0], PAGES, 0}, 275));
    CHECK(bq_engine_copy_page(engine, pages[1][0], pages[0][0]));
    bq_engine *other = new_engine(kv_type, 2);
    hand_over(other, engine, pages[0], 275, (bq_layers){0, 1});
    hand_over(other, engine, pages[0], 275, (bq_layers){1, 3});
    bq_span rest[] = {*SPAN(tokens + 275, 15, 275, .logit_rows = 1), *SPAN(tokens + 275, 15, 275, .logit_rows = 1)};
    rest[1].pages = pages[1], rest[1].state = 1;
    CHECK(bq_engine_step(engine, rest, 2, TRUNK, &logits) && logits.rows == 2);
    CHECK(!memcmp(logits.values, expected, sizeof expected));
    CHECK(!memcmp(logits.values + logits.pitch, expected, sizeof expected));
    bq_engine_free(engine);

    // And once more in another engine, a layer at a time.
    float vectors[15 * WIDTH];
    bq_span span = rest[0];
    span.logit_rows = 15;
    CHECK(bq_engine_step_to_vectors(other, &span, 1, (bq_layers){0, 1}, false, vectors));
    span.logit_rows = 1, span.vectors = vectors;
    CHECK(bq_engine_step(other, &span, 1, (bq_layers){1, 2}, &logits));
    CHECK(!memcmp(logits.values, expected, sizeof expected));
    bq_engine_free(other);
}

int main(void) {
    run(BQ_KV_Q8);
    run(BQ_KV_F16);
    CHECK(bq_live_handles() == 0);
    return 0;
}
