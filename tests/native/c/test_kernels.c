// The float kernels: every instruction set gives the same bits, and those agree with double precision. Buffers have
// their exact size, so that a sanitizer sees any access beyond them.
#include "core/numbers.h"
#include "kernel_checks.h"

// What vec_exp() claims, relative.
static const double EXP_ERROR = 2.2 * ROUNDING;

static const int LENGTHS[] = {16, 48, 112, 528};

static bool near(double got, double expected, double error) { return fabs(got - expected) <= error; }

static bool near_relative(double got, double expected, double error) {
    return near(got, expected, error * fabs(expected));
}

// Each of 16 lanes adds its terms in turn, and four levels add the lanes.
static double sum_error(int n) { return (bq_ceil_div(n, BQ_LANES) + 4) * ROUNDING; }

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static void test_exp_is_accurate(void) {
    enum { N = 1 << 17 };
    float *x = random_floats(N, 64), *out = allocate(N * sizeof *out);
    ON_EVERY_SET(out, N * sizeof *out, k->exp_sum(out, x, N, 0));
    for (int i = 0; i < N; i++) CHECK(near_relative(out[i], exp(x[i]), EXP_ERROR));
    free(x), free(out);
}

static void test_exp_at_its_limits(void) {
    const float x[] = {0, -0.0f, 0x1p-140f, -64.00001f, -3e38f, -INFINITY, -64, 64, 65, INFINITY};
    float out[sizeof x / sizeof *x] = {0};
    ON_EVERY_SET(out, sizeof out, k->exp_sum(out, x, sizeof x / sizeof *x, 0));
    CHECK(out[0] == 1 && out[1] == 1 && out[2] == 1 && out[3] == 0 && out[4] == 0 && out[5] == 0);
    CHECK(near_relative(out[6], exp(-64), EXP_ERROR) && near_relative(out[7], exp(64), EXP_ERROR));
    CHECK(out[8] == out[7] && out[9] == out[7]);
}

static void test_max_and_exp_sum(int n) {
    float *x = random_floats(n, 8), *out = allocate(n * sizeof *out), result = 0, sum = 0;
    for (int i = 2; i < n; i += 7) x[i] = -INFINITY;
    ON_EVERY_SET(&result, sizeof result, result = k->max(x, 0));
    CHECK(result == -INFINITY);
    for (int peak = 0; peak < n; peak++) {
        const float kept = x[peak];
        x[peak] = 9;
        ON_EVERY_SET(&result, sizeof result, result = k->max(x, n));
        CHECK(result == 9);
        x[peak] = kept;
    }
    ON_EVERY_SET(out, n * sizeof *out, sum = k->exp_sum(out, x, n, 9));
    ON_EVERY_SET(&result, sizeof result, result = k->exp_sum(NULL, x, n, 9));
    double expected = 0;
    for (int i = 0; i < n; i++) {
        CHECK(near_relative(out[i], exp(x[i] - 9), EXP_ERROR));
        expected += out[i];
    }
    CHECK(result == sum && near_relative(sum, expected, sum_error(n)));
    free(x), free(out);
}

// Row r sees r scores. Those past them are stale.
static void test_weigh(bool scaled) {
    enum { ROWS = 100, PITCH = 112 };
    float *scores = random_floats(ROWS * (PITCH + 2), 8), *factors = random_floats(PITCH, 2);
    int visible[ROWS];
    for (int r = 0; r < ROWS; r++) visible[r] = r, scores[r * PITCH + r] = r % 2 ? NAN : INFINITY;
    float *old = copy_of(scores, ROWS * PITCH * sizeof *scores), *largest = scores + ROWS * PITCH;
    const bq_score_rows rows = {scores, PITCH, ROWS, ROWS, visible, scaled ? factors : NULL, largest, largest + ROWS};
    ON_EVERY_SET(scores, ROWS * (PITCH + 2) * sizeof *scores, k->weigh(&rows));
    for (int r = 0; r < ROWS; r++) {
        float *terms = old + r * PITCH;
        CHECK(largest[r] == bq_kernels()->max(terms, r));
        CHECK(rows.sums[r] == bq_kernels()->exp_sum(terms, terms, r, largest[r]));
        for (int i = 0; i < PITCH; i++)
            CHECK(scores[r * PITCH + i] == (i < r && scaled      ? terms[i] * factors[i]
                                            : i >= r && i < ROWS ? 0
                                                                 : terms[i]));
    }
    free(scores), free(factors), free(old);
}

