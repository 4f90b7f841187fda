// A whole small model, with every weight type and both mixers, gives one pinned set of logits on every instruction set.
// Run under emulators, this shows that Arm and x86 agree in everything around the kernels too.
#include <inttypes.h>

#include "core/numbers.h"
#include "hybrid.h"
#include "kernel_checks.h"
#include "model/panels/file_types.h"

// A change that moves these must raise BQ_NUMERICS_VERSION.
static const uint64_t PINNED[] = {[BQ_KV_Q8] = 0x2EAFC1B80DF731B5, [BQ_KV_F16] = 0x4AA253F148376FAD};

enum { WIDTH = 256, HEAD = 64, VALUE_HEADS = 4, CHANNELS = 512, TAPS = 4, VOCABULARY = 75, TOKENS = 70 };

typedef struct {
    int layer;
    const char *name;
    bq_type type;
    int rows, columns;
    bool rotated;
} tensor;

#define ARRAY(layer, name, columns) {layer, name, BQ_F32, 1, columns, false}
#define FEED_FORWARD(layer, gate, up, down)                                                                            \
    ARRAY(layer, "attn_norm.weight", WIDTH), ARRAY(layer, "ffn_norm.weight", WIDTH),                                   \
        {layer, "ffn_gate.weight", gate, WIDTH, WIDTH, false}, {layer, "ffn_up.weight", up, WIDTH, WIDTH, true}, {     \
        layer, "ffn_down.weight", down, WIDTH, WIDTH, false                                                            \
    }

static const tensor TENSORS[] = {
    {-1, "token_embd.weight", BQ_Q4_K, VOCABULARY, WIDTH, true},
    {-1, "output.weight", BQ_Q6_K, VOCABULARY, WIDTH, false},
    ARRAY(-1, "output_norm.weight", WIDTH),

    {0, "attn_q.weight", BQ_Q4_0, 2 * WIDTH, WIDTH, false},
    {0, "attn_k.weight", BQ_Q4_1, 2 * HEAD, WIDTH, false},
    {0, "attn_v.weight", BQ_Q5_0, 2 * HEAD, WIDTH, true},
    {0, "attn_output.weight", BQ_Q5_1, WIDTH, WIDTH, false},
    ARRAY(0, "attn_q_norm.weight", HEAD),
    ARRAY(0, "attn_k_norm.weight", HEAD),
    FEED_FORWARD(0, BQ_Q5_K, BQ_IQ4_NL, BQ_IQ4_XS),

    {1, "attn_qkv.weight", BQ_PQ2_0, CHANNELS, WIDTH, true},
    {1, "attn_gate.weight", BQ_PTQ1_0, WIDTH, WIDTH, true},
    {1, "ssm_alpha.weight", BQ_BF16, VALUE_HEADS, WIDTH, false},
    {1, "ssm_beta.weight", BQ_Q8_0, VALUE_HEADS, WIDTH, false},
    {1, "ssm_out.weight", BQ_Q2_0, WIDTH, WIDTH, true},
    {1, "ssm_conv1d.weight", BQ_F32, CHANNELS, TAPS, false},
    ARRAY(1, "ssm_a", VALUE_HEADS),
    ARRAY(1, "ssm_dt.bias", VALUE_HEADS),
    ARRAY(1, "ssm_norm.weight", HEAD),
    FEED_FORWARD(1, BQ_Q1_0, BQ_TQ1_0, BQ_TQ2_0),
};

enum { TENSOR_COUNT = sizeof TENSORS / sizeof *TENSORS };

// Every 16 bits are a small f16, so that wherever a type keeps its scales, they are sane.
static void *make_data(const tensor *t, size_t bytes) {
    if (t->type == BQ_F32) {
        float *values = random_floats(bytes / sizeof(float), 1);
        for (size_t i = 0; !strcmp(t->name, "ssm_a") && i < bytes / sizeof(float); i++) values[i] = -fabsf(values[i]);
        return values;
    }
    uint16_t *halves = allocate(bytes);
    for (size_t i = 0; i < bytes / 2; i++)
        halves[i] = (uint16_t)(t->type == BQ_BF16 ? bq_float_bits(random_float(0.1f)) >> 16 : random_bits() & 0x9FFF);
    return halves;
}

