// Writing the KV pool of model/kv.h. A block holds one head, a thread to each of its values.
#pragma once

#include "weights.cuh"

namespace {

constexpr int PAGE = BQ_PAGE_TOKENS;

// One position of one KV head.
struct Cell {
    uint8_t *keys, *values;
    int slot, size;

    __device__ Cell(const bq_gpu_mixer &job, const int *pages, int position, int head) {
        keys = job.pool + pages[position / PAGE] * job.page_bytes + job.layer.page_at + head * job.layer.tile_bytes;
        values = keys + job.layer.key_bytes, slot = position % PAGE, size = job.layer.spec.attention.head_size;
    }

    __device__ int key_row() const { return slot % PANEL_ROWS; }
    __device__ uint8_t *key_panel() const {
        return keys + slot / PANEL_ROWS * (size / Bytes::GROUP) * Bytes::BLOCK_BYTES;
    }
    __device__ float &value_scale() const { return ((float *)values)[slot]; }
    __device__ int8_t *value_codes() const { return (int8_t *)values + PAGE * sizeof(float) + slot * size; }
    __device__ uint16_t &half_key(int i) const { return ((uint16_t *)keys)[i * PAGE + slot]; }
    __device__ uint16_t *half_values() const { return (uint16_t *)values + slot * size; }
};

using Head = float[LARGEST_HEAD];

// Takes a head into the basis that a q8 pool uses, or back again.
__device__ float change_basis(const bq_gpu_mixer &job, Head &head, float x) {
    if (!job.q8) return x;
    const int size = job.layer.spec.attention.head_size;
    head[thread_id()] = x;
    hadamard(head, size & -size, size);
    return head[thread_id()];
}

// As bq_rope_turn().
__device__ float turn(Head &head, float own, const float *angles, int dimensions, bool adjacent) {
    if (!dimensions) return own;
    const int pairs = dimensions / 2, i = thread_id() % pairs;
    head[thread_id()] = own;
    __syncthreads();
    const float x = head[adjacent ? 2 * i : i], y = head[adjacent ? 2 * i + 1 : pairs + i];
    __syncthreads();
    if (thread_id() >= dimensions) return own;
    return thread_id() < pairs ? x * angles[i] - y * angles[pairs + i] : x * angles[pairs + i] + y * angles[i];
}

__device__ void store_key(const bq_gpu_mixer &job, const Cell &cell, float x) {
    if (!job.q8) {
        cell.half_key(thread_id()) = to_f16(x);
        return;
    }
    const Rounding rounding = Rounding::of_warp(Rounding::magnitude(x));
    uint8_t *block = cell.key_panel() + warp_id() * Bytes::BLOCK_BYTES;
    if (!lane_id()) ((uint16_t *)block)[cell.key_row()] = to_f16(rounding.scale());
    block[BQ_PANEL_SCALE_BYTES + lane_id() / 4 * BQ_QUAD_BYTES + 4 * cell.key_row() + lane_id() % 4] =
        (uint8_t)(rounding.code(x) + BQ_Q8_OFFSET);
}

// For q8, `head` holds the whole value, as change_basis() leaves it.
__device__ void store_value(const bq_gpu_mixer &job, const Cell &cell, const Head &head, float x) {
    if (!job.q8) {
        cell.half_values()[thread_id()] = to_f16(x);
        return;
    }
    int magnitude = 0;
    for (int i = lane_id(); i < cell.size; i += WARP) magnitude = most(magnitude, Rounding::magnitude(head[i]));
    const Rounding rounding = Rounding::of_warp(magnitude);
    if (!thread_id()) cell.value_scale() = rounding.scale();
    cell.value_codes()[thread_id()] = rounding.code(x);
}

__device__ float *query_at(const bq_gpu_mixer &job, int row, int head) {
    const bq_attention_spec &a = job.layer.spec.attention;
    return row_of(job.projected, row) + head * (a.head_size << a.gated);
}

// Bias, norm and rotation, by a block per row and head. A row's heads are its keys, its values, and then its queries,
// which go back where they were.
__global__ void __launch_bounds__(LARGEST_HEAD) place_heads(JOB(bq_gpu_mixer)) {
    __shared__ Head head;
    let_next_launch_start();
    const bq_attention_spec &a = job.layer.spec.attention;
    const int row = blockIdx.x, number = blockIdx.y, size = a.head_size, i = thread_id();
    const int query = number - 2 * a.kv_heads;
    const bool is_query = query >= 0, is_key = number < a.kv_heads, has_norm = a.qk_norm && (is_query || is_key);
    const int index = is_query ? query << a.gated : number % a.kv_heads;
    float *values = is_query ? query_at(job, row, query) : query_at(job, row, a.heads) + number * size;
    const bq_batch_row &place = job.batch.rows[row];
    const Cell cell(job, job.batch.spans[place.span].pages, place.position, is_query ? 0 : index);
    const bq_norm &norm = is_query ? job.layer.query_norm : job.layer.key_norm;
    const float norm_weight = has_norm ? norm.weights[i] : 1;
    wait_for_earlier_launches();

    float x = values[i];
    if (a.bias) {
        const float *bias = job.layer.biases[is_query ? BQ_QUERY : is_key ? BQ_KEY : BQ_VALUE] + index * size;
        x += bias[i];
        if (is_query && a.gated) values[size + i] += bias[size + i];
    }
    if (has_norm) x = x * block_rms_factor(head, size, norm.epsilon, [&](int) { return x; }) * norm_weight;
    if (is_query || is_key)
        x = turn(head, x, job.batch.angles[job.layer.attention_kind] + row * a.rope.dimensions, a.rope.dimensions,
                 a.rope.adjacent);
    x = change_basis(job, head, is_query ? x * a.score_scale : x);
    if (is_query)
        values[i] = x;
    else if (is_key)
        store_key(job, cell, x);
    else
        store_value(job, cell, head, x);
}

// A block per position and KV head.
__global__ void __launch_bounds__(LARGEST_HEAD) move_heads(JOB(bq_gpu_mixer)) {
    __shared__ Head head;
    wait_for_earlier_launches();
    const bq_batch_span *spans = job.batch.spans;
    const int i = thread_id();
    const Cell to(job, spans[0].pages, spans[0].position + blockIdx.x, blockIdx.y);
    const Cell from(job, spans[1].pages, spans[1].position + blockIdx.x, blockIdx.y);
    float key;
    if (job.q8) {
        if (!i) to.value_scale() = from.value_scale();
        to.value_codes()[i] = from.value_codes()[i];
        key = Bytes::weight({from.key_panel()}, from.key_row(), i);
    } else {
        to.half_values()[i] = from.half_values()[i];
        key = from_f16(from.half_key(i));
    }
    if (spans[0].position != spans[1].position) {
        const float *angles = job.batch.angles[job.layer.attention_kind];
        key = turn(head, change_basis(job, head, key), angles, job.layer.spec.attention.rope.dimensions, false);
        key = change_basis(job, head, key);
    }
    store_key(job, to, key);
}

void store_keys(bq_gpu_stream *stream, const bq_gpu_mixer *job) {
    const bq_attention_spec &a = job->layer.spec.attention;
    launch(stream, place_heads, dim3(job->batch.row_count, 2 * a.kv_heads), a.head_size, job);
}

void move_cells(bq_gpu_stream *stream, const bq_gpu_mixer *job, int count) {
    const bq_attention_spec &a = job->layer.spec.attention;
    launch(stream, move_heads, dim3(count, a.kv_heads), a.head_size, job);
}

} // namespace
