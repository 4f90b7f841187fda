// A run waits for its items, never for its threads. So a thread that is asleep, or has lost its core to another
// process, delays nobody unless it holds items.
#include "backends/cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>

#include "backends/cpu/shares.h"
#include "core/arena.h"
#include "core/handle.h"
#include "core/numbers.h"
#include "os/os.h"

// Longer than the gaps inside a step, so helpers sleep only between steps.
static const double SPIN_SECONDS = 200e-6;
enum { SPINS_PER_YIELD = 128 };

// A count that threads wait on, padded so that nothing after it shares its cache line.
typedef struct {
    _Atomic uint32_t value, sleepers;
    char padding[2 * BQ_CACHE_LINE];
} counter;

// No cache line is written by every thread, or a barrier would pass it through them all in turn.
typedef struct {
    bq_pool *pool;
    pthread_t id;
    _Atomic bq_items share; // what is left of it
    counter unfinished;     // of the share's items
} member;

struct bq_pool {
    int threads, started;
    _Atomic bool stopping;
    counter in_use; // threads with a lower number work, and the others sleep
    counter dealt;  // runs; only for helpers to sleep on, since one that spins watches its share
    // Read only by a thread that holds items, which keeps the run from ending.
    bq_task *task;
    void *context;
    _Atomic int shares; // fewer than the threads if the items are

    _Atomic uint64_t runs;
    char padding[2 * BQ_CACHE_LINE];
    member members[]; // the caller, then the helpers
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

// One turn of a spin. False once it is time to sleep.
static bool spin(int *turns, double *deadline) {
    relax();
    if (++*turns % SPINS_PER_YIELD) return true;
    const double now = bq_seconds();
    if (!*deadline) *deadline = now + SPIN_SECONDS;
    if (now > *deadline) return false;
    sched_yield(); // with more threads than cores, the one that we wait for may need this core
    return true;
}

static void wait_while_equal(counter *count, uint32_t value) {
    double deadline = 0;
    for (int turns = 0; count->value == value;)
        if (!spin(&turns, &deadline)) sleep_while_equal(count, value);
}

static bool has_items(const member *owner) {
    const bq_items left = owner->share;
    return left.begin < left.end;
}

// Runs that are too small to reach this thread still keep it awake for the next.
static void wait_for_items(bq_pool *pool, const member *self) {
    const uint32_t dealt = pool->dealt.value;
    double deadline = 0;
    for (int turns = 0; !has_items(self) && !pool->stopping;)
        if (!spin(&turns, &deadline)) {
            sleep_while_equal(&pool->dealt, dealt);
            return;
        }
}

static void wake(counter *count) {
    if (count->sleepers) bq_os_wake_all(&count->value);
}

static void drain_share(bq_pool *pool, member *owner, int thread) {
    uint32_t done = 0;
    for (bq_items left = owner->share; left.begin < left.end && thread < (int)pool->in_use.value;) {
        bq_items rest = left;
        const bq_items claim = bq_claim(&rest, owner == &pool->members[thread]);
        if (!atomic_compare_exchange_weak(&owner->share, &left, rest)) continue;
        pool->task(pool->context, claim.begin, claim.end, thread);
        done += (uint32_t)(claim.end - claim.begin), left = owner->share;
    }
    if (done && (owner->unfinished.value -= done) == 0) wake(&owner->unfinished);
}

static void drain(bq_pool *pool, int thread) {
    for (int i = 0, shares = pool->shares; i < shares; i++)
        drain_share(pool, &pool->members[(thread + i) % shares], thread);
}

static void *help(void *argument) {
    member *self = argument;
    bq_pool *pool = self->pool;
    const int thread = (int)(self - pool->members);
    for (uint32_t in_use; in_use = pool->in_use.value, !pool->stopping;) {
        if (thread < (int)in_use) {
            wait_for_items(pool, self);
            drain(pool, thread);
        } else {
            sleep_while_equal(&pool->in_use, in_use);
        }
    }
    return NULL;
}

bq_pool *bq_pool_new(int threads) {
    bq_pool *pool = bq_handle_new(sizeof *pool + (size_t)threads * sizeof(member));
    if (!pool) return NULL;
    pool->threads = threads;
    pool->in_use.value = (uint32_t)threads;

    // Helpers inherit this mask, which leaves signals to the host program's own threads.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = 0;
    while (!error && pool->started < threads - 1) {
        member *next = &pool->members[pool->started + 1];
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
    pool->dealt.value++;
    wake(&pool->dealt);
    for (int i = 1; i <= pool->started; i++) pthread_join(pool->members[i].id, NULL);
    bq_handle_free(pool);
}

void bq_pool_use(bq_pool *pool, int threads) {
    const uint32_t in_use = (uint32_t)bq_max(1, bq_min(threads, pool->threads));
    if (atomic_exchange(&pool->in_use.value, in_use) != in_use) wake(&pool->in_use);
}

static void deal(bq_pool *pool, int items, int shares) {
    pool->shares = shares;
    for (int i = 0; i < shares; i++) {
        const bq_items share = bq_share(items, shares, i);
        // These need not wait for one another's cache lines.
        atomic_store_explicit(&pool->members[i].unfinished.value, (uint32_t)(share.end - share.begin),
                              memory_order_relaxed);
        atomic_store_explicit(&pool->members[i].share, share, memory_order_release);
    }
    pool->dealt.value++;
    wake(&pool->dealt);
}

void bq_pool_run(bq_pool *pool, bq_task *task, void *context, int items) {
    if (items == 1 || pool->threads == 1) {
        task(context, 0, items, 0);
    } else {
        const int shares = bq_min(items, (int)pool->in_use.value);
        pool->task = task, pool->context = context;
        deal(pool, items, shares);
        drain(pool, 0);
        for (member *owner = pool->members; owner < pool->members + shares; owner++)
            for (uint32_t left; (left = owner->unfinished.value);) wait_while_equal(&owner->unfinished, left);
    }
    pool->runs++;
}

uint64_t bq_pool_runs(const bq_pool *pool) { return pool->runs; }
