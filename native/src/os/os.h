// What differs between operating systems. linux.c and posix.c each implement all of it.
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

// Asks for huge pages. `memory` comes from mmap.
void bq_os_prefer_huge_pages(void *memory, size_t bytes);

// Sleeps while *word equals `value`. It may return early.
void bq_os_wait(_Atomic uint32_t *word, uint32_t value);
void bq_os_wake_all(_Atomic uint32_t *word);
