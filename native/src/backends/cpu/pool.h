// Persistent threads that share out a range of items.
#pragma once

#include <stdint.h>

typedef struct bq_pool bq_pool;

// Does items [begin, end). `thread` is below the pool's size, and picks a private buffer.
typedef void bq_task(void *context, int begin, int end, int thread);

// `threads` counts the caller.
bq_pool *bq_pool_new(int threads);
void bq_pool_free(bq_pool *pool);

// Lets only so many threads work, from their next claim on. The others sleep. Any thread may call it.
void bq_pool_use(bq_pool *pool, int threads);

// Returns when every item is done. Which thread does which items varies, so no result may depend on it.
void bq_pool_run(bq_pool *pool, bq_task *task, void *context, int items);

// How many runs have ended. Any thread may ask.
uint64_t bq_pool_runs(const bq_pool *pool);
