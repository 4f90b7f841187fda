// A step's rows are grouped by expert, so each expert's weights are read once, for all the rows that chose it.
// A slot is one row's visit to one expert. An expert's slots are neighbours, in order of row.
#include "backends/cpu/experts.h"

#include "backends/cpu/pieces.h"
#include "backends/cpu/rows.h"
#include "model/routing.h"

typedef struct {
    bq_engine *engine;
    const bq_layer *layer;
    const bq_experts_spec *spec;
    bq_input input;
    bq_rows scores;
    bq_output output;

    // [rows][used], in order of id.
    int32_t *ids, *slots;
    float *weights;
    int32_t *first_slots; // [experts + 1]
    int32_t *slot_experts;
    bq_piece *pieces;
    // Each has a row for every slot. The first two begin as the forms of the gates and the ups, and are then reused.
    bq_rows results, forms, hidden;
} mixture;

// Counts the bytes, and hands them out unless `base` is NULL.
static void *take(uint8_t *base, size_t *used, size_t bytes) {
    const size_t at = *used;
    *used += (bytes + BQ_CACHE_LINE - 1) / BQ_CACHE_LINE * BQ_CACHE_LINE;
    return base ? base + at : NULL;
}

static size_t lay_out(mixture *job, uint8_t *base, int width, int rows) {
    const size_t slots = (size_t)rows * job->spec->used, pitch = bq_pitch(bq_max(width, job->spec->width));
    const size_t hidden_pitch = bq_pitch(BQ_FFN_INPUTS * job->spec->width);
    size_t used = 0;
    job->slots = take(base, &used, slots * sizeof *job->slots);
    job->weights = take(base, &used, slots * sizeof *job->weights);
    job->first_slots = take(base, &used, (job->spec->count + 1) * sizeof *job->first_slots);
    job->slot_experts = take(base, &used, slots * sizeof *job->slot_experts);
    job->pieces = take(base, &used, BQ_FFN_INPUTS * job->spec->count * sizeof *job->pieces);
    job->results = (bq_rows){take(base, &used, slots * pitch * sizeof(float)), pitch};
    job->forms = (bq_rows){take(base, &used, slots * pitch * sizeof(float)), pitch};
    job->hidden = (bq_rows){take(base, &used, slots * hidden_pitch * sizeof(float)), hidden_pitch};
    return used;
}

size_t bq_experts_scratch_bytes(const bq_engine *engine) {
    const bq_architecture *a = &engine->architecture;
    size_t most = 0;
    for (int i = 0; i < a->layer_count + a->draft_head; i++) {
        mixture job = {.spec = &engine->layers[i].spec.experts};
        const size_t bytes = job.spec->count ? lay_out(&job, NULL, a->width, engine->capacity.max_rows) : 0;
        most = bytes > most ? bytes : most;
    }
    return most;
}

static int tokens_of(const mixture *job, int id) { return job->first_slots[id + 1] - job->first_slots[id]; }

static uint8_t *form_of(const mixture *job, bq_rows buffer, int id) {
    return (uint8_t *)bq_row(buffer, job->first_slots[id]);
}

static const float *bias_of(const float *all, size_t rows, int id) { return all ? all + id * rows : NULL; }

static void route_rows(void *context, int begin, int end, int thread) {
    (void)thread;
    const mixture *job = context;
    for (int row = begin, used = job->spec->used; row < end; row++)
        bq_route(job->layer, bq_row(job->scores, row), job->ids + row * used, job->weights + row * used);
}

// A counting sort. Filled from the back, each expert's end becomes its start.
static void give_slots(const mixture *job) {
    const int visits = job->input.count * job->spec->used;
    memset(job->first_slots, 0, (job->spec->count + 1) * sizeof *job->first_slots);
    for (int i = 0; i < visits; i++) job->first_slots[job->ids[i]]++;
    for (int id = 0; id < job->spec->count; id++) job->first_slots[id + 1] += job->first_slots[id];
    for (int i = visits - 1; i >= 0; i--) {
        job->slots[i] = --job->first_slots[job->ids[i]];
        job->slot_experts[job->slots[i]] = job->ids[i];
    }
}

static bool shares_form(const bq_ffn *all) { return bq_same_form(&all->in[BQ_FFN_GATE], &all->in[BQ_FFN_UP]); }

