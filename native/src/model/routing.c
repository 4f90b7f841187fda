#include "model/routing.h"

#include "core/portable_math.h"

static double sigmoid(double x) { return 1 / (1 + bq_exp(-x)); }

// Keeps the best so far in order of id, and replaces the worst of them. Among equals that is the last.
static void choose(const float *ranks, int count, int used, int32_t *ids) {
    for (int i = 0; i < used; i++) ids[i] = i;
    for (int next = used; next < count; next++) {
        int worst = 0;
        for (int i = 1; i < used; i++)
            if (ranks[ids[i]] <= ranks[ids[worst]]) worst = i;
        const float bar = ranks[ids[worst]];
        while (next < count && !(ranks[next] > bar)) next++;
        if (next == count) return;
        for (int i = worst; i < used - 1; i++) ids[i] = ids[i + 1];
        ids[used - 1] = next;
    }
}

void bq_route(const bq_layer *layer, const float *scores, int32_t *ids, float *weights) {
    const bq_experts_spec *spec = &layer->spec.experts;
    float biased[BQ_MAX_EXPERTS];
    for (int e = 0; spec->choice_bias && e < spec->count; e++)
        biased[e] = (float)sigmoid(scores[e]) + layer->experts.choice_bias[e];
    choose(spec->choice_bias ? biased : scores, spec->count, spec->used, ids);

    double raw[BQ_MAX_USED_EXPERTS], sum = 0, largest = scores[ids[0]];
    for (int i = 1; i < spec->used; i++) largest = scores[ids[i]] > largest ? scores[ids[i]] : largest;
    for (int i = 0; i < spec->used; i++)
        sum += raw[i] = spec->sigmoid ? sigmoid(scores[ids[i]]) : bq_exp(scores[ids[i]] - largest);
    // A softmax's own sum cancels where the chosen weights are normalised.
    double all = spec->sigmoid || (spec->normalised && !spec->sum_epsilon);
    for (int e = 0, count = all ? 0 : spec->count; e < count; e++) all += bq_exp(scores[e] - largest);
    const double divisor = spec->normalised ? sum + all * spec->sum_epsilon : all;
    for (int i = 0; i < spec->used; i++)
        weights[i] =
            (float)(raw[i] / divisor * spec->weight_scale * (spec->own_norms ? layer->experts.scales[ids[i]] : 1));
}
