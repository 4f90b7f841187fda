#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "core/arena.h"

static void refuses_what_does_not_fit(void) {
    bq_arena arena;
    CHECK(bq_arena_open(&arena, 256));
    uint8_t *first = bq_arena_take(&arena, 1), *second = bq_arena_take(&arena, 192);
    CHECK(first == arena.base && second == first + BQ_CACHE_LINE);
    CHECK(!bq_arena_take(&arena, 1) && !bq_arena_take(&arena, SIZE_MAX));
    CHECK(arena.used == 256);
    bq_arena_close(&arena);
    CHECK(!bq_arena_open(&arena, SIZE_MAX - 1));
}

static void a_write_to_a_read_only_arena_faults(void) {
    bq_arena arena;
    CHECK(bq_arena_open(&arena, 64));
    volatile uint8_t *byte = bq_arena_take(&arena, 1);
    *byte = 7;
    CHECK(bq_arena_make_read_only(&arena) && *byte == 7);
    pid_t child = fork();
    if (!child) {
        close(STDERR_FILENO); // a sanitizer would report the fault
        *byte = 8;
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status != 0);
    bq_arena_close(&arena);
}

int main(void) {
    refuses_what_does_not_fit();
    a_write_to_a_read_only_arena_faults();
    return 0;
}
