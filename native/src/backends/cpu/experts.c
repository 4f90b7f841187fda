#include "backends/cpu/experts.h"

#include "backends/cpu/product.h"
#include "backends/cpu/rows.h"
#include "model/routing.h"

size_t bq_experts_scratch_bytes(const bq_engine *engine) {
    return engine->most_used_experts ? sizeof(float) * 3 * engine->widest_input : 0;
}

static bq_matrix expert_of(const bq_matrix *all, int rows, int id) {
    bq_matrix own = *all;
    own.rows = rows, own.panels += (size_t)id * (rows / BQ_PANEL_ROWS) * all->panel_bytes;
    return own;
}

static const float *bias_of(const float *all, size_t rows, int id) { return all ? all + id * rows : NULL; }

void bq_mix_experts(bq_engine *engine, const bq_layer *layer, bq_input input, bq_rows scores, bq_output output) {
    const bq_experts_spec *spec = &layer->spec.experts;
    const bq_ffn *all = &layer->experts.all;
    const int width = engine->architecture.width;
    float *sum = bq_cpu_of(engine)->expert_scratch, *hidden = sum + width, weights[BQ_MAX_USED_EXPERTS];
    for (int row = 0; row < input.count; row++) {
        int32_t *ids = bq_choices(engine, layer) + row * spec->used;
        bq_route(layer, bq_row(scores, row), ids, weights);
        memset(sum, 0, width * sizeof *sum);
        for (int i = 0; i < spec->used; i++) {
            const bq_matrix in[] = {expert_of(&all->in[BQ_FFN_GATE], spec->width, ids[i]),
                                    expert_of(&all->in[BQ_FFN_UP], spec->width, ids[i])};
            const bq_matrix out = expert_of(&all->out, width, ids[i]);
            const bq_input own = {{bq_row(input.rows, row), 0}, 1, .norm = input.norm};
            const bq_input gated = {{hidden + spec->width, 0},
                                    1,
                                    .gates = hidden,
                                    .activation = spec->activation,
                                    .bias = bias_of(all->in_biases[BQ_FFN_UP], spec->width, ids[i]),
                                    .gate_bias = bias_of(all->in_biases[BQ_FFN_GATE], spec->width, ids[i])};
            bq_product(engine, own, in, BQ_FFN_INPUTS, (bq_output){{hidden, 0}, .scale = 1});
            bq_product(engine, gated, &out, 1,
                       (bq_output){{sum, 0}, weights[i], true, bias_of(all->out_bias, width, ids[i])});
        }
        for (int column = 0; column < width; column += BQ_PANEL_ROWS) bq_write_sums(output, row, column, sum + column);
    }
}
