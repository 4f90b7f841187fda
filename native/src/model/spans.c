#include "model/spans.h"

#include "core/handle.h"
#include "core/numbers.h"
#include "model/kv.h"
#include "model/rope.h"
#include "model/state.h"

static bool check_place(const bq_engine *engine, const bq_span *span) {
    const bq_architecture *a = &engine->architecture;
    if (engine->both_ways && (span->position || span->token_count < 1 || span->draft_rows))
        return bq_fail("where attention goes both ways, a span is a whole text at position 0, without drafts");
    if (!engine->both_ways &&
        !bq_kv_check(engine, &(bq_cells){span->pages, span->page_count, span->position}, span->token_count))
        return false;
    if (a->position_rows && span->position + span->token_count > a->position_rows - a->first_position)
        return bq_fail("the model has %d positions, not %d", a->position_rows - a->first_position,
                       span->position + span->token_count);
    if (span->pair_at && a->type_rows < 2) return bq_fail("the model has no second type of token");
    return (span->rope_offset >= -span->position && span->rope_offset <= INT32_MAX / 2) ||
           bq_fail("a RoPE offset of %d is out of range at position %d", span->rope_offset, span->position);
}

static bool check_image(const bq_engine *engine, const bq_span *span) {
    if (span->image_row_count < 0 || (span->image_row_count && span->image_levels < 1))
        return bq_fail("an image cannot have %d rows and %d levels", span->image_row_count, span->image_levels);
    for (int i = 0; i < span->image_row_count; i++)
        if (span->image_rows[i] < 0 || span->image_rows[i] >= span->token_count)
            return bq_fail("image row %d is outside a span of %d tokens", span->image_rows[i], span->token_count);
    return span->image_levels < 2 || engine->backend->adjust || bq_fail("a GPU cannot add an image to later layers");
}

static bool check_span(const bq_engine *engine, const bq_span *span, bq_layers layers) {
    const bq_architecture *a = &engine->architecture;
    const int most_drafts = bq_is_trunk(engine, layers) ? engine->capacity.max_draft_rows : 0;
    if (!check_place(engine, span) || !check_image(engine, span)) return false;
    if (span->logit_rows < 0 || span->logit_rows > span->token_count)
        return bq_fail("a span of %d tokens cannot give %d rows of logits", span->token_count, span->logit_rows);
    if (span->draft_rows < 0 || span->draft_rows > bq_min(span->token_count - 1, most_drafts))
        return bq_fail("a span of %d tokens cannot hold %d drafts", span->token_count, span->draft_rows);
    if (!span->vectors && (layers.first || !a->vocab_size) && layers.first < a->layer_count)
        return bq_fail("rows enter layer %d as vectors, not as tokens", layers.first);
    for (int i = 0; a->vocab_size && i < span->token_count; i++)
        if (span->tokens[i] < 0 || span->tokens[i] >= a->vocab_size)
            return bq_fail("token %d is outside the vocabulary of %d", span->tokens[i], a->vocab_size);
    if (!engine->sizes.state_bytes) return true;
    return bq_state_exists(engine, span->state) && (!span->draft_rows || bq_state_can_draft(engine, span->state));
}

bool bq_check_spans(const bq_engine *engine, const bq_span *spans, int count, bq_layers layers, bool gives_logits) {
    if (!engine->sealed) return bq_fail("the engine is not sealed");
    if (count < 1) return bq_fail("a step needs at least one span");
    for (int s = 0, rows = 0, logit_rows = 0; s < count; s++) {
        if (!check_span(engine, &spans[s], layers)) return false;
        if (spans[s].token_count > engine->capacity.max_rows - rows)
            return bq_fail("a step takes at most %d rows", engine->capacity.max_rows);
        rows += spans[s].token_count;
        if (gives_logits && (logit_rows += spans[s].logit_rows) > engine->capacity.max_logit_rows)
            return bq_fail("a step gives at most %d rows of logits", engine->capacity.max_logit_rows);
        for (int other = 0; other < s && engine->sizes.state_bytes; other++)
            if (spans[other].state == spans[s].state) return bq_fail("two spans share state %d", spans[s].state);
    }
    return true;
}

