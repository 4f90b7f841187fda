#pragma once

// ---- The GPU back end. An engine runs on a GPU if its bq_capacity names a driver. ----

typedef struct {
    char name[256];
    int32_t major, minor; // the compute capability
} bq_gpu_card;

// Fails if there is no NVIDIA driver, no card, or too old a one. It takes none of the card's memory.
bool bq_gpu_describe(const bq_gpu_driver *driver, bq_gpu_card *card);
bool bq_gpu_memory(const bq_gpu_driver *driver, uint64_t *free_bytes, uint64_t *total_bytes);

// As bq_tensor_bytes(). A type may be widened there, without loss.
uint64_t bq_gpu_tensor_bytes(const bq_tensor *tensor);
