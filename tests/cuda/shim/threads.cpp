// Plays a grid. Each thread of a block is a fibre, which runs until it needs its warp or its block.
//
// A warp runs as far ahead of the others as barriers allow, and every other grid takes its blocks, warps and lanes
// backwards, so a missing barrier changes the result. A warp instruction that not all 32 lanes reach, or a barrier that
// only part of a block reaches, stops the process.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sys/mman.h>
#include <ucontext.h>
#include <vector>

#include "core/numbers.h"
#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr int WARP = 32, MOST_THREADS = 1024, STACK_BYTES = 256 << 10, GUARD_BYTES = 64 << 10;

struct Thread;
using Instruction = void (*)(Thread *warp);
enum class Waits { for_nothing, for_warp, for_block, done };

struct Copy {
    void *to;
    const void *from;
    unsigned batch;
};

struct Thread {
    void *context[5];
    bool has_stack, has_waited;
    Waits waits;
    Instruction instruction;
    uint32_t in[6], out[4];
    std::vector<Copy> copies;
    unsigned closed_batches;
};

Thread threads[MOST_THREADS], *current;
void *scheduler[5];
const std::function<void()> *running;
uint8_t *room;
bool any_waited, backwards, swaps_mma_rows, drops_dp4a_byte;

using shim::require;

// The compiler's own jumps, since swapcontext() makes a system call and a test switches a hundred million times.
// Without `noipa`, a caller would keep values in registers that it sees no instruction change.
[[noreturn, gnu::noipa]] void jump(void **to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void pass(void **from, void **to) {
    if (!__builtin_setjmp(from)) jump(to);
}

void wait(Waits reason) {
    current->waits = reason;
    pass(current->context, scheduler);
}

void serve() {
    for (;;) {
        current->has_waited = false;
        (*running)();
        require(current->copies.empty(), "a thread ends before its copies do");
        wait(Waits::done);
    }
}

[[gnu::noipa]] void start_fibre() {
    static ucontext_t context;
    char *stack = (char *)mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(stack != MAP_FAILED && !mprotect(stack, GUARD_BYTES, PROT_NONE), "no memory for a stack");
    getcontext(&context);
    // Staggered, or the tops of all stacks would share a few cache sets.
    context.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = size_t(STACK_BYTES - (current - threads) % 64 * 832)};
    makecontext(&context, serve, 0);
    current->has_stack = true;
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

unsigned in_turn(unsigned i, unsigned count) { return backwards ? count - 1 - i : i; }

// Until the warp is done or waits for its block.
Waits run_warp(Thread *warp) {
    for (;;) {
        for (int i = 0; i < WARP; i++) {
            current = warp + in_turn(i, WARP);
            threadIdx.x = current - threads;
            current->has_stack ? pass(scheduler, current->context) : start_fibre();
        }
        for (int i = 1; i < WARP; i++)
            require(warp[i].waits == warp->waits &&
                        (warp->waits != Waits::for_warp || warp[i].instruction == warp->instruction),
                    "the lanes of a warp diverge");
        if (warp->waits != Waits::for_warp) return warp->waits;
        warp->instruction(warp);
    }
}

void run_block(unsigned warps) {
    for (unsigned done = 0; !done;) {
        for (unsigned w = 0; w < warps; w++) done += run_warp(threads + WARP * in_turn(w, warps)) == Waits::done;
        require(!done || done == warps, "part of a block misses a barrier");
    }
}

uint32_t with_warp(Instruction instruction, unsigned mask, uint32_t value) {
    require(mask == 0xFFFFFFFF, "only whole warps are played");
    current->instruction = instruction, current->in[0] = value;
    wait(Waits::for_warp);
    return current->out[0];
}

void shuffle(Thread *warp) {
    for (int lane = 0; lane < WARP; lane++) warp[lane].out[0] = warp[(lane ^ warp[lane].in[1]) % WARP].in[0];
}

void find_largest(Thread *warp) {
    uint32_t all = 0;
    for (int lane = 0; lane < WARP; lane++) all = std::max(all, warp[lane].in[0]);
    for (int lane = 0; lane < WARP; lane++) warp[lane].out[0] = all;
}

// Element by element, as the PTX ISA lays out the 8-bit fragments of mma.m16n8k32.
void multiply_fragments(Thread *warp) {
    int16_t a[16][32], b[8][32];
    for (int lane = 0; lane < WARP; lane++) {
        const int group = lane >> 2, member = lane % 4;
        const uint8_t *ai = (const uint8_t *)warp[lane].in;
        const int8_t *bi = (const int8_t *)ai + 16;
        for (int i = 0; i < 16; i++) {
            const bool upper = i < 4 || (i >= 8 && i < 12);
            a[upper != swaps_mma_rows ? group : group + 8][4 * member + (i & 3) + (i >= 8 ? 16 : 0)] = ai[i];
        }
        for (int i = 0; i < 8; i++) b[group][4 * member + (i & 3) + (i >= 4 ? 16 : 0)] = bi[i];
    }
    for (int lane = 0; lane < WARP; lane++)
        for (int i = 0; i < 4; i++) {
            const int row = (lane >> 2) + (i >= 2 ? 8 : 0), column = 2 * (lane % 4) + (i & 1);
            int sum = 0;
            for (int k = 0; k < 32; k++) sum += a[row][k] * b[column][k];
            warp[lane].out[i] = sum;
        }
}

} // namespace

