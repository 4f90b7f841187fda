// Picks the kernel table for this CPU, and its way to read memory.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "backends/cpu/kernels/kernels.h"
#include "bonsaiq.h"
#include "core/handle.h"

extern const bq_kernel_table bq_kernels_scalar, bq_kernels_avx2, bq_kernels_avx_vnni, bq_kernels_avx512,
    bq_kernels_neon, bq_kernels_neon_i8mm;

#if defined(BQ_SIMDE)
#elif defined(__x86_64__)
#include <cpuid.h>

// Many compilers in use do not know this feature by name.
static bool has_avx_vnni(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static bool has_dot_product(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
static bool has_matrix_product(void) { return getauxval(AT_HWCAP2) & HWCAP2_I8MM; }
#elif defined(__aarch64__)
#ifdef __ARM_FEATURE_DOTPROD // as on every Mac with an Arm CPU
static bool has_dot_product(void) { return true; }
#else
static bool has_dot_product(void) { return false; }
#endif
static bool has_matrix_product(void) { return false; }
#endif

static const bq_kernel_table *usable[8]; // best first, then NULL
static const bq_kernel_table *preferred;
static pthread_once_t detected = PTHREAD_ONCE_INIT;

static const bq_kernel_table *find(const char *name) {
    if (!name || !*name) return usable[0];
    for (int i = 0; usable[i]; i++)
        if (!strcasecmp(usable[i]->name, name)) return usable[i];
    return NULL;
}

static void detect(void) {
    const bq_kernel_table **next = usable;
#if defined(BQ_SIMDE)
    *next++ = &bq_kernels_avx512, *next++ = &bq_kernels_avx_vnni, *next++ = &bq_kernels_avx2;
#elif defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) { // every such CPU has F16C too
        if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni") &&
            __builtin_cpu_supports("bmi2"))
            *next++ = &bq_kernels_avx512;
        if (has_avx_vnni()) *next++ = &bq_kernels_avx_vnni;
        *next++ = &bq_kernels_avx2;
    }
#elif defined(__aarch64__)
    if (has_dot_product()) *next++ = &bq_kernels_neon;
    // Never timed on a real CPU, so it runs only when it is asked for.
    if (has_dot_product() && has_matrix_product()) *next++ = &bq_kernels_neon_i8mm;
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

bq_reading bq_best_reading(void) {
#if defined(__x86_64__)
    // On Zen 4 the other plan reads a third slower.
    if (__builtin_cpu_is("amd")) return (bq_reading){.streams = 2, .prefetch = {.bytes = 8192, .stops_at_l2 = true}};
#endif
    return (bq_reading){.streams = 4, .prefetch = {.bytes = 4096}};
}

const bq_kernel_table *bq_kernels(void) {
    pthread_once(&detected, detect);
    return preferred ? preferred : usable[0];
}
