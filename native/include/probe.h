#pragma once

// ---- What this machine allows ----

typedef struct bq_probe bq_probe;

// Starts `threads` threads and fills `memory_bytes`, which should be far more than the caches hold. It uses the
// instruction set that an engine would: `instruction_set`, or with NULL $BONSAIQ_ISA, or else the best.
bq_probe *bq_probe_new(int32_t threads, uint64_t memory_bytes, const char *instruction_set);
void bq_probe_free(bq_probe *probe);

// Bytes a second, over one pass through the memory. Each thread reads one run of it at a time or, if `interleaved`,
// several in turn. Which is faster depends on the CPU's prefetchers.
double bq_probe_read_rate(bq_probe *probe, bool interleaved);

// Multiply-adds a second of the fastest product, with its operands in each core's caches. That is the int8 product,
// unless the instruction set has a faster way for a `large_batch`, of more than 12 rows.
double bq_probe_product_rate(bq_probe *probe, bool large_batch);

// The same of the float product, which is the CPU's peak rate of FMAs.
double bq_probe_float_rate(bq_probe *probe);
