// Linked in place of the pool by projection.py. One thread does every claim that the pool's threads would make, and
// books its CPU time to the one that would have been free first.
#include <stddef.h>
#include <time.h>

#include "backends/cpu/pool.h"
#include "core/numbers.h"

enum { MOST_THREADS = 1024 };

__attribute__((visibility("default"))) struct {
    double work_s, longest_s, runs; // sums over the runs: of all threads, and of the one that ends last
} bq_trace;

static int threads;

bq_pool *__real_bq_pool_new(int count);

bq_pool *__wrap_bq_pool_new(int count) {
    threads = count;
    return __real_bq_pool_new(1);
}

static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void __wrap_bq_pool_run(bq_pool *pool, bq_task *task, void *context, int items) {
    (void)pool;
    static double busy_s[MOST_THREADS];
    for (int i = 0; i < threads; i++) busy_s[i] = 0;
    double longest_s = 0, began = cpu_seconds();
    for (int begin = 0, claim; begin < items; begin += claim) {
        int idlest = 0;
        for (int i = 1; i < threads; i++) idlest = busy_s[i] < busy_s[idlest] ? i : idlest;
        claim = threads == 1 ? items : bq_ceil_div(items - begin, 2 * threads);
        task(context, begin, begin + claim, 0);
        const double ended = cpu_seconds();
        busy_s[idlest] += ended - began, bq_trace.work_s += ended - began, began = ended;
        longest_s = busy_s[idlest] > longest_s ? busy_s[idlest] : longest_s;
    }
    bq_trace.longest_s += longest_s, bq_trace.runs += items > 1 && threads > 1;
}
