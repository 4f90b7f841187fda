#include <sys/wait.h>
#include <unistd.h>

#include "check.h"
#include "core/arena.h"

static void refuses_what_it_does_not_own(void) {
    bq_arena arena;
    uint8_t elsewhere;
    CHECK(bq_arena_open(&arena, 256));
    uint8_t *first = bq_arena_take(&arena, 1), *second = bq_arena_take(&arena, 192);
    CHECK(first == arena.base && second == first + BQ_CACHE_LINE);
    CHECK(!bq_arena_take(&arena, 1) && !bq_arena_take(&arena, SIZE_MAX));

    CHECK(!bq_arena_release(&arena, &elsewhere) && !bq_arena_release(&arena, NULL));
    CHECK(!bq_arena_release(&arena, (void *)((uintptr_t)first - 1)));
    CHECK(!bq_arena_release(&arena, first + 256)); // the end bound is outside
    CHECK(arena.used == 256);

    CHECK(bq_arena_release(&arena, second) && !bq_arena_release(&arena, second));
    CHECK(!bq_arena_take(&arena, 193) && bq_arena_take(&arena, 192) == second);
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
    refuses_what_it_does_not_own();
    a_write_to_a_read_only_arena_faults();
    return 0;
}
