// A product has two stages. First each token's row is rotated and quantised, once for all the
// matrices that want it in the same form. Then threads share out the weight panels, and never a sum.
#include "backends/cpu/product.h"

#include "backends/cpu/bands.h"
#include "backends/cpu/rows.h"

enum {
    // Four tokens fill a cache line of an activation tile, so threads that take whole fours never share one.
    TOKENS_PER_ITEM = 4,
    // Items shrink, down to one panel, until there are this many for each thread.
    ITEMS_PER_THREAD = 3,
    // A large batch is blocked for the caches. A slice of two panels stays in L1 while all tokens pass over it, and a
    // stripe of the activations stays in L2 while a set of panels passes over that.
    SLICE_PANELS = 2,
    SLICE_COLUMNS = BQ_LARGEST_BLOCK,
    STRIPE_BYTES = 256 << 10,
    SET_PANELS = 8,
    UNPACKED_BYTES = SLICE_PANELS * BQ_UNPACKED_PANEL_BYTES,
};

typedef struct {
    bq_engine *engine;
    bq_input input;
    const bq_matrix *matrices;
    int count;
    uint8_t *forms[BQ_MAX_SHARED_INPUTS]; // each matrix's prepared input
    bool owns_form[BQ_MAX_SHARED_INPUTS];
    bool in_bands[BQ_MAX_SHARED_INPUTS]; // and so without items here
    int item_panels;                     // the most that a thread takes at a time
    bq_output output;
    int out_columns[BQ_MAX_SHARED_INPUTS];
} product;

int bq_product_workspace_bytes(int rows, int columns) {
    const int floats = bq_max(2 * columns, UNPACKED_BYTES / 4 + SET_PANELS * rows * BQ_PANEL_ROWS);
    return bq_max(floats * sizeof(float), rows > BQ_TILE_TOKENS ? sizeof(bq_look_up_buffers) : 0);
}

static size_t form_row_bytes(const bq_matrix *matrix) {
    if (!matrix->format.packing) return matrix->columns * sizeof(float);
    return matrix->columns / matrix->format.group * bq_tile_group_bytes(matrix->format.group, 1);
}

static bool same_form(const bq_matrix *a, const bq_matrix *b) {
    return a->signs == b->signs && a->format.group == b->format.group && a->format.offset == b->format.offset;
}

static void prepare_row(const product *job, int token, float *workspace) {
    const bq_kernel_table *kernels = bq_kernels_of(job->engine);
    const bq_architecture *architecture = &job->engine->architecture;
    const bq_input *input = &job->input;
    const int columns = job->matrices->columns;
    const float *plain = bq_input_row(job->engine, input, token, columns, workspace);

    for (int m = 0; m < job->count; m++) {
        if (!job->owns_form[m]) continue;
        const bq_matrix *matrix = &job->matrices[m];
        const float *row = plain;
        if (matrix->signs) {
            kernels->multiply(workspace + columns, plain, matrix->signs, columns);
            kernels->hadamard(workspace + columns, architecture->hadamard_block, columns);
            row = workspace + columns;
        }
        if (bq_takes_long_tiles(kernels, matrix->format, input->count)) {
            kernels->quantize_long(job->forms[m], token, row, columns, matrix->format);
        } else if (matrix->format.packing) {
            int first = token - token % BQ_TILE_TOKENS;
            kernels->quantize(job->forms[m] + first * form_row_bytes(matrix), token - first,
                              bq_min(BQ_TILE_TOKENS, input->count - first), row, columns, matrix->format.group,
                              matrix->format.offset);
        } else {
            memcpy(job->forms[m] + token * form_row_bytes(matrix), row, form_row_bytes(matrix));
        }
    }
}

static void prepare_rows(void *context, int begin, int end, int thread) {
    const product *job = context;
    for (int token = begin * TOKENS_PER_ITEM; token < bq_min(end * TOKENS_PER_ITEM, job->input.count); token++)
        prepare_row(job, token, bq_workspace(job->engine, thread));
}

