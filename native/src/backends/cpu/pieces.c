#include "backends/cpu/pieces.h"

enum {
    // Items shrink, down to one panel, until there are this many for each thread.
    ITEMS_PER_THREAD = 3,
    // A panel of floats takes about as long as this many of ternary weights.
    FLOAT_PANEL_COST = 8,
    // A large batch is blocked for the caches. A slice of two panels stays in L1 while all tokens pass over it, and a
    // stripe of the activations stays in L2 while a set of panels passes over that.
    SLICE_PANELS = 2,
    SLICE_COLUMNS = BQ_LARGEST_BLOCK,
    STRIPE_BYTES = 256 << 10,
    SET_PANELS = 8,
    UNPACKED_BYTES = SLICE_PANELS * BQ_UNPACKED_PANEL_BYTES,
};

int bq_pieces_workspace_bytes(int rows) { return UNPACKED_BYTES + sizeof(float) * SET_PANELS * rows * BQ_PANEL_ROWS; }

static size_t form_row_bytes(const bq_matrix *matrix) {
    if (!matrix->format.packing) return matrix->columns * sizeof(float);
    return matrix->columns / matrix->format.group * bq_tile_group_bytes(matrix->format.group, 1);
}

void bq_write_form(const bq_engine *engine, const bq_matrix *matrix, uint8_t *form, bq_form_part part, float *spare) {
    const bq_kernel_table *kernels = bq_kernels_of(engine);
    const bq_format format = matrix->format;
    const int first = part.columns.first, count = part.columns.count;
    const float *x = part.values + first;
    if (matrix->signs) {
        kernels->multiply(spare, x, matrix->signs + first, count);
        kernels->hadamard(spare, engine->architecture.hadamard_block, count);
        x = spare;
    }
    if (!format.packing) {
        memcpy(form + part.token * form_row_bytes(matrix) + first * sizeof *x, x, count * sizeof *x);
    } else if (bq_takes_long_tiles(kernels, format, part.tokens)) {
        const size_t groups =
            (size_t)part.token / BQ_LONG_TOKENS * matrix->columns / format.group + first / format.group;
        kernels->quantize_long(form + groups * bq_long_group_bytes(format), part.token % BQ_LONG_TOKENS, x, count,
                               format);
    } else {
        const int place = part.token % BQ_TILE_TOKENS,
                  tokens = bq_min(BQ_TILE_TOKENS, part.tokens - part.token + place);
        uint8_t *tile = form + (part.token - place) * form_row_bytes(matrix);
        kernels->quantize(tile + first / format.group * bq_tile_group_bytes(format.group, tokens), place, tokens, x,
                          count, format.group, format.offset);
    }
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
                                                      .ahead = slice + 64 * column_bytes,
                                                      .fresh = !column});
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
                         .groups = matrix->columns / matrix->format.group,
                         .fresh = true};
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
    tile.out = panel_sums(set, panel), tile.weights = weights_at(set, panel, column), tile.fresh = !column;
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
                        .ahead_bytes = columns_bytes(format, SLICE_COLUMNS),
                        .fresh = !column});
}