static void test_write_sums(int tokens, bool biased, bool adds) {
    enum { PANELS = 2, PITCH = 4 * BQ_PANEL_ROWS };
    const int columns[PANELS] = {3 * BQ_PANEL_ROWS, BQ_PANEL_ROWS}, floats = tokens * BQ_PANEL_ROWS;
    float *sums = random_floats(PANELS * floats, 1), *bias = random_floats(PITCH, 1);
    float *out = random_floats(tokens * PITCH, 1), *expected = copy_of(out, tokens * PITCH * sizeof *out);
    const bq_panel_sums block = {sums, floats, columns, PANELS, tokens, out, PITCH, biased ? bias : NULL, 0.3f, adds};
    ON_EVERY_SET(out, tokens * PITCH * sizeof *out, k->write_sums(&block));
    for (int i = 0; i < PANELS * floats; i++) {
        const int column = columns[i / floats] + i % BQ_PANEL_ROWS, at = i % floats / BQ_PANEL_ROWS * PITCH + column;
        expected[at] = (adds ? expected[at] : 0) + (sums[i] + (biased ? bias[column] : 0)) * 0.3f;
    }
    CHECK(!memcmp(out, expected, tokens * PITCH * sizeof *out));
    free(sums), free(bias), free(out), free(expected);
}

static void test_rows(int n, float magnitude) {
    const size_t bytes = n * sizeof(float);
    float *a = random_floats(n, magnitude), *b = random_floats(n, 60), *out = allocate(bytes), result = 0;
    double dot = 0, magnitudes = 0, squares = 0;
    for (int i = 0; i < n; i++) {
        dot += (double)a[i] * b[i], magnitudes += fabs((double)a[i] * b[i]);
        squares += (double)a[i] * a[i];
    }
    ON_EVERY_SET(&result, sizeof result, result = k->dot(a, b, n));
    CHECK(near(result, dot, sum_error(n) * magnitudes));

    ON_EVERY_SET(out, bytes, k->multiply(out, a, b, n));
    for (int i = 0; i < n; i++) CHECK(out[i] == a[i] * b[i]);
    ON_EVERY_SET(out, bytes, k->scale(out, a, 0.3f, n));
    for (int i = 0; i < n; i++) CHECK(out[i] == a[i] * 0.3f);
    ON_EVERY_SET(out, bytes, k->blend(out, 0.7f, b, -1.1f, n));
    for (int i = 0; i < n; i++) CHECK(out[i] == fmaf(b[i], -1.1f, a[i] * 0.3f * 0.7f));

    // The root halves the error of what is under it. It, the reciprocal and two products round once each.
    ON_EVERY_SET(out, bytes, k->rms_norm(out, a, b, 1e-6f, n));
    for (int i = 0; i < n; i++)
        CHECK(near_relative(out[i], a[i] / sqrt(squares / n + 1e-6f) * b[i], sum_error(n) / 2 + 5 * ROUNDING));

    ON_EVERY_SET(out, bytes, k->sigmoid_gate(out, a, b, n));
    for (int i = 0; i < n; i++) // the result may be subnormal
        CHECK(near(out[i], a[i] * sigmoid(b[i]), fabsf(out[i]) * (EXP_ERROR + 2 * ROUNDING) + 0x1p-150));
    ON_EVERY_SET(out, bytes, k->activate(out, (bq_biased){a, NULL}, (bq_biased){b, NULL}, BQ_SILU, n));
    for (int i = 0; i < n; i++)
        CHECK(near(out[i], a[i] * sigmoid(b[i]) * b[i], fabsf(out[i]) * (EXP_ERROR + 3 * ROUNDING) + 0x1p-150));
    free(a), free(b), free(out);
}