// Up to SET_PANELS evenly spaced panels of one matrix.
typedef struct {
    const bq_kernel_table *kernels;
    const bq_matrix *matrix;
    const uint8_t *weights, *form;
    int panels, spacing, tokens;
    float *sums; // [panels][tokens][BQ_PANEL_ROWS]
    uint8_t *unpacked;
} panel_set;

static float *panel_sums(const panel_set *set, int panel) { return set->sums + panel * set->tokens * BQ_PANEL_ROWS; }

static const uint8_t *panel_weights(const panel_set *set, int panel) {
    return set->weights + panel * set->spacing * set->matrix->panel_bytes;
}

static void multiply_floats(const panel_set *set) {
    const bq_matrix *matrix = set->matrix;
    const size_t column_bytes = BQ_PANEL_ROWS * bq_element_bytes(matrix->element);
    for (int panel = 0; panel < set->panels; panel++)
        for (int column = 0; column < matrix->columns; column += SLICE_COLUMNS) {
            const uint8_t *slice = panel_weights(set, panel) + column * column_bytes;
            set->kernels->float_tile(&(bq_float_tile){.out = panel_sums(set, panel),
                                                      .out_pitch = BQ_PANEL_ROWS,
                                                      .left = (const float *)set->form + column,
                                                      .left_pitch = matrix->columns,
                                                      .right = slice,
                                                      .right_type = matrix->element,
                                                      .right_pitch = BQ_PANEL_ROWS,
                                                      .rows = set->tokens,
                                                      .columns = BQ_PANEL_ROWS,
                                                      .depth = bq_min(SLICE_COLUMNS, matrix->columns - column),
                                                      .ahead = slice + 64 * column_bytes});
        }
}

static bq_int_tile whole_set(const panel_set *set) {
    const bq_matrix *matrix = set->matrix;
    return (bq_int_tile){.out = set->sums,
                         .out_pitch = BQ_PANEL_ROWS,
                         .weights = set->weights,
                         .panels = set->panels,
                         .panel_pitch = set->spacing * matrix->panel_bytes,
                         .out_panel_pitch = set->tokens * BQ_PANEL_ROWS,
                         .format = matrix->format,
                         .activations = set->form,
                         .tokens = set->tokens,
                         .groups = matrix->columns / matrix->format.group};
}

// One tile of tokens: the weights stream from memory through the kernel, once.
static void multiply_few(const panel_set *set) {
    bq_int_tile tile = whole_set(set);
    tile.prefetch = bq_best_reading().prefetch;
    set->kernels->int_tile(&tile);
}

static size_t columns_bytes(bq_format format, int columns) {
    return columns / bq_block_columns(format) * bq_block_bytes(format);
}

static const uint8_t *weights_at(const panel_set *set, int panel, int column) {
    return panel_weights(set, panel) + columns_bytes(set->matrix->format, column);
}

// The token tiles take turns to prefetch the slice that comes next.
static void multiply_slice(const panel_set *set, int panel, int column, const uint8_t *next) {
    const bq_matrix *matrix = set->matrix;
    const int columns = bq_min(SLICE_COLUMNS, matrix->columns - column);
    bq_int_tile tile = whole_set(set);
    tile.out = panel_sums(set, panel), tile.weights = weights_at(set, panel, column);
    tile.panels = bq_min(SLICE_PANELS, set->panels - panel), tile.groups = columns / tile.format.group;
    if (tile.format.packing != BQ_BYTES) {
        for (int p = 0; p < tile.panels; p++)
            set->kernels->unpack(set->unpacked + p * BQ_UNPACKED_PANEL_BYTES, tile.weights + p * tile.panel_pitch,
                                 tile.format, columns / bq_block_columns(tile.format));
        tile.weights = set->unpacked, tile.panel_pitch = BQ_UNPACKED_PANEL_BYTES;
        tile.format.packing = bq_unpacked(tile.format.packing);
    }
    const size_t row_bytes = form_row_bytes(matrix), skipped_groups = column / tile.format.group;
    const int tiles = bq_ceil_div(set->tokens, BQ_TILE_TOKENS);
    tile.ahead_bytes = columns_bytes(matrix->format, SLICE_COLUMNS) / (tiles / SLICE_PANELS);
    for (int i = 0, first = 0; i < tiles; i++, first += BQ_TILE_TOKENS, tile.out += BQ_TILE_TOKENS * BQ_PANEL_ROWS) {
        tile.tokens = bq_min(BQ_TILE_TOKENS, set->tokens - first);
        tile.activations =
            set->form + first * row_bytes + skipped_groups * bq_tile_group_bytes(tile.format.group, tile.tokens);
        tile.ahead = next + i % SLICE_PANELS * matrix->panel_bytes + i / SLICE_PANELS * tile.ahead_bytes;
        if (i == tiles - tiles % SLICE_PANELS) tile.ahead = next, tile.ahead_bytes = 0;
        set->kernels->int_tile(&tile);
    }
}

