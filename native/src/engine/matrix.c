#include "engine/matrix.h"

#include <math.h>
#include <stdatomic.h>

#include "core/numbers.h"

static const struct {
    int weights, bytes;
} BLOCKS[] = {[BQ_F32] = {1, 4},    [BQ_F16] = {1, 2},      [BQ_BF16] = {1, 2},     [BQ_Q8_0] = {32, 34},
              [BQ_Q2_0] = {64, 18}, [BQ_PQ2_0] = {128, 34}, [BQ_PTQ1_0] = {128, 28}};

typedef struct {
    const bq_tensor *tensor;
    const uint8_t *data;
    const bq_matrix *matrix;
    _Atomic bool scales_differ;
} packing;

static size_t stored_bytes(bq_type type, size_t weights) { return weights / BLOCKS[type].weights * BLOCKS[type].bytes; }

uint64_t bq_stored_bytes(const bq_tensor *tensor) {
    if (tensor->type > BQ_PTQ1_0 || tensor->columns % BLOCKS[tensor->type].weights) return 0;
    return stored_bytes(tensor->type, (size_t)tensor->rows * tensor->columns);
}

float bq_stored_float(bq_type type, const uint8_t *data, size_t index) {
    if (type == BQ_F32) return bq_float_from_bits(bq_read32(data + 4 * index));
    uint16_t half = bq_read16(data + 2 * index);
    return type == BQ_F16 ? bq_from_f16(half) : bq_from_bf16(half);
}

static bq_matrix integer_layout(const bq_tensor *tensor, int bits, int group) {
    return (bq_matrix){.panel_bytes = tensor->columns / group * bq_panel_group_bytes(group, bits),
                       .rows = tensor->rows,
                       .columns = tensor->columns,
                       .bits = bits,
                       .group = group,
                       .offset = bits == 8 ? BQ_Q8_OFFSET : BQ_TERNARY_OFFSET};
}

static bq_matrix layout_for(const bq_tensor *tensor) {
    if (tensor->type > BQ_Q8_0) return integer_layout(tensor, 2, BLOCKS[tensor->type].weights);
    if (tensor->type == BQ_Q8_0 || tensor->to_q8) return integer_layout(tensor, 8, BQ_Q8_GROUP);
    static const bq_element elements[] = {
        [BQ_F32] = BQ_ELEMENT_F32, [BQ_F16] = BQ_ELEMENT_F16, [BQ_BF16] = BQ_ELEMENT_BF16};
    return (bq_matrix){.panel_bytes = stored_bytes(tensor->type, (size_t)tensor->columns * BQ_PANEL_ROWS),
                       .rows = tensor->rows,
                       .columns = tensor->columns,
                       .element = elements[tensor->type]};
}

uint64_t bq_matrix_bytes(const bq_tensor *tensor) {
    return layout_for(tensor).panel_bytes * bq_ceil_div(tensor->rows, BQ_PANEL_ROWS);
}

// ---- One group of one row, from a file's block. `lane` points at the row's four bytes in the first chunk. ----

static void put_lane(uint8_t *lane, int index, uint32_t codes) { memcpy(lane + index * BQ_QUAD_BYTES, &codes, 4); }

// Files keep four neighbours in a byte; we keep them in four bytes. That is a 4 x 4 transpose of 2-bit cells.
static void put_two_bit_codes(uint8_t *lane, const uint8_t *codes, int chunks) {
    for (int chunk = 0; chunk < chunks; chunk++) {
        uint32_t cells = bq_read32(codes + 4 * chunk);
        uint32_t moved = (cells ^ cells >> 6) & 0x00CC00CC;
        cells ^= moved ^ moved << 6;
        moved = (cells ^ cells >> 12) & 0x0000F0F0;
        put_lane(lane, chunk, cells ^ moved ^ moved << 12);
    }
}

// Each byte is a base-3 fraction: multiplying by 3 pushes its next digit out of the top.
static inline void read_trits(uint8_t *out, const uint8_t *bytes, int count, int digits) {
    uint8_t fractions[16];
    memcpy(fractions, bytes, count);
    for (int digit = 0; digit < digits; digit++)
        for (int i = 0; i < count; i++) {
            uint16_t tripled = (uint16_t)(3 * fractions[i]);
            out[digit * count + i] = tripled >> 8;
            fractions[i] = (uint8_t)tripled;
        }
}

static void put_trits(uint8_t *lane, const uint8_t *block) {
    uint8_t codes[128];
    read_trits(codes, block, 16, 5);
    read_trits(codes + 80, block + 16, 8, 5);
    read_trits(codes + 120, block + 24, 2, 4);
    for (int chunk = 0; chunk < 8; chunk++) {
        const uint8_t *at = codes + 16 * chunk;
        put_lane(lane, chunk,
                 bq_read32(at) | bq_read32(at + 4) << 2 | bq_read32(at + 8) << 4 | bq_read32(at + 12) << 6);
    }
}

static void put_signed_bytes(uint8_t *lane, const void *weights) {
    for (int quad = 0; quad < BQ_Q8_GROUP / 4; quad++)
        put_lane(lane, quad, bq_read32((const uint8_t *)weights + 4 * quad) ^ 0x80808080);
}

