// Picks the kernel table for this CPU.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "bonsaiq.h"
#include "core/handle.h"
#include "kernels/kernels.h"

extern const bq_kernel_table bq_kernels_scalar, bq_kernels_avx2, bq_kernels_avx512;

static const bq_kernel_table *usable[8]; // best first, then NULL
static const bq_kernel_table *preferred;
static pthread_once_t detected = PTHREAD_ONCE_INIT;

static const bq_kernel_table *find(const char *name) {
    if (!name || !*name) return usable[0];
    for (int i = 0; usable[i]; i++)
        if (!strcasecmp(usable[i]->name, name)) return usable[i];
    return NULL;
}

#if defined(BQ_SIMDE)
#define CPU_HAS(feature) true
#else
#define CPU_HAS(feature) __builtin_cpu_supports(feature)
#endif

static void detect(void) {
    const bq_kernel_table **next = usable;
#if defined(__x86_64__) || defined(BQ_SIMDE)
    if (CPU_HAS("avx512bw") && CPU_HAS("avx512vl") && CPU_HAS("avx512dq") && CPU_HAS("avx512vnni"))
        *next++ = &bq_kernels_avx512;
    if (CPU_HAS("avx2") && CPU_HAS("fma")) *next++ = &bq_kernels_avx2; // every such CPU has F16C too
#endif
    *next = &bq_kernels_scalar;
    preferred = find(getenv("BONSAIQ_ISA"));
}

const char *bq_instruction_set(int32_t index) {
    pthread_once(&detected, detect);
    for (int i = 0; usable[i]; i++)
        if (i == index) return usable[i]->name;
    return NULL;
}

const bq_kernel_table *bq_kernels_named(const char *name) {
    pthread_once(&detected, detect);
    const bq_kernel_table *table = name ? find(name) : preferred;
    if (table) return table;
    char choices[128];
    for (int i = 0, length = 0; usable[i]; i++)
        length += snprintf(choices + length, sizeof choices - length, "%s%s", i ? ", " : "", usable[i]->name);
    bq_fail("BONSAIQ_ISA asks for '%.40s', but this CPU runs: %s", name ? name : getenv("BONSAIQ_ISA"), choices);
    return NULL;
}

const bq_kernel_table *bq_kernels(void) {
    pthread_once(&detected, detect);
    return preferred ? preferred : usable[0];
}
