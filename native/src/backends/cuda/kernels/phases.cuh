// Lets one launch do several things in turn, each of which needs all of the one before.
#pragma once

#include "common.cuh"

namespace {

// Every block calls this with all its threads. Blocks claim items until none is left, and return once all are done. A
// block waits only for items that running blocks hold, so this ends however few blocks the card runs at a time.
template <class Work> __device__ void share_out(bq_gpu_phase *phase, int items, Work work) {
    __shared__ int item;
    for (bool worked = false;; worked = true) {
        __syncthreads();
        if (!thread_id()) {
            if (worked) count_done(&phase->done);
            if ((item = claim(&phase->claimed, items)) < 0) wait_for_count(&phase->done, items);
        }
        __syncthreads();
        if (item < 0) return;
        work(item);
    }
}

} // namespace
