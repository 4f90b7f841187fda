#include "model/rope.h"

#include "core/portable_math.h"

static const double FULL_TURN = 6.283185307179586;

static double ramp(double x, double start, double end) {
    return x <= start ? 0 : x >= end ? 1 : (x - start) / (end - start);
}

// From 0, if the pair keeps its frequency, to 1, if that is divided by the whole factor.
static double slowing(const bq_architecture *a, int pair, double frequency) {
    if (a->rope_magnitude) return ramp(pair, a->rope_ramp_start, a->rope_ramp_end);
    if (!a->rope_original_context) return 1;
    return 1 - ramp(a->rope_original_context * frequency / FULL_TURN, a->rope_low_turns, a->rope_high_turns);
}

void bq_rope_set_frequencies(bq_engine *engine) {
    const bq_architecture *a = &engine->architecture;
    for (int i = 0; i < a->rope_dimensions / 2; i++) {
        double frequency = bq_pow(a->rope_base, -2.0 * i / a->rope_dimensions);
        if (a->rope_factor > 0) frequency *= 1 + slowing(a, i, frequency) * (1 / a->rope_factor - 1);
        engine->rope_frequencies[i] = engine->rope_divisors ? frequency / engine->rope_divisors[i] : frequency;
    }
}

void bq_rope_angles(const bq_engine *engine, int position, float *angles) {
    const int pairs = engine->architecture.rope_dimensions / 2;
    for (int i = 0; i < pairs; i++) {
        double sine, cosine;
        bq_sincos(position * engine->rope_frequencies[i], &sine, &cosine);
        angles[i] = (float)cosine, angles[pairs + i] = (float)sine;
    }
}

void bq_rope_token_angles(const bq_engine *engine, int position, float *angles) {
    const bq_architecture *a = &engine->architecture;
    bq_rope_angles(engine, position, angles);
    for (int i = 0; a->rope_magnitude && i < a->rope_dimensions; i++) angles[i] *= (float)a->rope_magnitude;
}

void bq_rope_turn(float *head, const float *angles, int dimensions, bool adjacent) {
    const int pairs = dimensions / 2;
    const float *cosines = angles, *sines = angles + pairs;
    float x[BQ_MAX_HEAD_SIZE / 2], y[BQ_MAX_HEAD_SIZE / 2];
    if (adjacent)
        for (int i = 0; i < pairs; i++) x[i] = head[2 * i], y[i] = head[2 * i + 1];
    else
        for (int i = 0; i < pairs; i++) x[i] = head[i], y[i] = head[pairs + i];
    for (int i = 0; i < pairs; i++) head[i] = x[i] * cosines[i] - y[i] * sines[i];
    for (int i = 0; i < pairs; i++) head[pairs + i] = x[i] * sines[i] + y[i] * cosines[i];
}