static void prepare_inputs(void *context, int begin, int end, int thread) {
    const mixture *job = context;
    const bq_ffn *all = &job->layer->experts.all;
    const int width = job->engine->architecture.width, used = job->spec->used;
    const bq_columns whole = {0, width};
    float *spare = bq_workspace(job->engine, thread);
    for (int row = begin; row < end; row++) {
        const float *x = bq_input_row(job->engine, &job->input, row, width, whole, spare);
        for (int i = row * used; i < (row + 1) * used; i++) {
            const int id = job->ids[i], token = job->slots[i] - job->first_slots[id];
            for (int m = 0; m < BQ_FFN_INPUTS - shares_form(all); m++)
                bq_write_form(job->engine, &all->in[m], form_of(job, m ? job->forms : job->results, id),
                              (bq_form_part){token, tokens_of(job, id), whole, x}, spare + width);
        }
    }
}

static void activate_slots(void *context, int begin, int end, int thread) {
    const mixture *job = context;
    const bq_ffn *all = &job->layer->experts.all;
    const int width = job->spec->width;
    const bq_columns whole = {0, width};
    float *spare = bq_workspace(job->engine, thread);
    for (int slot = begin; slot < end; slot++) {
        const int id = job->slot_experts[slot];
        const bq_input gated = {{job->hidden.values + width, job->hidden.pitch},
                                .gates = job->hidden.values,
                                .activation = job->spec->activation,
                                .bias = bias_of(all->in_biases[BQ_FFN_UP], width, id),
                                .gate_bias = bias_of(all->in_biases[BQ_FFN_GATE], width, id)};
        bq_write_form(job->engine, &all->out, form_of(job, job->forms, id),
                      (bq_form_part){slot - job->first_slots[id], tokens_of(job, id), whole,
                                     bq_input_row(job->engine, &gated, slot, width, whole, spare)},
                      spare + width);
    }
}

// One expert's part of a stacked matrix, from its slots in one buffer to its slots in another.
static bq_piece piece_of(const mixture *job, const bq_matrix *all, int id, bq_rows from, bq_rows to, int out_column) {
    bq_piece piece = {*all, form_of(job, from, id), tokens_of(job, id), .out_column = out_column};
    piece.matrix.rows /= job->spec->count;
    piece.matrix.panels += (size_t)id * bq_panel_count(piece.matrix.rows) * all->panel_bytes;
    piece.output = (bq_output){{bq_row(to, job->first_slots[id]), to.pitch}, .scale = 1};
    return piece;
}

static void add_results(void *context, int begin, int end, int thread) {
    const mixture *job = context;
    const int width = job->engine->architecture.width, used = job->spec->used;
    float *sum = bq_workspace(job->engine, thread);
    for (int row = begin; row < end; row++) {
        memset(sum, 0, width * sizeof *sum);
        for (int i = row * used; i < (row + 1) * used; i++) {
            const float *bias = bias_of(job->layer->experts.all.out_bias, width, job->ids[i]);
            float *result = bq_row(job->results, job->slots[i]);
            if (bias) bq_kernels_of(job->engine)->blend(result, 1, bias, 1, width);
            bq_kernels_of(job->engine)->blend(sum, 1, result, job->weights[i], width);
        }
        for (int column = 0; column < width; column += BQ_PANEL_ROWS)
            bq_write_sums(job->engine, job->output, row,
                          (bq_panel_sums){sum + column, .columns = &column, .panels = 1, .tokens = 1});
    }
}

void bq_mix_experts(bq_engine *engine, const bq_layer *layer, bq_input input, bq_rows scores, bq_output output) {
    const bq_experts_spec *spec = &layer->spec.experts;
    const bq_ffn *all = &layer->experts.all;
    mixture job = {engine, layer, spec, input, scores, output, .ids = bq_choices(engine, layer)};
    lay_out(&job, (uint8_t *)bq_cpu_of(engine)->expert_scratch, engine->architecture.width, input.count);
    bq_run(engine, BQ_STAGE_INPUTS, route_rows, &job, input.count);
    give_slots(&job);

    bq_run(engine, BQ_STAGE_INPUTS, prepare_inputs, &job, input.count);
    int count = 0;
    for (int id = 0; id < spec->count; id++)
        for (int m = 0; tokens_of(&job, id) && m < BQ_FFN_INPUTS; m++) {
            const bq_rows from = m && !shares_form(all) ? job.forms : job.results;
            job.pieces[count++] = piece_of(&job, &all->in[m], id, from, job.hidden, m * spec->width);
        }
    bq_multiply_pieces(engine, job.pieces, count);

    bq_run(engine, BQ_STAGE_INPUTS, activate_slots, &job, input.count * spec->used);
    count = 0;
    for (int id = 0; id < spec->count; id++)
        if (tokens_of(&job, id)) job.pieces[count++] = piece_of(&job, &all->out, id, job.forms, job.results, 0);
    bq_multiply_pieces(engine, job.pieces, count);
    bq_run(engine, BQ_STAGE_INPUTS, add_results, &job, input.count);
}