void shim::require(bool sound, const char *fault) {
    if (sound) return;
    fprintf(stderr, "CUDA shim: %s, in block (%u, %u, %u)\n", fault, blockIdx.x, blockIdx.y, blockIdx.z);
    abort();
}

bool shim::has_waited() { return current->has_waited; }

void shim::run_grid(const cudaLaunchConfig_t &config, const std::function<void()> &kernel) {
    const dim3 blocks = config.gridDim;
    const unsigned count = config.blockDim.x;
    require(count % WARP == 0, "only whole warps are played");
    // Not a plain alternation, which would give each kernel of a repeating step the same order every time.
    static unsigned grids;
    backwards = ++grids * 0x9E3779B1u >> 31;
    running = &kernel, blockDim = count, gridDim = blocks, any_waited = false;
    begin_launch(config.numAttrs);
    require(!posix_memalign((void **)&room, 128, config.dynamicSmemBytes), "no shared memory");
    swaps_mma_rows = has_fault("mma"), drops_dp4a_byte = has_fault("dp4a");
    for (unsigned z = 0; z < blocks.z; z++)
        for (unsigned y = 0; y < blocks.y; y++)
            for (unsigned x = 0; x < blocks.x; x++) {
                blockIdx = {in_turn(x, blocks.x), in_turn(y, blocks.y), in_turn(z, blocks.z)};
                memset(room, 0xFF, config.dynamicSmemBytes);
                begin_block();
                run_block(count / WARP);
            }
    free(room);
    require(any_waited, "a launch does not wait for the earlier ones");
}

void __syncthreads() { wait(Waits::for_block); }

void __syncwarp() {
    with_warp([](Thread *) {}, 0xFFFFFFFF, 0);
}

int __shfl_xor_sync(unsigned mask, int value, int distance) {
    current->in[1] = distance;
    return with_warp(shuffle, mask, value);
}

float __shfl_xor_sync(unsigned mask, float value, int distance) {
    return __uint_as_float(__shfl_xor_sync(mask, (int)__float_as_uint(value), distance));
}

unsigned __reduce_max_sync(unsigned mask, unsigned value) { return with_warp(find_largest, mask, value); }

void mma_16x8x32(int (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
    std::copy_n(a, 4, current->in), std::copy_n(b, 2, current->in + 4);
    with_warp(multiply_fragments, 0xFFFFFFFF, a[0]);
    for (int i = 0; i < 4; i++) sums[i] += (int)current->out[i];
}

int __dp4a(int a, int b, int sum) {
    const auto term = [&](int shift) { return (int8_t)(a >> shift) * (int8_t)(b >> shift); };
    return sum + (drops_dp4a_byte ? 0 : term(0)) + term(8) + term(16) + term(24);
}

uint8_t *shared_room() { return room; }
void note_copy(void *to, const void *from) { current->copies.push_back({to, from, current->closed_batches}); }
void close_copies() { current->closed_batches++; }

void finish_copies(unsigned but_latest) {
    std::erase_if(current->copies, [&](const Copy &copy) {
        return current->closed_batches - copy.batch > but_latest && memcpy(copy.to, copy.from, 16);
    });
}

void wait_for_earlier_launches() { any_waited = current->has_waited = true; }

float from_f16(uint16_t half) { return bq_from_f16(half); }
uint16_t to_f16(float value) { return bq_to_f16(value); }