size_t bq_batch_bytes(const bq_engine *engine) {
    size_t row_bytes = sizeof(bq_batch_span) + sizeof(bq_batch_row) + sizeof(int);
    for (int k = 0; k < engine->kind_count; k++) row_bytes += engine->kinds[k].spec->rope.dimensions * sizeof(float);
    // A move has two spans, and each array begins a cache line.
    return (engine->capacity.max_rows + 1) * row_bytes + (3 + BQ_MAX_ATTENTION_KINDS) * BQ_CACHE_LINE;
}

static void take_arrays(bq_engine *engine, bq_batch *batch, int angle_rows) {
    bq_arena *room = &engine->batch_room;
    room->used = 0, engine->unfinished = (bq_batch){0};
    batch->spans = bq_arena_take(room, batch->span_count * sizeof *batch->spans);
    batch->rows = bq_arena_take(room, batch->row_count * sizeof *batch->rows);
    batch->outputs = bq_arena_take(room, batch->row_count * sizeof *batch->outputs);
    for (int k = 0; k < engine->kind_count; k++)
        batch->angles[k] = bq_arena_take(room, sizeof(float) * angle_rows * engine->kinds[k].spec->rope.dimensions);
}

static bq_batch_span describe_span(const bq_engine *engine, const bq_span *span, int first_row, bq_layers layers) {
    bq_batch_span described = {.first_row = first_row,
                               .tokens = span->token_count,
                               .position = span->position,
                               .drafts = span->draft_rows,
                               .first_wanted = span->token_count - span->logit_rows,
                               .wanted = span->logit_rows,
                               .pages = span->pages};
    if (span->token_count && !engine->both_ways)
        described.page_count = bq_ceil_div(span->position + span->token_count, BQ_PAGE_TOKENS);
    if (!engine->sizes.state_bytes) return described;
    described.state = bq_state(engine, span->state);
    described.replays = bq_state_replays(engine, span, layers);
    if (described.drafts || described.replays) described.log = bq_draft_log(engine, span->state);
    return described;
}

bq_batch bq_describe_spans(bq_engine *engine, const bq_span *spans, int count, bq_layers layers) {
    bq_batch batch = {.span_count = count, .layers = layers};
    for (int s = 0; s < count; s++) batch.row_count += spans[s].token_count, batch.output_count += spans[s].logit_rows;
    take_arrays(engine, &batch, batch.row_count);
    for (int s = 0, row = 0, output = 0; s < count; s++) {
        const bq_span *span = &spans[s];
        batch.spans[s] = describe_span(engine, span, row, layers);
        if (span->image_row_count && span->image_levels > 1) batch.deep_images = spans;
        for (int t = 0; t < span->token_count; t++, row++) {
            batch.rows[row] = (bq_batch_row){.span = s,
                                             .token = span->tokens[t],
                                             .position = span->position + t,
                                             .type = span->pair_at && t >= span->pair_at};
            const int32_t turned = span->position + t + span->rope_offset, place[] = {turned, turned, turned};
            if (t >= span->token_count - span->logit_rows) batch.outputs[output++] = row;
            for (int k = 0; k < engine->kind_count; k++)
                bq_rope_token_angles(&engine->kinds[k], span->places ? span->places + 3 * t : place,
                                     batch.angles[k] + row * engine->kinds[k].spec->rope.dimensions);
        }
    }
    return batch;
}

bq_batch bq_describe_next(bq_engine *engine, int count) {
    bq_batch batch = engine->unfinished;
    bq_batch_span *span = batch.spans;
    span->first_wanted += span->wanted, span->wanted = batch.output_count = count;
    for (int i = 0; i < count; i++) batch.outputs[i] = span->first_wanted + i;
    batch.resumes = true;
    return batch;
}

bq_batch bq_describe_move(bq_engine *engine, const bq_cells *to, const bq_cells *from, int count) {
    bq_batch batch = {.span_count = 2};
    take_arrays(engine, &batch, 1);
    for (int s = 0; s < 2; s++) {
        const bq_cells *cells = s ? from : to;
        batch.spans[s] = (bq_batch_span){.position = cells->position,
                                         .page_count = bq_ceil_div(cells->position + count, BQ_PAGE_TOKENS),
                                         .pages = cells->pages};
    }
    for (int k = 0; k < engine->kind_count; k++)
        bq_rope_angles(&engine->kinds[k], to->position - from->position, batch.angles[k]);
    return batch;
}
