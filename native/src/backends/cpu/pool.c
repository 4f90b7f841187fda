// A run waits for its items, never for its threads. So a thread that is asleep, or has lost its core to another
// process, delays nobody unless it holds items.
#include "backends/cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>

#include "core/arena.h"
#include "core/handle.h"
#include "core/numbers.h"
#include "os/os.h"

// Longer than the gaps inside a step, so helpers sleep only between steps.
static const double SPIN_SECONDS = 200e-6;
enum { SPINS_PER_YIELD = 128 };

// A count that threads wait on, padded so that no other one shares its cache line.
typedef struct {
    _Atomic uint32_t value, sleepers;
    char padding[2 * BQ_CACHE_LINE];
} counter;

typedef struct {
    bq_pool *pool;
    pthread_t id;
} helper;

struct bq_pool {
    counter unclaimed, unfinished;
    counter in_use; // threads with a lower number work, and the others sleep
    // Read only by a thread that holds items, which keeps the run from ending.
    bq_task *task;
    void *context;
    int items;

    int threads, started;
    _Atomic bool stopping;
    _Atomic uint64_t runs;
    helper helpers[];
};

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void sleep_while_equal(counter *count, uint32_t value) {
    count->sleepers++;
    while (count->value == value) bq_os_wait(&count->value, value);
    count->sleepers--;
}

static void wait_while_equal(counter *count, uint32_t value) {
    double deadline = 0;
    for (;;) {
        for (int spin = 0; spin < SPINS_PER_YIELD; spin++) {
            if (count->value != value) return;
            relax();
        }
        double now = bq_seconds();
        if (!deadline) deadline = now + SPIN_SECONDS;
        if (now > deadline) break;
        sched_yield(); // with more threads than cores, the one that we wait for may need this core
    }
    sleep_while_equal(count, value);
}

static void wake(counter *count) {
    if (count->sleepers) bq_os_wake_all(&count->value);
}

// Claims shrink as the run drains: long contiguous ranges first, single items last, so threads end together.
static void drain(bq_pool *pool, int thread) {
    uint32_t left = pool->unclaimed.value;
    for (int in_use; left && thread < (in_use = (int)pool->in_use.value) && !pool->stopping;) {
        uint32_t claim = (uint32_t)bq_ceil_div((int)left, 2 * in_use);
        if (!atomic_compare_exchange_weak(&pool->unclaimed.value, &left, left - claim)) continue;
        int begin = pool->items - (int)left;
        pool->task(pool->context, begin, begin + (int)claim, thread);
        if ((pool->unfinished.value -= claim) == 0) wake(&pool->unfinished);
        left = pool->unclaimed.value;
    }
}

static void *help(void *argument) {
    helper *self = argument;
    bq_pool *pool = self->pool;
    const int thread = (int)(self - pool->helpers) + 1;
    while (!pool->stopping) {
        const uint32_t in_use = pool->in_use.value;
        if (thread < (int)in_use) {
            wait_while_equal(&pool->unclaimed, 0);
            drain(pool, thread);
        } else {
            sleep_while_equal(&pool->in_use, in_use);
        }
    }
    return NULL;
}

bq_pool *bq_pool_new(int threads) {
    bq_pool *pool = bq_handle_new(sizeof *pool + (size_t)threads * sizeof(helper));
    if (!pool) return NULL;
    pool->threads = threads;
    pool->in_use.value = (uint32_t)threads;

    // Helpers inherit this mask, which leaves signals to the host program's own threads.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = 0;
    while (!error && pool->started < threads - 1) {
        helper *next = &pool->helpers[pool->started];
        next->pool = pool;
        error = pthread_create(&next->id, NULL, help, next);
        pool->started += !error;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error) return pool;
    bq_pool_free(pool);
    bq_fail("cannot start %d threads: %s", threads, strerror(error));
    return NULL;
}

void bq_pool_free(bq_pool *pool) {
    if (!pool) return;
    pool->stopping = true;
    bq_pool_use(pool, pool->threads);
    pool->unclaimed.value = 1;
    wake(&pool->unclaimed);
    for (int i = 0; i < pool->started; i++) pthread_join(pool->helpers[i].id, NULL);
    bq_handle_free(pool);
}

void bq_pool_use(bq_pool *pool, int threads) {
    const uint32_t in_use = (uint32_t)bq_max(1, bq_min(threads, pool->threads));
    if (atomic_exchange(&pool->in_use.value, in_use) != in_use) wake(&pool->in_use);
}

void bq_pool_run(bq_pool *pool, bq_task *task, void *context, int items) {
    if (items == 1 || pool->threads == 1) {
        task(context, 0, items, 0);
    } else {
        pool->task = task, pool->context = context, pool->items = items;
        pool->unfinished.value = (uint32_t)items;
        pool->unclaimed.value = (uint32_t)items;
        wake(&pool->unclaimed);
        drain(pool, 0);
        for (uint32_t left; (left = pool->unfinished.value);) wait_while_equal(&pool->unfinished, left);
    }
    pool->runs++;
}

uint64_t bq_pool_runs(const bq_pool *pool) { return pool->runs; }
