// Linked in place of the pool by projection.py. One thread does every claim that the pool's threads would make, and
// books its time to the one that would have been free first.
#include <stddef.h>

#include "backends/cpu/pool.h"
#include "backends/cpu/shares.h"
#include "core/numbers.h"

enum { MOST_THREADS = 1024, MOST_RUNS = 1024 };

// A row for each run: the serial time before it, the time of all its threads, that of the one that ends last, and its
// items.
__attribute__((visibility("default"))) double bq_trace[MOST_RUNS][4], bq_trace_clock;
__attribute__((visibility("default"))) int bq_trace_runs;

// A pool is only its number of threads.
bq_pool *__wrap_bq_pool_new(int threads) { return (bq_pool *)(intptr_t)threads; }
void __wrap_bq_pool_free(bq_pool *pool) { (void)pool; }

void __wrap_bq_pool_run(bq_pool *pool, bq_task *task, void *context, int items) {
    const int threads = (int)(intptr_t)pool;
    double *row = bq_trace[bq_trace_runs++ % MOST_RUNS];
    row[0] = bq_seconds() - bq_trace_clock, row[1] = row[2] = 0, row[3] = items;
    const int count = bq_min(threads, items);
    bq_items shares[MOST_THREADS];
    double busy_s[MOST_THREADS];
    for (int i = 0; i < count; i++) shares[i] = bq_share(items, count, i), busy_s[i] = 0;
    while (items) {
        int idlest = 0;
        for (int i = 1; i < count; i++) idlest = busy_s[i] < busy_s[idlest] ? i : idlest;
        int owner = idlest;
        while (shares[owner].begin == shares[owner].end) owner = (owner + 1) % count;
        const bq_items claim = count == 1 ? shares[0] : bq_claim(&shares[owner], owner == idlest);
        const double began = bq_seconds();
        task(context, claim.begin, claim.end, 0);
        const double took_s = bq_seconds() - began;
        busy_s[idlest] += took_s, row[1] += took_s, items -= claim.end - claim.begin;
        row[2] = busy_s[idlest] > row[2] ? busy_s[idlest] : row[2];
    }
    bq_trace_clock = bq_seconds();
}
