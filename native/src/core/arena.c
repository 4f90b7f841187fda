#include "core/arena.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>

#include "core/handle.h"
#include "core/numbers.h"
#include "os/os.h"

enum { HUGE_PAGE = 2 << 20 };

bool bq_arena_open(bq_arena *arena, size_t capacity) {
    *arena = (bq_arena){0};
    if (capacity > SIZE_MAX / 2) return bq_fail("cannot map %zu bytes", capacity);
    size_t bytes = capacity + 2 * HUGE_PAGE; // room to align both ends
    void *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) return bq_fail("cannot map %zu bytes: %s", capacity, strerror(errno));
    bq_os_prefer_huge_pages(mapping, bytes);
    *arena = (bq_arena){.base = (uint8_t *)bq_round_up((uintptr_t)mapping, HUGE_PAGE),
                        .capacity = capacity,
                        .mapping = mapping,
                        .mapping_bytes = bytes};
    return true;
}

void bq_arena_close(bq_arena *arena) {
    if (arena->mapping) munmap(arena->mapping, arena->mapping_bytes);
    *arena = (bq_arena){0};
}

void *bq_arena_take(bq_arena *arena, size_t bytes) {
    size_t start = bq_round_up(arena->used, BQ_CACHE_LINE);
    if (start > arena->capacity || bytes > arena->capacity - start) {
        bq_fail("%zu more bytes do not fit an arena of %zu with %zu in use", bytes, arena->capacity, arena->used);
        return NULL;
    }
    arena->used = start + bytes;
    return arena->base + start;
}

bool bq_arena_make_read_only(bq_arena *arena) {
    return !mprotect(arena->mapping, arena->mapping_bytes, PROT_READ) ||
           bq_fail("cannot protect the weights: %s", strerror(errno));
}
