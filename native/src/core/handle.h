// Errors and handle counting, shared by every part of the library.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// Sets bq_last_error() and returns false, so that a check reads `return bq_fail(...)`.
bool bq_fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

// A zeroed block that bq_live_handles() counts until bq_handle_free(). NULL, with the error set, if memory is short.
void *bq_handle_new(size_t bytes);
void bq_handle_free(void *handle);
