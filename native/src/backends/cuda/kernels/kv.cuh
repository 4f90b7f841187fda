// Writing the KV pool of model/kv.h. In these kernels a block holds one head, a thread to each of its values.
#pragma once

#include "weights.cuh"

namespace {

constexpr int PAGE = BQ_PAGE_TOKENS;

// One position of one KV head.
struct Cell {
    uint8_t *keys, *values;
    int slot, size;

    __device__ Cell(const bq_gpu_kv &kv, const int *pages, int position, int tile, int head_size) {
        keys = kv.base + pages[position / PAGE] * kv.page_bytes + tile * kv.tile_bytes;
        values = keys + kv.key_bytes, slot = position % PAGE, size = head_size;
    }

    __device__ int key_row() const { return slot % PANEL_ROWS; }
    __device__ uint8_t *key_block(int group) const {
        return keys + (slot / PANEL_ROWS * (size / Bytes::GROUP) + group) * Bytes::BLOCK_BYTES;
    }
    __device__ float &value_scale() const { return ((float *)values)[slot]; }
    __device__ int8_t *value_codes() const { return (int8_t *)values + PAGE * sizeof(float) + slot * size; }
    __device__ uint16_t &half_key(int i) const { return ((uint16_t *)keys)[i * PAGE + slot]; }
    __device__ uint16_t *half_values() const { return (uint16_t *)values + slot * size; }
};

using Head = float[LARGEST_HEAD];

// Takes a head into the basis that a q8 pool uses, or back again.
__device__ float change_basis(const bq_gpu_kv &kv, Head &head, float x) {
    if (!kv.q8) return x;
    head[thread_id()] = x;
    hadamard(head, thread_count() & -thread_count(), thread_count());
    return head[thread_id()];
}

// As bq_rope_turn().
__device__ float turn(Head &head, float own, const float *angles, int dimensions, bool adjacent) {
    const int pairs = dimensions / 2, i = thread_id() % pairs;
    head[thread_id()] = own;
    __syncthreads();
    const float x = head[adjacent ? 2 * i : i], y = head[adjacent ? 2 * i + 1 : pairs + i];
    __syncthreads();
    if (thread_id() >= dimensions) return own;
    return thread_id() < pairs ? x * angles[i] - y * angles[pairs + i] : x * angles[pairs + i] + y * angles[i];
}

__device__ void store_key(const bq_gpu_kv &kv, const Cell &cell, float x) {
    if (!kv.q8) {
        cell.half_key(thread_id()) = to_f16(x);
        return;
    }
    const Rounding rounding(Rounding::magnitude(x));
    uint8_t *block = cell.key_block(warp_id());
    if (!lane_id()) ((uint16_t *)block)[cell.key_row()] = to_f16(rounding.scale());
    block[BQ_PANEL_SCALE_BYTES + lane_id() / 4 * BQ_QUAD_BYTES + 4 * cell.key_row() + lane_id() % 4] =
        (uint8_t)(rounding.code(x) + BQ_Q8_OFFSET);
}

// For q8, `head` holds the whole value, as change_basis() leaves it.
__device__ void store_value(const bq_gpu_kv &kv, const Cell &cell, const Head &head, float x) {
    if (!kv.q8) {
        cell.half_values()[thread_id()] = to_f16(x);
        return;
    }
    int magnitude = 0;
    for (int i = lane_id(); i < cell.size; i += WARP) magnitude = most(magnitude, Rounding::magnitude(head[i]));
    const Rounding rounding(magnitude);
    if (!thread_id()) cell.value_scale() = rounding.scale();
    cell.value_codes()[thread_id()] = rounding.code(x);
}

__device__ float *query_at(const bq_gpu_attention &job, int row, int head) {
    return row_of(job.projected, row) + head * (job.architecture.head_size << job.architecture.gated_attention);
}

// Bias, norm and rotation, for a row's keys, then its values, then its queries. Queries go back where they came from.
__global__ void __launch_bounds__(LARGEST_HEAD) place_heads(JOB(bq_gpu_attention)) {
    __shared__ Head head;
    const bq_architecture &a = job.architecture;
    const int size = a.head_size, row = blockIdx.y, i = thread_id(), query = (int)blockIdx.x - 2 * a.kv_heads;
    const bool is_query = query >= 0, is_key = (int)blockIdx.x < a.kv_heads;
    const int index = is_query ? query << a.gated_attention : blockIdx.x % a.kv_heads;
    float *values = is_query ? query_at(job, row, query) : query_at(job, row, a.heads) + blockIdx.x * size;

    float x = values[i];
    if (a.attention_bias) {
        const float *bias = (is_query ? job.query_bias : is_key ? job.key_bias : job.value_bias) + index * size;
        x += bias[i];
        if (is_query && a.gated_attention) values[size + i] += bias[size + i];
    }
    if (is_query || is_key) {
        if (a.qk_norm) {
            const float factor = block_rms_factor(head, size, a.norm_epsilon, [&](int) { return x; });
            x = x * factor * (is_query ? job.query_norm : job.key_norm)[i];
        }
        x = turn(head, x, job.batch.angles + row * a.rope_dimensions, a.rope_dimensions, a.rope_adjacent);
    }
    x = change_basis(job.kv, head, is_query ? x * (1 / sqrtf((float)size)) : x);
    if (is_query) {
        values[i] = x;
        return;
    }
    const bq_gpu_row place = job.batch.rows[row];
    const Cell cell(job.kv, job.batch.pages + job.batch.spans[place.span].first_page, place.position, index, size);
    if (is_key)
        store_key(job.kv, cell, x);
    else
        store_value(job.kv, cell, head, x);
}

// A block per position and tile.
__global__ void __launch_bounds__(LARGEST_HEAD) move_heads(JOB(bq_gpu_move)) {
    __shared__ Head head;
    const int i = thread_id();
    const Cell to(job.kv, job.to_pages, job.to + blockIdx.x, blockIdx.y, job.head_size);
    const Cell from(job.kv, job.from_pages, job.from + blockIdx.x, blockIdx.y, job.head_size);
    float key;
    if (job.kv.q8) {
        if (!i) to.value_scale() = from.value_scale();
        to.value_codes()[i] = from.value_codes()[i];
        key = Bytes::weight(from.key_block(0), from.key_row(), i);
    } else {
        to.half_values()[i] = from.half_values()[i];
        key = from_f16(from.half_key(i));
    }
    if (job.angles) {
        key = turn(head, change_basis(job.kv, head, key), job.angles, job.rope_dimensions, false);
        key = change_basis(job.kv, head, key);
    }
    store_key(job.kv, to, key);
}

void move_cells(bq_gpu_stream *stream, const bq_gpu_move *job) {
    launch(stream, move_heads, dim3(job->count, job->tiles), job->head_size, job);
}

} // namespace
