// A product's input: its norm or activation, signs, Hadamard transform and quantisation, all in one.
#pragma once

#include "weights.cuh"

namespace {

using Stretch = float[BQ_GPU_LARGEST_HADAMARD];

// A warp per group.
__device__ void quantize(const float *x, int count, const bq_gpu_form &form, int8_t *codes, GroupHeader *headers) {
    for (int group = warp_id(); group < count / form.group; group += thread_count() / WARP) {
        const int first = group * form.group + lane_id(), end = (group + 1) * form.group;
        int magnitude = 0, sum = 0;
        for (int i = first; i < end; i += WARP) magnitude = most(magnitude, Rounding::magnitude(x[i]));
        const Rounding rounding(magnitude);
        for (int i = first; i < end; i += WARP) sum += codes[i] = rounding.code(x[i]);
        sum = __reduce_add_sync(WHOLE_WARP, sum);
        if (!lane_id()) headers[group] = {rounding.scale(), sum};
    }
}

__host__ __device__ int stretch_columns(const bq_gpu_product &job) { return most(1024, job.hadamard_block); }

// An item is a stretch of columns of one row, in one form.
__host__ __device__ int input_items(const bq_gpu_product &job) {
    return ceil_div(job.columns, stretch_columns(job)) * job.input.count * job.form_count;
}

// By a whole block, which works out the whole row's norm for itself.
__device__ void prepare_input(const bq_gpu_product &job, int item, Stretch &values) {
    const bq_input &input = job.input;
    const bq_gpu_form &form = job.forms[item % job.form_count];
    const int row = item / job.form_count % input.count,
              first = item / job.form_count / input.count * stretch_columns(job);
    const int count = least(stretch_columns(job), job.columns - first);
    const float *x = row_of(input.rows, row), *norm = input.norm.weights;

    const float factor =
        norm ? block_rms_factor(values, job.columns, input.norm.epsilon, [&](int i) { return x[i]; }) : 1;
    for (int i = first + thread_id(); i < first + count; i += thread_count()) {
        float value = x[i];
        if (norm) value = value * factor * norm[i];
        if (input.gates) { // SiLU, the only activation that `measure` lets through
            const float gate = input.gates[row * input.rows.pitch + i];
            value = times_sigmoid(value * gate, gate);
        }
        values[i - first] = form.signs ? value * form.signs[i] : value;
    }
    hadamard(values, form.signs ? job.hadamard_block : 1, count);

    const size_t at = (size_t)row * job.columns + first;
    if (form.group) {
        GroupHeader *headers = (GroupHeader *)(form.values + (size_t)input.count * job.columns);
        quantize(values, count, form, (int8_t *)form.values + at, headers + at / form.group);
    } else {
        for (int i = thread_id(); i < count; i += thread_count()) ((float *)form.values)[at + i] = values[i];
    }
}

} // namespace