static void test_gates_saturate(void) {
    float gates[BQ_LANES] = {3e38f, 100, -100, -1e10f}, ones[BQ_LANES], out[BQ_LANES] = {0};
    for (int i = 0; i < BQ_LANES; i++) ones[i] = 1;
    ON_EVERY_SET(out, sizeof out,
                 k->activate(out, (bq_biased){ones, NULL}, (bq_biased){gates, NULL}, BQ_SILU, BQ_LANES));
    CHECK(out[0] == 3e38f && out[1] == 100 && near(out[2], 0, 1e-25) && near(out[3], 0, 1e-17) && out[4] == 0);
}

static void test_hadamard(int block) {
    const int n = 3 * block, levels = __builtin_ctz(block);
    float *x = random_floats(n, 1), *out = copy_of(x, n * sizeof *x);
    ON_EVERY_SET(out, n * sizeof *out, k->hadamard(out, block, n));
    for (int i = 0; i < n; i++) {
        double sum = 0, magnitudes = 0;
        for (int j = 0; j < block; j++) {
            const double term = x[i - i % block + j] / sqrt(block);
            sum += __builtin_parity(i & j) ? -term : term, magnitudes += fabs(term);
        }
        CHECK(near(out[i], sum, (levels + 3) * ROUNDING * magnitudes));
    }
    free(x), free(out);
}

static float element(const void *x, bq_element type, size_t i) {
    switch (type) {
    case BQ_ELEMENT_F32: return ((const float *)x)[i];
    case BQ_ELEMENT_F16: return bq_from_f16(((const uint16_t *)x)[i]);
    case BQ_ELEMENT_BF16: return bq_from_bf16(((const uint16_t *)x)[i]);
    default: return ((const int8_t *)x)[i];
    }
}

static void test_every_finite_half_widens_exactly(void) {
    enum { FINITE = 2 * 0x7C00 };
    uint16_t *halves = allocate(FINITE * sizeof *halves);
    float *out = allocate(FINITE * sizeof *out), one = 1;
    for (int i = 0; i < FINITE; i++) halves[i] = (uint16_t)(i / 2 | i % 2 << 15);
    for (bq_element type = BQ_ELEMENT_F16; type <= BQ_ELEMENT_I8; type++) {
        const bq_float_tile tile = {out, &one, halves, type, .rows = 1, .columns = FINITE, .depth = 1, .fresh = true};
        ON_EVERY_SET(out, FINITE * sizeof *out, k->float_tile(&tile));
        for (int i = 0; i < FINITE; i++) CHECK(out[i] == element(halves, type, i));
    }
    for (int i = 0; i < FINITE; i++) {
        const int exponent = i / 2 >> 10, fraction = i / 2 & 1023;
        const double magnitude = exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
        CHECK(bq_from_f16(halves[i]) == (i % 2 ? -magnitude : magnitude));
        CHECK(bq_to_f16(bq_from_f16(halves[i])) == halves[i]);
    }
    free(halves), free(out);
}

static void *random_elements(bq_element type, int n) {
    if (type == BQ_ELEMENT_F32) return random_floats(n, 2);
    uint16_t *pairs = allocate(n * bq_element_bytes(type));
    for (size_t i = 0; i < n * bq_element_bytes(type) / 2; i++)
        pairs[i] = type == BQ_ELEMENT_I8    ? (uint16_t)random_bits()
                   : type == BQ_ELEMENT_F16 ? bq_to_f16(random_float(2))
                                            : (uint16_t)(bq_float_bits(random_float(2)) >> 16);
    return pairs;
}

