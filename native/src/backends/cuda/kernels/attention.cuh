// Paged attention, in the segments of engine/segment.h. A task is up to eight queries of one span and KV head, which
// share every read of the pool, over one segment or over all. Segments merge in ascending order either way.
#pragma once

#include "kv.cuh"

namespace {

constexpr int SEGMENT = BQ_GPU_SEGMENT_TOKENS, QUERIES = BQ_GPU_BLOCK_QUERIES, VALUE_TILE_BYTES = PAGE * LARGEST_HEAD;
static_assert(SEGMENT == LARGEST_HEAD && SEGMENT == QUERIES * WARP, "threads stand for positions, values and queries");

// One column of softmax-weighted values, not yet divided by the weight.
struct WeightedSum {
    float value, largest, weight;

    __device__ void merge(const WeightedSum &later) {
        const float top = later.largest > largest ? later.largest : largest;
        const float kept = exponential(largest - top), added = exponential(later.largest - top);
        *this = {fmaf(later.value, added, value * kept), top, weight * kept + later.weight * added};
    }
};

__device__ float *partial_at(const bq_gpu_attention &job, int task, int kv_head, int query) {
    const bq_architecture &a = job.architecture;
    return job.partials + (((size_t)task * a.kv_heads + kv_head) * QUERIES + query) * (a.head_size + 2);
}

template <bool Q8> struct Queries;

template <> struct Queries<true> {
    alignas(16) int8_t codes[QUERIES][LARGEST_HEAD];
    float scales[QUERIES][LARGEST_HEAD / Bytes::GROUP];

    // By one warp.
    __device__ void set(int query, const float *x, int size) {
        for (int i = lane_id(); i < size; i += WARP) {
            const Rounding rounding(Rounding::magnitude(x[i]));
            codes[query][i] = rounding.code(x[i]);
            if (!lane_id()) scales[query][i / WARP] = rounding.scale();
        }
    }

    __device__ void score(const Cell &cell, int count, float (&scores)[QUERIES]) const {
        for (int group = 0; group < cell.size / Bytes::GROUP; group++) {
            const uint8_t *block = cell.key_block(group);
            const float scale = Bytes::scale(block, cell.key_row());
            int key[Bytes::LINES];
            UNROLL for (int i = 0; i < Bytes::LINES; i++) {
                key[i] = Bytes::quad(((const uint32_t *)Bytes::line(block, i))[cell.key_row()], 0);
            }
            UNROLL for (int q = 0; q < QUERIES; q++) {
                if (q >= count) break;
                const auto query = load<int, Bytes::LINES>(&codes[q][group * Bytes::GROUP]);
                int sum = BQ_ROUNDER_BITS;
                UNROLL for (int i = 0; i < Bytes::LINES; i++) sum = __dp4a(key[i], query.at[i], sum);
                scores[q] = fmaf(scaled(sum, scale), scales[q][group], scores[q]);
            }
        }
    }
};

template <> struct Queries<false> {
    float values[LARGEST_HEAD][QUERIES];

    __device__ void set(int query, const float *x, int size) {
        for (int i = lane_id(); i < size; i += WARP) values[i][query] = x[i];
    }

    __device__ void score(const Cell &cell, int count, float (&scores)[QUERIES]) const {
#pragma unroll 8
        for (int i = 0; i < cell.size; i++) {
            const float key = from_f16(cell.half_key(i));
            UNROLL for (int q = 0; q < QUERIES; q++) {
                if (q < count) scores[q] = fmaf(values[i][q], key, scores[q]);
            }
        }
    }
};

// A segment's scores, and then its weights.
struct Scores {
    Pack<float, QUERIES> of[SEGMENT];
    float value_scales[SEGMENT], largest[QUERIES], weight[QUERIES];

