#include <time.h>

#include "backends/cpu/pool.h"
#include "check.h"

enum { MOST_ITEMS = 300, THREADS = 5 };

typedef struct {
    int visits[MOST_ITEMS];
    int by_thread[THREADS]; // not atomic: TSan objects if two threads share a number
    bool dawdles;
} tally;

static void pause_for_a_millisecond(void) { nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL); }

static void visit(void *context, int begin, int end, int thread) {
    tally *counts = context;
    if (counts->dawdles) pause_for_a_millisecond();
    for (int item = begin; item < end; item++) counts->visits[item]++, counts->by_thread[thread]++;
}

int main(void) {
    bq_pool *pool = bq_pool_new(THREADS);
    int by_helpers = 0;
    for (int run = 0; run < 3000; run++) {
        // Now and then the helpers fall asleep before a run, and the caller during it.
        tally counts = {.dawdles = run % 100 == 0};
        if (counts.dawdles) pause_for_a_millisecond();
        const int items = 1 + (run * 7 + 20) % MOST_ITEMS;
        bq_pool_run(pool, visit, &counts, items);
        for (int item = 0; item < MOST_ITEMS; item++) CHECK(counts.visits[item] == (item < items));
        by_helpers += items - counts.by_thread[0];
    }
    CHECK(by_helpers > 0 && bq_pool_runs(pool) == 3000);
    bq_pool_free(pool);
    CHECK(bq_live_handles() == 0);
    return 0;
}
