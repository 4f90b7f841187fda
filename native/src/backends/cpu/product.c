// Matrices that share an input. It is prepared once for all that want it in the same form.
#include "backends/cpu/product.h"

#include "backends/cpu/bands.h"
#include "backends/cpu/pieces.h"
#include "backends/cpu/rows.h"

// Four tokens fill a cache line of an activation tile, so threads that take whole fours never share one.
enum { TOKENS_PER_ITEM = 4 };

typedef struct {
    bq_engine *engine;
    bq_input input;
    const bq_matrix *matrices;
    int count;
    uint8_t *own_forms[BQ_MAX_SHARED_INPUTS]; // NULL for a matrix that reads an earlier one's
} preparation;

int bq_product_workspace_bytes(int rows, int columns) {
    const int bytes = bq_max(2 * columns * sizeof(float), bq_pieces_workspace_bytes(rows));
    return bq_max(bytes, rows > BQ_TILE_TOKENS ? sizeof(bq_look_up_buffers) : 0);
}

static void prepare_rows(void *context, int begin, int end, int thread) {
    const preparation *job = context;
    const int columns = job->matrices->columns, tokens = job->input.count;
    float *spare = bq_workspace(job->engine, thread);
    for (int token = begin * TOKENS_PER_ITEM; token < bq_min(end * TOKENS_PER_ITEM, tokens); token++) {
        const float *row = bq_input_row(job->engine, &job->input, token, columns, spare);
        for (int m = 0; m < job->count; m++)
            if (job->own_forms[m])
                bq_write_form(job->engine, &job->matrices[m], job->own_forms[m], token, tokens, row, spare + columns);
    }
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
    bq_run(engine, BQ_STAGE_INPUTS, prepare_rows, &job, bq_ceil_div(input.count, TOKENS_PER_ITEM));
    bq_multiply_pieces(engine, pieces, look_up_pieces(engine, pieces, count));
}
