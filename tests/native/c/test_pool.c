#include <stdatomic.h>
#include <time.h>

#include "backends/cpu/pool.h"
#include "backends/cpu/shares.h"
#include "check.h"

enum { MOST_ITEMS = 300, THREADS = 5 };

typedef struct {
    int visits[MOST_ITEMS];
    int by_thread[THREADS]; // not atomic: TSan objects if two threads share a number
    bool dawdles;
    bq_pool *pool;
} tally;

static void pause_for_a_millisecond(void) { nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL); }

static void visit(void *context, int begin, int end, int thread) {
    tally *counts = context;
    if (counts->dawdles) pause_for_a_millisecond();
    for (int item = begin; item < end; item++) counts->visits[item]++, counts->by_thread[thread]++;
}

// The count changes in the middle of a run, by whichever thread is at work.
static void visit_and_resize(void *context, int begin, int end, int thread) {
    tally *counts = context;
    bq_pool_use(counts->pool, begin % (THREADS + 2));
    visit(counts, begin, end, thread);
}

typedef struct {
    _Atomic int done;
    _Atomic bool held;
    int stalling_thread;
} stall;

// One thread stays in its first claim until the others have done every item that it has not claimed.
static void hold_one_claim(void *context, int begin, int end, int thread) {
    stall *run = context;
    if (thread == run->stalling_thread && !atomic_exchange(&run->held, true))
        while (run->done < MOST_ITEMS - (end - begin)) pause_for_a_millisecond();
    while (!run->held) pause_for_a_millisecond();
    run->done += end - begin;
}

static void test_a_stalled_thread_holds_back_only_its_claim(void) {
    bq_pool *pool = bq_pool_new(THREADS);
    for (int thread = 0; thread < THREADS; thread++) {
        stall run = {.stalling_thread = thread};
        bq_pool_run(pool, hold_one_claim, &run, MOST_ITEMS);
        CHECK(run.done == MOST_ITEMS);
    }
    bq_pool_free(pool);
}

static void test_shares_are_even_and_leave_no_gap(int items, int shares) {
    int next = 0;
    for (int i = 0; i < shares; i++) {
        bq_items share = bq_share(items, shares, i);
        CHECK(share.begin == next && (share.end - next == items / shares || share.end - next == items / shares + 1));
        CHECK(bq_claim(&share, true).begin == next);
        next = share.end;
        CHECK(bq_claim(&share, false).end == next);
    }
    CHECK(next == items);
}

int main(void) {
    test_shares_are_even_and_leave_no_gap(160, 64), test_shares_are_even_and_leave_no_gap(1 << 30, 1000);
    test_a_stalled_thread_holds_back_only_its_claim();
    bq_pool *pool = bq_pool_new(THREADS);
    int by_helpers = 0;
    for (int run = 0; run < 3000; run++) {
        // Now and then the helpers fall asleep before a run, and the caller during it.
        tally counts = {.dawdles = run % 100 == 0};
        if (counts.dawdles) pause_for_a_millisecond();
        const int items = 1 + (run * 7 + 20) % MOST_ITEMS;
        const int in_use = THREADS - run / 100 % THREADS;
        bq_pool_use(pool, in_use);
        bq_pool_run(pool, visit, &counts, items);
        for (int thread = in_use; thread < THREADS; thread++) CHECK(counts.by_thread[thread] == 0);
        for (int item = 0; item < MOST_ITEMS; item++) CHECK(counts.visits[item] == (item < items));
        by_helpers += items - counts.by_thread[0];
    }
    CHECK(by_helpers > 0 && bq_pool_runs(pool) == 3000);
    for (int run = 0; run < 300; run++) {
        tally counts = {.pool = pool};
        bq_pool_run(pool, visit_and_resize, &counts, MOST_ITEMS);
        for (int item = 0; item < MOST_ITEMS; item++) CHECK(counts.visits[item] == 1);
    }
    bq_pool_use(pool, 1); // those that sleep must end too
    pause_for_a_millisecond();
    bq_pool_free(pool);
    CHECK(bq_live_handles() == 0);
    return 0;
}