static void multiply_long_slice(const panel_set *set, int panel, int column, const uint8_t *next) {
    const bq_format format = set->matrix->format;
    const int columns = set->matrix->columns;
    set->kernels->long_tile(
        &(bq_long_tile){.out = panel_sums(set, panel),
                        .out_pitch = BQ_PANEL_ROWS,
                        .weights = weights_at(set, panel, column),
                        .format = format,
                        .activations = set->form + column / format.group * bq_long_group_bytes(format),
                        .tokens = set->tokens,
                        .groups = bq_min(SLICE_COLUMNS, columns - column) / format.group,
                        .row_groups = columns / format.group,
                        .ahead = next,
                        .ahead_bytes = columns_bytes(format, SLICE_COLUMNS)});
}

static void multiply_many(const panel_set *set) {
    const bool is_long = bq_takes_long_tiles(set->kernels, set->matrix->format, set->tokens);
    const int columns = set->matrix->columns, step = is_long ? 1 : SLICE_PANELS;
    const int column_bytes = set->tokens << (is_long && bq_unpacked(set->matrix->format.packing) == BQ_BYTES);
    const int stripe = bq_max(STRIPE_BYTES / column_bytes / SLICE_COLUMNS, 1) * SLICE_COLUMNS;
    for (int start = 0; start < columns; start += stripe) {
        const int end = bq_min(start + stripe, columns);
        for (int panel = 0, later = step; panel < set->panels; panel = later, later += step)
            for (int column = start; column < end; column += SLICE_COLUMNS) {
                const uint8_t *next = column + SLICE_COLUMNS < end ? weights_at(set, panel, column + SLICE_COLUMNS)
                                      : later < set->panels        ? weights_at(set, later, start)
                                      : end < columns              ? weights_at(set, 0, end)
                                                                   : weights_at(set, set->panels, 0);
                (is_long ? multiply_long_slice : multiply_slice)(set, panel, column, next);
            }
    }
}

static void write_sums(const product *job, const panel_set *set, int out_column) {
    for (int token = 0; token < set->tokens; token++)
        for (int panel = 0; panel < set->panels; panel++)
            bq_write_sums(job->output, token, out_column + panel * set->spacing * BQ_PANEL_ROWS,
                          panel_sums(set, panel) + token * BQ_PANEL_ROWS);
}

static int items_of(const product *job, int m) {
    return job->in_bands[m] ? 0 : bq_ceil_div(bq_panel_count(job->matrices[m].rows), job->item_panels);
}

static void multiply_set(const product *job, int m, int first, int panels, int spacing, int thread) {
    const bq_matrix *matrix = &job->matrices[m];
    uint8_t *workspace = bq_workspace(job->engine, thread);
    const panel_set set = {.kernels = bq_kernels_of(job->engine),
                           .matrix = matrix,
                           .weights = matrix->panels + first * matrix->panel_bytes,
                           .form = job->forms[m],
                           .panels = panels,
                           .spacing = spacing,
                           .tokens = job->input.count,
                           .sums = (float *)(workspace + UNPACKED_BYTES),
                           .unpacked = workspace};
    memset(set.sums, 0, sizeof(float) * set.panels * set.tokens * BQ_PANEL_ROWS);
    if (!matrix->format.packing)
        multiply_floats(&set);
    else if (set.tokens <= BQ_TILE_TOKENS)
        multiply_few(&set);
    else
        multiply_many(&set);
    write_sums(job, &set, job->out_columns[m] + first * BQ_PANEL_ROWS);
}