// The order of this sum is part of its contract, so the check is exact.
static void test_float_tile(bq_element type, int rows, int columns, int depth, bool fresh) {
    const int out_pitch = columns + 1, left_pitch = depth + 2, right_pitch = columns + BQ_LANES;
    float *left = random_floats(rows * left_pitch, 1), *out = random_floats(rows * out_pitch, 1);
    float *expected = copy_of(out, rows * out_pitch * sizeof *out);
    void *right = random_elements(type, depth * right_pitch);
    const bq_float_tile tile = {.out = out,
                                .left = left,
                                .right = right,
                                .right_type = type,
                                .out_pitch = out_pitch,
                                .left_pitch = left_pitch,
                                .right_pitch = right_pitch,
                                .rows = rows,
                                .columns = columns,
                                .depth = depth,
                                .ahead = rows % 2 ? right : NULL,
                                .fresh = fresh};
    ON_EVERY_SET(out, rows * out_pitch * sizeof *out, k->float_tile(&tile));
    for (int r = 0; r < rows; r++)
        for (int c = 0; c < columns; c++)
            for (int d = 0; d < depth; d++) {
                float *sum = &expected[r * out_pitch + c];
                *sum =
                    fmaf(left[r * left_pitch + d], element(right, type, d * right_pitch + c), fresh && !d ? 0 : *sum);
            }
    CHECK(!memcmp(out, expected, rows * out_pitch * sizeof *out));
    free(left), free(out), free(expected), free(right);
}

static void test_convolve(int taps, int n) {
    const int pitch = n + BQ_LANES, floats = taps * pitch; // the history's rows, then the token's
    float *rows = random_floats(floats, 2), *old = copy_of(rows, floats * sizeof *rows);
    float *weights = random_floats(floats, 1), *x = rows + (taps - 1) * pitch;
    ON_EVERY_SET(rows, floats * sizeof *rows, k->convolve(x, rows, weights, pitch, taps, n));
    for (int i = 0; i < n; i++) {
        double sum = 0, magnitudes = 0;
        for (int at = i; at < floats; at += pitch) {
            sum += (double)old[at] * weights[at], magnitudes += fabs((double)old[at] * weights[at]);
            if (at + pitch < floats) CHECK(rows[at] == old[at + pitch]);
        }
        // silu's slope stays below 1.1.
        CHECK(near(x[i], sum * sigmoid(sum), magnitudes * (1.1 * taps * ROUNDING + EXP_ERROR + 2 * ROUNDING)));
    }
    free(rows), free(old), free(weights);
}

static float *state_cell(const bq_delta_head *head, int key, int value) {
    return head->state + (value / BQ_DELTA_STRIP * head->size + key) * BQ_DELTA_STRIP + value % BQ_DELTA_STRIP;
}

// One token, from the rule as it is usually stated. Keys have a norm below 1 and all else is below 1 in magnitude, so
// the two products of `size` terms stay below sqrt(size), and every other step adds a rounding of about that much.
static void check_delta_token(const bq_delta_head *before, const bq_delta_head *after) {
    const int size = before->size;
    const double error = (2 * size + 8) * ROUNDING * sqrt(size), decay = *before->decays;
    for (int v = 0; v < size; v++) {
        double recalled = 0, out = 0;
        for (int i = 0; i < size; i++) recalled += decay * *state_cell(before, i, v) * before->keys[i];
        const double update = *before->betas * (before->values[v] - recalled);
        for (int i = 0; i < size; i++) {
            const double cell = decay * *state_cell(before, i, v) + before->keys[i] * update;
            CHECK(near(*state_cell(after, i, v), cell, error));
            out += cell * before->queries[i];
        }
        CHECK(near(after->out[v], out, error));
    }
}