static void multiply_many(const panel_set *set) {
    const bool is_long = bq_takes_long_tiles(set->kernels, set->matrix->format, set->tokens);
    const int columns = set->matrix->columns, step = is_long ? 1 : SLICE_PANELS;
    const bq_format format = set->matrix->format;
    const int column_bytes =
        is_long ? set->tokens * (int)bq_long_group_bytes(format) / (BQ_LONG_TOKENS * format.group) : set->tokens;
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

typedef struct {
    bq_engine *engine;
    const bq_piece *pieces;
    int count;
} product;

static void multiply_set(const product *job, const bq_piece *piece, int first, int panels, int spacing, int thread) {
    const bq_matrix *matrix = &piece->matrix;
    uint8_t *workspace = bq_workspace(job->engine, thread);
    const panel_set set = {.kernels = bq_kernels_of(job->engine),
                           .matrix = matrix,
                           .weights = matrix->panels + first * matrix->panel_bytes,
                           .form = piece->form,
                           .panels = panels,
                           .spacing = spacing,
                           .tokens = piece->tokens,
                           .sums = (float *)(workspace + UNPACKED_BYTES),
                           .unpacked = workspace};
    if (!matrix->format.packing)
        multiply_floats(&set);
    else if (set.tokens <= BQ_TILE_TOKENS)
        multiply_few(&set);
    else
        multiply_many(&set);
    int columns[SET_PANELS];
    for (int panel = 0; panel < panels; panel++)
        columns[panel] = piece->out_column + (first + panel * spacing) * BQ_PANEL_ROWS;
    bq_write_sums(
        job->engine, piece->output, 0,
        (bq_panel_sums){set.sums, set.tokens * BQ_PANEL_ROWS, columns, .panels = panels, .tokens = set.tokens});
}

// The tokens of items [begin, end) out of `items`.
static bq_piece float_part(const bq_piece *piece, int begin, int end, int items) {
    const int tiles = bq_ceil_div(piece->tokens, BQ_TILE_TOKENS);
    const int first = bq_min(bq_ceil_div(begin * tiles, items) * BQ_TILE_TOKENS, piece->tokens);
    bq_piece part = *piece;
    part.tokens = bq_min(bq_ceil_div(end * tiles, items) * BQ_TILE_TOKENS, piece->tokens) - first;
    part.form += first * form_row_bytes(&piece->matrix);
    part.output.rows.values = bq_row(piece->output.rows, first);
    return part;
}

// In a large batch an item is neighbouring panels. In a small one it is a panel from each of several stretches of the
// matrix, so that a run of items reads several long streams: one alone does not keep the memory busy. A panel of floats
// is several items, which divide its tiles of tokens, so that a thread's share of items is also its share of the time.
static void multiply_piece(const product *job, const bq_piece *piece, int begin, int end, int thread) {
    const int panels = bq_panel_count(piece->matrix.rows);
    if (!piece->matrix.format.packing) {
        const int cost = piece->items / panels;
        for (int panel = begin / cost; panel * cost < end; panel++) {
            const bq_piece part =
                float_part(piece, bq_max(begin - panel * cost, 0), bq_min(end - panel * cost, cost), cost);
            if (part.tokens) multiply_set(job, &part, panel, 1, 1, thread);
        }
    } else if (piece->tokens <= BQ_TILE_TOKENS) {
        for (int item = begin; item < end; item++)
            multiply_set(job, piece, item, bq_ceil_div(panels - item, piece->items), piece->items, thread);
    } else {
        const int last = bq_min(end * piece->item_panels, panels);
        for (int panel = begin * piece->item_panels; panel < last; panel += SET_PANELS)
            multiply_set(job, piece, panel, bq_min(SET_PANELS, last - panel), 1, thread);
    }
}

static void multiply_items(void *context, int begin, int end, int thread) {
    const product *job = context;
    for (const bq_piece *piece = job->pieces; piece < job->pieces + job->count; piece++) {
        const int from = bq_max(begin - piece->first_item, 0), to = bq_min(end - piece->first_item, piece->items);
        if (from < to) multiply_piece(job, piece, from, to, thread);
    }
}

void bq_multiply_pieces(bq_engine *engine, bq_piece *pieces, int count) {
    int panels = 0, items = 0;
    for (int i = 0; i < count; i++) panels += bq_panel_count(pieces[i].matrix.rows);
    const int finest = bq_max(1, panels / (ITEMS_PER_THREAD * engine->capacity.threads));
    // The last piece goes first. It is the one with floats, if any is, and a long item must not end a share.
    for (int i = count - 1; i >= 0; i--) {
        bq_piece *piece = &pieces[i];
        const int own = bq_panel_count(piece->matrix.rows);
        piece->item_panels = bq_min(finest, piece->tokens <= BQ_TILE_TOKENS ? bq_best_reading().streams : SLICE_PANELS);
        piece->items = piece->matrix.format.packing ? bq_ceil_div(own, piece->item_panels)
                                                    : own * bq_max(FLOAT_PANEL_COST / piece->item_panels,
                                                                   bq_ceil_div(piece->tokens, BQ_TILE_TOKENS));
        piece->first_item = items, items += piece->items;
    }
    bq_run(engine, BQ_STAGE_PRODUCTS, multiply_items, &(product){engine, pieces, count}, items);
}