// In a large batch an item is neighbouring panels. In a small one it is a panel from each of several stretches of the
// matrix, so that a run of items reads several long streams: one alone does not keep the memory busy.
static void multiply_matrix_items(const product *job, int m, int begin, int end, int thread) {
    const int panels = bq_panel_count(job->matrices[m].rows), items = items_of(job, m);
    if (job->input.count <= BQ_TILE_TOKENS) {
        for (int item = begin; item < end; item++)
            multiply_set(job, m, item, bq_ceil_div(panels - item, items), items, thread);
        return;
    }
    const int last = bq_min(end * job->item_panels, panels);
    for (int panel = begin * job->item_panels; panel < last; panel += SET_PANELS)
        multiply_set(job, m, panel, bq_min(SET_PANELS, last - panel), 1, thread);
}

// Items are numbered through all the matrices.
static void multiply_items(void *context, int begin, int end, int thread) {
    const product *job = context;
    for (int m = 0; m < job->count; begin -= items_of(job, m), end -= items_of(job, m), m++)
        multiply_matrix_items(job, m, bq_max(begin, 0), bq_min(end, items_of(job, m)), thread);
}

// Takes the ternary matrices that share the first one's form, if look-ups are faster for them.
static bq_bands choose_bands(product *job) {
    bq_bands chosen = {.engine = job->engine, .tokens = job->input.count, .output = job->output};
    if (!bq_kernels_of(job->engine)->look_up) return chosen;
    for (int m = 0, count = 0; m < job->count; m++) {
        if (!job->matrices[m].ternary || (count && job->forms[m] != chosen.form)) continue;
        chosen.form = job->forms[m], chosen.panels += bq_panel_count(job->matrices[m].rows);
        chosen.matrices[count] = &job->matrices[m], chosen.out_columns[count++] = job->out_columns[m];
    }
    chosen.bands = bq_best_bands(chosen.panels, chosen.tokens, job->engine->capacity.threads);
    for (int m = 0; chosen.bands && m < job->count; m++)
        job->in_bands[m] = job->matrices[m].ternary && job->forms[m] == chosen.form;
    return chosen;
}

void bq_product(bq_engine *engine, bq_input input, const bq_matrix *matrices, int count, bq_output output) {
    product job = {.engine = engine, .input = input, .matrices = matrices, .count = count, .output = output};
    int panels = 0;
    for (int m = 0; m < count; m++) {
        int twin = 0;
        while (!same_form(&matrices[twin], &matrices[m])) twin++;
        job.owns_form[m] = twin == m;
        job.forms[m] = engine->buffers[BQ_FORMS + twin].base;
        job.out_columns[m] = panels * BQ_PANEL_ROWS;
        panels += bq_panel_count(matrices[m].rows);
    }
    bq_bands bands = choose_bands(&job);
    if (bands.bands) panels -= bands.panels;
    const int most = input.count <= BQ_TILE_TOKENS ? bq_best_reading().streams : SLICE_PANELS;
    job.item_panels = bq_max(1, bq_min(most, panels / (ITEMS_PER_THREAD * engine->capacity.threads)));
    int items = 0;
    for (int m = 0; m < count; m++) items += items_of(&job, m);
    bq_run(engine, BQ_STAGE_INPUTS, prepare_rows, &job, bq_ceil_div(input.count, TOKENS_PER_ITEM));
    bq_multiply_bands(&bands);
    bq_run(engine, BQ_STAGE_PRODUCTS, multiply_items, &job, items);
}
