#include "model/step.h"

#include "backends/cpu/delta_net.h"
#include "backends/cpu/product.h"
#include "core/handle.h"
#include "core/numbers.h"
#include "model/kv.h"
#include "model/state.h"

// The MTP head borrows `projected` for its two input halves, and `mixed` for their product.
int bq_mixed_width(const bq_architecture *a) {
    return bq_max(a->width, bq_max(bq_attention_width(a), bq_delta_width(a)));
}
int bq_widest_input(const bq_architecture *a) { return bq_max(bq_max(2 * a->width, a->ffn_width), bq_mixed_width(a)); }

int bq_projected_width(const bq_architecture *a) {
    int attention = bq_query_width(a) + 2 * bq_kv_width(a);
    int delta_net = bq_conv_channels(a) + bq_delta_width(a) + 2 * bq_padded_rows(a->delta_value_heads);
    return bq_max(bq_max(attention, delta_net), 2 * bq_max(a->ffn_width, a->width));
}

// An odd number of cache lines, so that a column of many rows does not fall into a few cache sets.
static size_t pitch_for(int width) { return bq_padded_rows(width) + BQ_LANES; }

size_t bq_step_scratch_bytes(const bq_architecture *a, const bq_capacity *capacity) {
    const size_t rows = capacity->max_rows, alignment_slack = 64 * BQ_CACHE_LINE;
    size_t floats = rows * (pitch_for(a->width) + pitch_for(bq_projected_width(a)) + pitch_for(bq_mixed_width(a))) +
                    capacity->max_logit_rows * pitch_for(a->vocab_size);
    return floats * sizeof(float) + rows * (2 * sizeof(int) + sizeof(bq_place)) + bq_attention_scratch_bytes(a, rows) +
           bq_product_scratch_bytes(rows, a->width, BQ_MAX_SHARED_INPUTS) +
           bq_product_scratch_bytes(rows, bq_widest_input(a), 1) + alignment_slack;
}

size_t bq_step_workspace_bytes(const bq_architecture *a, const bq_capacity *capacity) {
    size_t bytes = bq_product_workspace_bytes(capacity->max_rows, bq_widest_input(a));
    if (bytes < bq_attention_workspace_bytes()) bytes = bq_attention_workspace_bytes();
    if (bytes < bq_delta_workspace_bytes(capacity->max_rows)) bytes = bq_delta_workspace_bytes(capacity->max_rows);
    return bq_round_up(bytes, 4096);
}

void bq_run(bq_engine *engine, bq_stage stage, bq_task *task, void *context, int items) {
    if (!items) return;
    bq_pool_run(engine->pool, task, context, items);
    const double now = bq_seconds();
    engine->stage_seconds[stage] += now - engine->booked_until;
    engine->booked_until = now;
}

static bool check_span(const bq_engine *engine, const bq_span *span) {
    if (!bq_kv_check(engine, &(bq_cells){span->pages, span->page_count, span->position}, span->token_count))
        return false;
    if (span->logit_rows < 0 || span->logit_rows > span->token_count)
        return bq_fail("a span of %d tokens cannot give %d rows of logits", span->token_count, span->logit_rows);
    if (span->draft_rows < 0 || span->draft_rows > bq_min(span->token_count - 1, engine->capacity.max_draft_rows))
        return bq_fail("a span of %d tokens cannot hold %d drafts", span->token_count, span->draft_rows);
    for (int i = 0; i < span->token_count; i++)
        if (span->tokens[i] < 0 || span->tokens[i] >= engine->architecture.vocab_size)
            return bq_fail("token %d is outside the vocabulary of %d", span->tokens[i],
                           engine->architecture.vocab_size);
    if (!engine->sizes.state_bytes) return true;
    return bq_state_exists(engine, span->state) && (!span->draft_rows || bq_state_can_draft(engine, span->state));
}

static bool count_rows(const bq_engine *engine, const bq_span *spans, int count, int *rows, int *logit_rows) {
    if (!engine->sealed) return bq_fail("the engine is not sealed");
    if (count < 1) return bq_fail("a step needs at least one span");
    *rows = *logit_rows = 0;
    for (int s = 0; s < count; s++) {
        if (!check_span(engine, &spans[s])) return false;
        if ((*rows += spans[s].token_count) > engine->capacity.max_rows)
            return bq_fail("a step takes at most %d rows", engine->capacity.max_rows);
        if ((*logit_rows += spans[s].logit_rows) > engine->capacity.max_logit_rows)
            return bq_fail("a step gives at most %d rows of logits", engine->capacity.max_logit_rows);
        for (int other = 0; other < s && engine->sizes.state_bytes; other++)
            if (spans[other].state == spans[s].state) return bq_fail("two spans share state %d", spans[s].state);
    }
    return true;
}

bool bq_step_check(const bq_engine *engine, const bq_span *spans, int span_count) {
    int rows, logit_rows;
    return count_rows(engine, spans, span_count, &rows, &logit_rows);
}

static bool take_rows(bq_engine *engine, bq_rows *rows, int count, int width) {
    rows->pitch = pitch_for(width);
    return (rows->values = bq_arena_take(&engine->scratch, count * rows->pitch * sizeof(float)));
}

static bool lay_out_batch(bq_step *step, const bq_span *spans, int span_count) {
    bq_arena *scratch = &step->engine->scratch;
    int *first_rows = bq_arena_take(scratch, span_count * sizeof *first_rows);
    bq_place *places = bq_arena_take(scratch, step->rows * sizeof *places);
    step->replays = bq_arena_take(scratch, span_count * sizeof *step->replays);
    if (!first_rows || !places || !step->replays) return false;
    for (int s = 0, row = 0; s < span_count; s++) {
        first_rows[s] = row;
        for (int t = 0; t < spans[s].token_count; t++) places[row++] = (bq_place){&spans[s], spans[s].position + t};
    }
    step->batch = (bq_batch){spans, span_count, first_rows, step->replays, places, step->rows};
    return (step->attention = bq_attention_prepare(step->engine, &step->batch));
}

bool bq_step_begin(bq_step *step, bq_engine *engine, const bq_span *spans, int span_count, bq_logits *logits) {
    const bq_architecture *a = &engine->architecture;
    *step = (bq_step){.engine = engine};
    engine->booked_until = bq_seconds();
    int logit_rows = 0;
    if (!count_rows(engine, spans, span_count, &step->rows, &logit_rows)) return false;
    if (!take_rows(engine, &step->residual, step->rows, a->width)) return false;
    if (take_rows(engine, &step->projected, step->rows, bq_projected_width(a)) &&
        take_rows(engine, &step->mixed, step->rows, bq_mixed_width(a)) &&
        take_rows(engine, &step->logits, logit_rows, a->vocab_size) && lay_out_batch(step, spans, span_count)) {
        *logits = (bq_logits){step->logits.values, logit_rows, (int32_t)step->logits.pitch};
        return true;
    }
    bq_step_end(step);
    return false;
}

bool bq_step_end(bq_step *step) { return bq_arena_release(&step->engine->scratch, step->residual.values); }