static void test_delta_rule(int size, int tokens) {
    const int cells = size * size, pitch = size + BQ_LANES;
    const size_t bytes = (cells + tokens * size) * sizeof(float); // the state, then the outputs
    float *queries = random_floats(tokens * pitch, 1 / sqrtf(size)), *values = random_floats(tokens * pitch, 1);
    float *keys = random_floats(tokens * pitch, 1 / sqrtf(size)), *gates = random_floats(3 * tokens, 1);
    for (int t = 0; t < tokens; t++) {
        gates[t] = fabsf(gates[t]), gates[tokens + t] = fabsf(gates[tokens + t]);
        gates[2 * tokens + t] = bq_kernels()->dot(queries + t * pitch, keys + t * pitch, size);
    }
    float *together = random_floats(bytes / sizeof(float), 0.5f), *singly = copy_of(together, bytes);
    bq_delta_head head = {.state = together,
                          .size = size,
                          .tokens = tokens,
                          .queries = queries,
                          .keys = keys,
                          .values = values,
                          .pitch = pitch,
                          .decays = gates,
                          .betas = gates + tokens,
                          .overlaps = gates + 2 * tokens,
                          .out = together + cells,
                          .out_pitch = size};
    ON_EVERY_SET(together, bytes, k->delta_rule(&head));

    head.state = singly, head.out = singly + cells, head.tokens = 1;
    for (int t = 0; t < tokens; t++) {
        bq_delta_head before = head;
        before.state = copy_of(singly, bytes);
        ON_EVERY_SET(singly, bytes, k->delta_rule(&head));
        check_delta_token(&before, &head);
        free(before.state);
        head.queries += pitch, head.keys += pitch, head.values += pitch, head.out += size;
        head.decays++, head.betas++, head.overlaps++;
    }
    CHECK(!memcmp(together, singly, bytes));
    free(queries), free(keys), free(values), free(gates), free(together), free(singly);
}

// An emulator that hid a set would otherwise pass every test.
static void check_expected_sets(void) {
    char names[128] = "";
    for (int i = 0; bq_instruction_set(i); i++) strcat(strcat(names, i ? " " : ""), bq_instruction_set(i));
    printf("instruction sets: %s\n", names);
    CHECK(!getenv("EXPECTED_SETS") || !strcmp(getenv("EXPECTED_SETS"), names));
    CHECK(!bq_kernels_named("mmx") && strstr(bq_last_error(), "scalar"));
}

int main(void) {
    check_expected_sets();
    test_exp_is_accurate();
    test_exp_at_its_limits();
    test_gates_saturate();
    test_every_finite_half_widens_exactly();
    for (int n = 1; n <= 83; n++) test_max_and_exp_sum(n);
    test_weigh(false), test_weigh(true);
    for (int i = 0; i < 12; i++) test_write_sums(1 + i, i % 2, i / 2 % 2);
    for (size_t i = 0; i < sizeof LENGTHS / sizeof *LENGTHS; i++) {
        test_rows(LENGTHS[i], 0), test_rows(LENGTHS[i], 1e-20f), test_rows(LENGTHS[i], 3), test_rows(LENGTHS[i], 1e15f);
        for (int taps = 2; taps <= 8; taps += 2) test_convolve(taps, LENGTHS[i]);
    }
    for (int block = BQ_LANES; block <= 1024; block *= 2) test_hadamard(block);
    for (bq_element type = BQ_ELEMENT_F32; type <= BQ_ELEMENT_I8; type++)
        for (int rows = 1; rows <= 19; rows++) {
            test_float_tile(type, rows, 16, 1, rows % 2);
            test_float_tile(type, rows, 112, 7, rows % 3 == 0);                // blocks of four, two and one vector
            if (rows >= 18) test_float_tile(type, rows, 80, 46 + rows, false); // the deepest strip, and past it
        }
    test_delta_rule(32, 1), test_delta_rule(96, 2), test_delta_rule(128, 5);
    return 0;
}
