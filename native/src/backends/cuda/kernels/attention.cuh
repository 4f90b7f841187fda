// Paged attention, in the segments of cpu/segment.h. A task is up to eight queries of one span and KV head, which
// share every read of the pool, over one segment or over all. Segments merge in ascending order either way.
#pragma once

#include "kv.cuh"

namespace {

constexpr int SEGMENT = BQ_SEGMENT_TOKENS, QUERIES = BQ_GPU_BLOCK_QUERIES, VALUE_TILE_BYTES = PAGE * LARGEST_HEAD;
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

__device__ float *partial_at(const bq_gpu_mixer &job, int task, int kv_head, int query) {
    const bq_attention_spec &a = job.layer.spec.attention;
    return job.partials + (((size_t)task * a.kv_heads + kv_head) * QUERIES + query) * (a.head_size + 2);
}

// One group of a q8 key.
struct Key {
    uint32_t quads[Bytes::LINES];
    uint16_t scale;

    __device__ Key(const Cell &cell, int group) {
        const Panel panel = {cell.key_panel()};
        scale = panel.at<uint16_t>(group * Bytes::BLOCK_BYTES, cell.key_row());
        UNROLL for (int i = 0; i < Bytes::LINES; i++) {
            quads[i] = panel.at<uint32_t>(Bytes::line(group, i), cell.key_row());
        }
    }
};

template <bool Q8> struct Queries;

template <> struct Queries<true> {
    alignas(16) int8_t codes[QUERIES][LARGEST_HEAD];
    float scales[QUERIES][LARGEST_HEAD / Bytes::GROUP];

    // By one warp.
    __device__ void set(int query, const float *x, int size) {
        for (int i = lane_id(); i < size; i += WARP) {
            const Rounding rounding = Rounding::of_warp(Rounding::magnitude(x[i]));
            codes[query][i] = rounding.code(x[i]);
            if (!lane_id()) scales[query][i / WARP] = rounding.scale();
        }
    }

    __device__ void score(const Cell &cell, int count, float (&scores)[QUERIES]) const {
        const int groups = cell.size / Bytes::GROUP;
        Key next(cell, 0);
        for (int group = 0; group < groups; group++) {
            const Key key = next;
            next = Key(cell, least(group + 1, groups - 1));
            UNROLL for (int q = 0; q < QUERIES; q++) {
                if (q >= count) break;
                const auto query = load<int, Bytes::LINES>(&codes[q][group * Bytes::GROUP]);
                int sum = BQ_ROUNDER_BITS;
                UNROLL for (int i = 0; i < Bytes::LINES; i++) sum =
                    __dp4a((int)(key.quads[i] ^ 0x80808080), query.at[i], sum);
                scores[q] = fmaf(scaled(sum, from_f16(key.scale)), scales[q][group], scores[q]);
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
template <bool Q8> struct Scores {
    Pack<float, QUERIES> of[SEGMENT];
    float value_scales[Q8 ? SEGMENT : 1], largest[QUERIES], weight[QUERIES];

    // By half a warp. Scores past `visible` become zeros.
    __device__ void weigh(int query, int visible, int length) {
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

template <bool Q8> struct AttentionRoom {
    Piece tiles[2][VALUE_TILE_BYTES / PIECE]; // one arrives while the other is read
    Queries<Q8> queries;
    Scores<Q8> scores;
};

// One task of one KV head, by a block. A thread scores one position, and then sums one column of the values.
template <bool Q8> __device__ void attend_segments(const bq_gpu_mixer &job, int number, int kv_head) {
    constexpr int TILE = Q8 ? PAGE : PAGE / 2;
    auto &[tiles, queries, scores] = *(AttentionRoom<Q8> *)shared_room();
    const bq_attention_spec &a = job.layer.spec.attention;
    int s = 0;
    while (job.tasks[s + 1].first <= number) s++;
    const bq_batch_span span = job.batch.spans[s];
    const int size = a.head_size, group = a.heads / a.kv_heads, own = thread_id();
    const int task = number - job.tasks[s].first, splits = job.tasks[s].splits;
    const int first = task / splits * QUERIES, count = least(QUERIES, span.tokens * group - first);
    const auto visible = [&](int query) { return span.position + (first + query) / group + 1; };
    const int end = visible(count - 1), begin = task % splits * SEGMENT;
    for (int at = begin; at < least(end, begin + SEGMENT); at += PAGE)
        prefetch_all(Cell(job, span.pages, at, kv_head).keys, (int)job.layer.tile_bytes);
    wait_for_earlier_launches();

    if (const int query = first + warp_id(); warp_id() < count)
        queries.set(warp_id(), query_at(job, span.first_row + query / group, kv_head * group + query % group), size);

    WeightedSum totals[QUERIES] = {};
    for (int start = begin; start < (splits > 1 ? begin + 1 : end); start += SEGMENT) {
        const int length = least(SEGMENT, end - start);
        const auto fetch_values = [&](int at, void *tile) {
            if (at < length) {
                const Cell cell(job, span.pages, start + at, kv_head);
                begin_copies(tile, Q8 ? (const void *)cell.value_codes() : cell.half_values(),
                             least(TILE, length - at) * size * (Q8 ? 1 : 2));
            }
            close_copies();
        };
        UNROLL for (int i = 0; i < 2; i++) fetch_values(i * TILE, tiles[i]);
        __syncthreads();
        if (own < length) {
            const Cell cell(job, span.pages, start + own, kv_head);
            Pack<float, QUERIES> found = {};
            queries.score(cell, count, found.at);
            scores.of[own] = found;
            if (Q8) scores.value_scales[own] = cell.value_scale();
        }
        __syncthreads();
        if (const int query = own / LANES; query < QUERIES)
            scores.weigh(query, query < count ? least(length, visible(query) - start) : 0, length);
        __syncthreads();

        float sums[QUERIES] = {};
        for (int at = 0; at < length; at += TILE) {
            const int positions = least(TILE, length - at);
            Piece *tile = tiles[at / TILE % 2];
            wait_for_copies<1>();
            __syncthreads();
#pragma unroll 8
            for (int p = 0; p < (own < size ? positions : 0); p++) {
                const int i = p * size + own;
                const float value = Q8 ? ((const int8_t *)tile)[i] : from_f16(((const uint16_t *)tile)[i]);
                const Pack<float, QUERIES> weights = scores.of[at + p];
                UNROLL for (int q = 0; q < QUERIES; q++) sums[q] = fmaf(weights.at[q], value, sums[q]);
            }
            __syncthreads();
            fetch_values(at + 2 * TILE, tile);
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
        float *partial = partial_at(job, number, kv_head, q);
        partial[own] = totals[q].value;
        if (!own) partial[size] = totals[q].largest, partial[size + 1] = totals[q].weight;
    }
}

// The number of tasks is read from the batch, so one recorded launch serves any length of context.
template <bool Q8> __global__ void __launch_bounds__(SEGMENT, 2) attend_tasks(JOB(bq_gpu_mixer)) {
    let_next_launch_start();
    const int tasks = job.tasks[job.batch.span_count].first;
    for (int i = blockIdx.x; i < tasks * job.layer.spec.attention.kv_heads; i += gridDim.x)
        attend_segments<Q8>(job, i % tasks, i / tasks);
}

// A block per row and head: merges its tasks, divides by the weight, leaves the pool's basis and applies the gate.
__global__ void __launch_bounds__(LARGEST_HEAD) finish_heads(JOB(bq_gpu_mixer)) {
    __shared__ Head head;
    let_next_launch_start();
    const bq_attention_spec &a = job.layer.spec.attention;
    const int row = blockIdx.x, index = blockIdx.y;
    const int size = a.head_size, group = a.heads / a.kv_heads, i = thread_id(), s = job.batch.rows[row].span;
    const int query = (row - job.batch.spans[s].first_row) * group + index % group;
    const bq_gpu_tasks tasks = job.tasks[s];
    const auto part = [&](int split) {
        const int task = tasks.first + query / QUERIES * tasks.splits + split;
        const float *partial = partial_at(job, task, index / group, query % QUERIES);
        return WeightedSum{partial[i], partial[size], partial[size + 1]};
    };
    wait_for_earlier_launches();
    const float gate = a.gated ? query_at(job, row, index)[size + i] : 0;
    WeightedSum total = part(0);
#pragma unroll 8
    for (int split = 1; split < tasks.splits; split++) total.merge(part(split));
    const float x = change_basis(job, head, total.value * (1 / total.weight));
    row_of(job.out, row)[index * size + i] = a.gated ? times_sigmoid(x, gate) : x;
}

void attend(bq_gpu_stream *stream, const bq_gpu_mixer *job) {
    const bq_attention_spec &a = job->layer.spec.attention;
    const int rows = job->batch.row_count;
    if (!rows) return;
    launch(stream, place_heads, dim3(rows, 2 * a.kv_heads + a.heads), a.head_size, job);
    launch(stream, job->q8 ? attend_tasks<true> : attend_tasks<false>, 2 * stream->processors, SEGMENT, job,
           job->q8 ? sizeof(AttentionRoom<true>) : sizeof(AttentionRoom<false>));
    launch(stream, finish_heads, dim3(rows, a.heads), a.head_size, job);
}

} // namespace