    // By half a warp. Scores past `visible` become zeros.
    template <bool Q8> __device__ void weigh(int query, int visible, int length) {
        const int lane = thread_id() % LANES;
        float top = -INFINITY, sum = 0;
        for (int p = lane; p < visible; p += LANES) top = fmaxf(top, of[p].at[query]);
        top = largest_of_lanes(top);
        for (int p = lane; p < length; p += LANES) {
            const float term = p < visible ? exponential(of[p].at[query] - top) : 0;
            sum += term;
            of[p].at[query] = Q8 && p < visible ? term * value_scales[p] : term;
        }
        sum = sum_of_lanes(sum);
        if (!lane) largest[query] = top, weight[query] = sum;
    }
};

// A block per task and KV head. A thread scores one position, and then sums one column of the values.
template <bool Q8> __global__ void __launch_bounds__(SEGMENT, 2) attend_segments(JOB(bq_gpu_attention)) {
    using Piece = Pack<uint32_t, 4>;
    constexpr int TILE = Q8 ? PAGE : PAGE / 2;
    __shared__ Queries<Q8> queries;
    __shared__ Scores scores;
    __shared__ Piece tile[VALUE_TILE_BYTES / sizeof(Piece)];
    if (job.batch.task_spans[blockIdx.x] < 0) return;
    const bq_gpu_span span = job.batch.spans[job.batch.task_spans[blockIdx.x]];
    const int *pages = job.batch.pages + span.first_page;
    const int size = job.architecture.head_size, group = job.architecture.heads / job.architecture.kv_heads;
    const int task = blockIdx.x - span.first_task, kv_head = blockIdx.y, own = thread_id();
    const int first = task / span.splits * QUERIES, count = least(QUERIES, span.tokens * group - first);
    const auto visible = [&](int query) { return span.position + (first + query) / group + 1; };
    const int end = visible(count - 1), begin = task % span.splits * SEGMENT;

    if (const int query = first + warp_id(); warp_id() < count)
        queries.set(warp_id(), query_at(job, span.first_row + query / group, kv_head * group + query % group), size);

    WeightedSum totals[QUERIES] = {};
    for (int start = begin; start < (span.splits > 1 ? begin + 1 : end); start += SEGMENT) {
        const int length = least(SEGMENT, end - start);
        __syncthreads();
        if (own < length) {
            const Cell cell(job.kv, pages, start + own, kv_head, size);
            Pack<float, QUERIES> found = {};
            queries.score(cell, count, found.at);
            scores.of[own] = found;
            if (Q8) scores.value_scales[own] = cell.value_scale();
        }
        __syncthreads();
        if (const int query = own / LANES; query < QUERIES)
            scores.weigh<Q8>(query, query < count ? least(length, visible(query) - start) : 0, length);
        __syncthreads();

        float sums[QUERIES] = {};
        for (int at = 0; at < length; at += TILE) {
            const Cell cell(job.kv, pages, start + at, kv_head, size);
            const Piece *values = Q8 ? (const Piece *)cell.value_codes() : (const Piece *)cell.half_values();
            const int positions = least(TILE, length - at), pieces = positions * size / (Q8 ? 16 : 8);
            for (int i = own; i < pieces; i += SEGMENT) tile[i] = values[i];
            __syncthreads();
#pragma unroll 4
            for (int p = 0; p < (own < size ? positions : 0); p++) {
                const int i = p * size + own;
                const float value = Q8 ? ((const int8_t *)tile)[i] : from_f16(((const uint16_t *)tile)[i]);
                const Pack<float, QUERIES> weights = scores.of[at + p];
                UNROLL for (int q = 0; q < QUERIES; q++) sums[q] = fmaf(weights.at[q], value, sums[q]);
            }
            __syncthreads();
        }
        UNROLL for (int q = 0; q < QUERIES; q++) {
            const WeightedSum later = {sums[q], scores.largest[q], scores.weight[q]};
            if (start == begin)
                totals[q] = later;
            else
                totals[q].merge(later);
        }
    }
    UNROLL for (int q = 0; q < QUERIES; q++) {
        if (q >= count || own >= size) break;
        float *partial = partial_at(job, blockIdx.x, kv_head, q);
        partial[own] = totals[q].value;
        if (!own) partial[size] = totals[q].largest, partial[size + 1] = totals[q].weight;
    }
}

// A block per head and row: merges its tasks, divides by the weight, leaves the pool's basis and applies the gate.
__global__ void __launch_bounds__(LARGEST_HEAD) finish_heads(JOB(bq_gpu_attention)) {
    __shared__ Head head;
    const bq_architecture &a = job.architecture;
    const int size = a.head_size, group = a.heads / a.kv_heads, index = blockIdx.x, row = blockIdx.y, i = thread_id();
    const bq_gpu_span span = job.batch.spans[job.batch.rows[row].span];
    const int query = (row - span.first_row) * group + index % group;
    const auto part = [&](int split) {
        const int task = span.first_task + query / QUERIES * span.splits + split;
        const float *partial = partial_at(job, task, index / group, query % QUERIES);
        return WeightedSum{partial[i], partial[size], partial[size + 1]};
    };
    WeightedSum total = part(0);
#pragma unroll 4
    for (int split = 1; split < span.splits; split++) total.merge(part(split));
    const float x = change_basis(job.kv, head, total.value * (1 / total.weight));
    row_of(job.out, row)[index * size + i] =
        a.gated_attention ? times_sigmoid(x, query_at(job, row, index)[size + i]) : x;
}

void attend(bq_gpu_stream *stream, const bq_gpu_attention *job) {
    const bq_architecture &a = job->architecture;
    const int rows = job->batch.row_count;
    launch(stream, place_heads, dim3(2 * a.kv_heads + (job->attends ? a.heads : 0), rows), a.head_size, job);
    if (!job->attends) return;
    launch(stream, job->kv.q8 ? attend_segments<true> : attend_segments<false>, dim3(job->batch.task_slots, a.kv_heads),
           SEGMENT, job);
    launch(stream, finish_heads, dim3(a.heads, rows), a.head_size, job);
}

} // namespace