// Rounds as Q8_0 files are rounded, so that a checkpoint and its Q8_0 file hold the same weights.
static uint16_t put_floats_as_q8(uint8_t *lane, bq_type type, const uint8_t *block) {
    float values[BQ_Q8_GROUP], largest = 0;
    bool finite = true;
    for (int i = 0; i < BQ_Q8_GROUP; i++) values[i] = bq_stored_float(type, block, i);
    for (int i = 0; i < BQ_Q8_GROUP; i++) {
        finite &= isfinite(values[i]) != 0;
        largest = fabsf(values[i]) > largest ? fabsf(values[i]) : largest;
    }
    int8_t weights[BQ_Q8_GROUP] = {0};
    float scale = largest / 127, factor = scale > 0x1p-100f ? 1 / scale : 0;
    for (int i = 0; finite && i < BQ_Q8_GROUP; i++)
        weights[i] = (int8_t)((double)(values[i] * factor) + copysign(0.5, values[i]));
    put_signed_bytes(lane, weights);
    return bq_to_f16(finite ? scale : NAN);
}

// Returns the group's scale.
static uint16_t put_group(uint8_t *lane, bq_type type, const uint8_t *block, int group) {
    switch (type) {
    case BQ_Q8_0: put_signed_bytes(lane, block + 2); return bq_read16(block);
    case BQ_PQ2_0: put_two_bit_codes(lane, block + 2, 8); return bq_read16(block);
    case BQ_PTQ1_0: put_trits(lane, block); return bq_read16(block + 26);
    case BQ_Q2_0:
        for (int half = 0; half < group / 64; half++)
            put_two_bit_codes(lane + 4 * half * BQ_QUAD_BYTES, block + 18 * half + 2, 4);
        return bq_read16(block);
    default: return put_floats_as_q8(lane, type, block);
    }
}

static void pack_panels(void *context, int begin, int end, int thread) {
    (void)thread;
    const packing *job = context;
    const bq_matrix matrix = *job->matrix;
    const bq_type type = job->tensor->type;
    const size_t row_bytes = stored_bytes(type, matrix.columns), step = stored_bytes(type, bq_max(matrix.group, 1));
    for (int panel = begin; panel < end; panel++) {
        uint8_t *out = (uint8_t *)matrix.panels + panel * matrix.panel_bytes;
        const uint8_t *first = job->data + row_bytes * panel * BQ_PANEL_ROWS;
        const int rows = bq_min(BQ_PANEL_ROWS, matrix.rows - panel * BQ_PANEL_ROWS);
        for (const uint8_t *block = first; block < first + row_bytes; block += step) {
            for (int row = 0; row < rows; row++) {
                const uint8_t *source = block + row * row_bytes;
                if (matrix.bits) {
                    uint16_t scale = put_group(out + BQ_PANEL_SCALE_BYTES + 4 * row, type, source, matrix.group);
                    memcpy(out + 2 * row, &scale, 2);
                } else if (step == 2) {
                    memcpy(out + 2 * row, source, 2);
                } else {
                    memcpy(out + 4 * row, source, 4);
                }
            }
            out += matrix.bits ? bq_panel_group_bytes(matrix.group, matrix.bits) : step * BQ_PANEL_ROWS;
        }
    }
}

static void compare_scale_pairs(void *context, int begin, int end, int thread) {
    (void)thread;
    packing *job = context;
    const size_t row_bytes = stored_bytes(BQ_Q2_0, job->tensor->columns);
    bool differ = false;
    for (const uint8_t *pair = job->data + begin * row_bytes; pair < job->data + end * row_bytes; pair += 36)
        differ |= bq_read16(pair) != bq_read16(pair + 18);
    if (differ) job->scales_differ = true;
}

bool bq_matrix_pack(bq_matrix *matrix, const bq_tensor *tensor, const uint8_t *data, bq_arena *arena, bq_pool *pool) {
    bq_matrix packed = layout_for(tensor);
    packing job = {.tensor = tensor, .data = data, .matrix = &packed};
    // Bonsai's Q2_0 files write each scale of 128 weights twice. Joining the halves makes them equal to its other
    // files.
    if (tensor->type == BQ_Q2_0 && tensor->columns % 128 == 0) {
        bq_pool_run(pool, compare_scale_pairs, &job, tensor->rows);
        if (!job.scales_differ) packed = integer_layout(tensor, 2, 128);
    }
    int panels = bq_ceil_div(tensor->rows, BQ_PANEL_ROWS);
    if (!(packed.panels = bq_arena_take(arena, packed.panel_bytes * panels))) return false;
    bq_pool_run(pool, pack_panels, &job, panels);
    *matrix = packed;
    return true;
}

void bq_matrix_row(const bq_matrix *matrix, int row, float *out) {
    const uint8_t *panel = matrix->panels + row / BQ_PANEL_ROWS * matrix->panel_bytes;
    row %= BQ_PANEL_ROWS;
    if (!matrix->bits) {
        static const bq_type types[] = {
            [BQ_ELEMENT_F32] = BQ_F32, [BQ_ELEMENT_F16] = BQ_F16, [BQ_ELEMENT_BF16] = BQ_BF16};
        for (int column = 0; column < matrix->columns; column++)
            out[column] = bq_stored_float(types[matrix->element], panel, column * BQ_PANEL_ROWS + row);
        return;
    }
    for (int first = 0; first < matrix->columns; first += matrix->group) {
        float scale = bq_from_f16(bq_read16(panel + 2 * row));
        for (int column = 0; column < matrix->group; column++)
            *out++ = (float)(bq_panel_code(panel, matrix->bits, row, column) - matrix->offset) * scale;
        panel += bq_panel_group_bytes(matrix->group, matrix->bits);
    }
}