static size_t data_bytes(const tensor *t) {
    return (size_t)t->rows * t->columns / bq_file_type_of(t->type)->weights * bq_file_type_of(t->type)->bytes;
}

static bq_engine *make_engine(const char *set, bq_kv_type kv_type, void *const *data) {
    const bq_rope_spec rope = {.dimensions = 32, .base = 1e7};
    const bq_layer_spec layers[] = {hybrid_layer(BQ_ATTENTION, HEAD, WIDTH, rope),
                                    hybrid_layer(BQ_DELTA_NET, HEAD, WIDTH, rope)};
    const bq_architecture architecture = two_layers(layers, WIDTH, VOCABULARY, 128);
    const bq_capacity capacity = {.kv_type = kv_type,
                                  .threads = 2,
                                  .pages = 2,
                                  .states = 1,
                                  .max_rows = TOKENS,
                                  .max_logit_rows = 3,
                                  .weight_bytes = 1 << 20,
                                  .instruction_set = set};
    bq_engine *engine = bq_engine_new(&architecture, &capacity);
    CHECK(engine);
    int8_t signs[WIDTH];
    for (int i = 0; i < WIDTH; i++) signs[i] = i % 7 % 3 ? 1 : -1;
    for (const tensor *t = TENSORS; t < TENSORS + TENSOR_COUNT; t++) {
        const bq_tensor layout = {
            .type = t->type, .rows = t->rows, .columns = t->columns, .signs = t->rotated ? signs : NULL};
        CHECK(bq_engine_load(engine, t->layer, t->name, &layout, data[t - TENSORS], data_bytes(t)));
    }
    CHECK(bq_engine_seal(engine));
    return engine;
}

// FNV-1a over the logits of a prompt, a short run and one more token.
static uint64_t hash_logits(bq_engine *engine) {
    static const int counts[] = {TOKENS - 4, 3, 1};
    int32_t tokens[TOKENS];
    for (int i = 0; i < TOKENS; i++) tokens[i] = i * i % VOCABULARY;
    uint64_t hash = 0xCBF29CE484222325;
    for (int step = 0, position = 0; step < 3; position += counts[step++]) {
        const bq_span span = {.tokens = tokens + position,
                              .token_count = counts[step],
                              .position = position,
                              .pages = (const int32_t[]){1, 0},
                              .page_count = 2,
                              .logit_rows = bq_min(counts[step], 3)};
        bq_logits logits;
        CHECK(bq_engine_step(engine, &span, 1, TRUNK, &logits));
        for (int row = 0; row < logits.rows; row++)
            for (int i = 0; i < VOCABULARY; i++) {
                const float logit = logits.values[row * logits.pitch + i];
                CHECK(isfinite(logit) && logit != 0);
                hash = (hash ^ bq_float_bits(logit)) * 0x100000001B3;
            }
    }
    return hash;
}

int main(void) {
    void *data[TENSOR_COUNT];
    for (int i = 0; i < TENSOR_COUNT; i++) data[i] = make_data(&TENSORS[i], data_bytes(&TENSORS[i]));
    bool pinned = true;
    for (bq_kv_type kv_type = BQ_KV_Q8; kv_type <= BQ_KV_F16; kv_type++)
        for (int set = 0; bq_instruction_set(set); set++) {
            bq_engine *engine = make_engine(bq_instruction_set(set), kv_type, data);
            const uint64_t hash = hash_logits(engine);
            printf("%s KV, %s: 0x%016" PRIX64 "\n", kv_type == BQ_KV_Q8 ? "q8" : "f16", bq_instruction_set(set), hash);
            pinned &= hash == PINNED[kv_type];
            bq_engine_free(engine);
        }
    for (int i = 0; i < TENSOR_COUNT; i++) free(data[i]);
    CHECK(pinned);
    return 0;
}
