// Matrices that share an input. It is prepared once for all that want it in the same form.
#include "backends/cpu/product.h"

#include "backends/cpu/bands.h"
#include "backends/cpu/pieces.h"
#include "backends/cpu/rows.h"

// Four tokens fill a cache line of an activation tile, so threads that take whole fours never share one.
enum { TOKENS_PER_ITEM = 4 };
// Where there are fewer fours than threads, the rows are cut into parts too. A narrower one is not worth a barrier.
enum { PART_COLUMNS = 1024 };

typedef struct {
    bq_engine *engine;
    bq_input input;
    const bq_matrix *matrices;
    int count;
    int part_columns, parts;                  // of a row
    uint8_t *own_forms[BQ_MAX_SHARED_INPUTS]; // NULL for a matrix that reads an earlier one's
} preparation;

int bq_product_workspace_bytes(int rows, int columns) {
    const int bytes = bq_max(2 * columns * sizeof(float), bq_pieces_workspace_bytes(rows));
    return bq_max(bytes, rows > BQ_TILE_TOKENS ? sizeof(bq_look_up_buffers) : 0);
}

static void prepare_parts(const preparation *job, int first_token, bq_columns columns, float *spare) {
    const int width = job->matrices->columns, tokens = job->input.count;
    for (int token = first_token; token < bq_min(first_token + TOKENS_PER_ITEM, tokens); token++) {
        const bq_form_part part = {token, tokens, columns,
                                   bq_input_row(job->engine, &job->input, token, width, columns, spare)};
        for (int m = 0; m < job->count; m++)
            if (job->own_forms[m])
                bq_write_form(job->engine, &job->matrices[m], job->own_forms[m], part, spare + width);
    }
}

static void prepare_items(void *context, int begin, int end, int thread) {
    const preparation *job = context;
    for (int item = begin; item < end; item++) {
        const int first = item % job->parts * job->part_columns;
        const bq_columns columns = {first, bq_min(job->part_columns, job->matrices->columns - first)};
        prepare_parts(job, item / job->parts * TOKENS_PER_ITEM, columns, bq_workspace(job->engine, thread));
    }
}

static void prepare(preparation *job) {
    const int width = job->matrices->columns, fours = bq_ceil_div(job->input.count, TOKENS_PER_ITEM);
    int unit = PART_COLUMNS; // a power of two, like a Hadamard block
    for (int m = 0; m < job->count; m++)
        if (job->matrices[m].signs) unit = bq_max(unit, job->engine->architecture.hadamard_block);
    const int wanted = bq_min(bq_max(width / unit, 1), bq_ceil_div(job->engine->capacity.threads, fours));
    job->part_columns = (int)bq_round_up(bq_ceil_div(width, wanted), unit);
    job->parts = bq_ceil_div(width, job->part_columns);
    bq_run(job->engine, BQ_STAGE_INPUTS, prepare_items, job, fours * job->parts);
}

// Multiplies the ternary matrices that share the first one's form, if look-ups are faster for them. Returns how many
// pieces are left.
static int look_up_pieces(bq_engine *engine, bq_piece *pieces, int count) {
    bq_bands chosen = {.engine = engine, .tokens = pieces->tokens, .output = pieces->output};
    const bq_kernel_table *kernels = bq_kernels_of(engine);
    if (!kernels->look_up) return count;
    for (int m = 0, taken = 0; m < count; m++) {
        if (!pieces[m].matrix.ternary || (taken && pieces[m].form != chosen.form)) continue;
        chosen.form = pieces[m].form, chosen.panels += bq_panel_count(pieces[m].matrix.rows);
        chosen.matrices[taken] = &pieces[m].matrix, chosen.out_columns[taken++] = pieces[m].out_column;
    }
    chosen.bands = bq_best_bands(chosen.panels, chosen.tokens, engine->capacity.threads, kernels->register_tokens);
    if (!chosen.bands) return count;
    bq_multiply_bands(&chosen);
    int left = 0;
    for (int m = 0; m < count; m++)
        if (!pieces[m].matrix.ternary || pieces[m].form != chosen.form) pieces[left++] = pieces[m];
    return left;
}

void bq_product(bq_engine *engine, bq_input input, const bq_matrix *matrices, int count, bq_output output) {
    preparation job = {.engine = engine, .input = input, .matrices = matrices, .count = count};
    bq_piece pieces[BQ_MAX_SHARED_INPUTS] = {0};
    for (int m = 0, column = 0; m < count; column += bq_padded_rows(matrices[m++].rows)) {
        int twin = 0;
        while (!bq_same_form(&matrices[twin], &matrices[m])) twin++;
        uint8_t *form = engine->buffers[BQ_FORMS + twin].base;
        job.own_forms[m] = twin == m ? form : NULL;
        pieces[m] = (bq_piece){matrices[m], form, input.count, output, .out_column = column};
    }
    prepare(&job);
    bq_multiply_pieces(engine, pieces, look_up_pieces(engine, pieces, count));
}
