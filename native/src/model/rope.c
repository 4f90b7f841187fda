#include "model/rope.h"

#include "core/portable_math.h"

static const double FULL_TURN = 6.283185307179586;

static double ramp(double x, double start, double end) {
    return x <= start ? 0 : x >= end ? 1 : (x - start) / (end - start);
}

// From 0, if the pair keeps its frequency, to 1, if that is divided by the whole factor.
static double slowing(const bq_rope_spec *rope, int pair, double frequency) {
    if (rope->ramp_end) return ramp(pair, rope->ramp_start, rope->ramp_end);
    if (!rope->original_context) return 1;
    return 1 - ramp(rope->original_context * frequency / FULL_TURN, rope->low_freq_factor, rope->high_freq_factor);
}

bq_attention_kind bq_attention_kind_of(const bq_attention_spec *spec) {
    const bq_rope_spec *rope = &spec->rope;
    bq_attention_kind kind = {.spec = spec};
    const int dimensions = rope->dimensions >> rope->grid; // of one axis
    for (int i = 0; i < rope->dimensions / 2; i++) {
        double frequency = bq_pow(rope->base, -2.0 * (i % (dimensions / 2)) / dimensions);
        if (rope->factor > 0) frequency *= 1 + slowing(rope, i, frequency) * (1 / rope->factor - 1);
        kind.frequencies[i] = rope->divisors[i] ? frequency / rope->divisors[i] : frequency;
    }
    return kind;
}

static int axis_of(const bq_rope_spec *rope, int pair) {
    if (rope->grid) return pair < rope->dimensions / 4 ? 1 : 2;
    return pair / 3 < rope->sections[pair % 3] ? pair % 3 : 0;
}

static void angles_at(const bq_attention_kind *kind, const int32_t place[3], float *angles) {
    const int pairs = kind->spec->rope.dimensions / 2;
    for (int i = 0; i < pairs; i++) {
        double sine, cosine;
        bq_sincos(place[axis_of(&kind->spec->rope, i)] * kind->frequencies[i], &sine, &cosine);
        angles[i] = (float)cosine, angles[pairs + i] = (float)sine;
    }
}

void bq_rope_angles(const bq_attention_kind *kind, int distance, float *angles) {
    angles_at(kind, (int32_t[]){distance, distance, distance}, angles);
}

void bq_rope_token_angles(const bq_attention_kind *kind, const int32_t place[3], float *angles) {
    const bq_rope_spec *rope = &kind->spec->rope;
    angles_at(kind, place, angles);
    for (int i = 0; rope->magnitude && i < rope->dimensions; i++) angles[i] *= (float)rope->magnitude;
}
