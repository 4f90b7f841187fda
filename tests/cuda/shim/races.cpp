// Finds what only a card's timing would show: races between the blocks of a launch, and between launches that overlap.
//
// Kernels that are compiled with -fsanitize=thread report each access to the hooks at the end, in place of TSan's own.
// Blocks are numbered as they run, and each byte of device memory remembers who wrote it and who read it.
#include <sys/mman.h>
#include <vector>

#include "cuda_runtime.h"

namespace {

struct Visitors {
    uint32_t writer, reader; // the last one; the first one of its launch
};

struct Allocation {
    uintptr_t start;
    size_t bytes;
    Visitors *visitors;
};

std::vector<Allocation> allocations;
uint32_t block, first_of_launch = 1, first_of_overlap = 1;

bool is_rival(uint32_t other) { return other >= first_of_launch && other != block; }

void visit(Visitors &byte, bool writes) {
    shim::require(!is_rival(byte.writer), "a block uses what another of its launch wrote");
    if (writes) {
        shim::require(shim::has_waited(), "a thread writes before it has waited for the earlier launches");
        shim::require(!is_rival(byte.reader), "a block overwrites what another of its launch read");
        byte.writer = block;
    } else {
        shim::require(byte.writer < first_of_overlap || shim::has_waited(),
                      "a thread reads an earlier launch's result before it has waited for that");
        if (byte.reader < first_of_launch) byte.reader = block;
    }
}

void visit(const void *address, size_t bytes, bool writes) {
    for (const Allocation &own : allocations) {
        const size_t at = (uintptr_t)address - own.start;
        for (size_t i = 0; at < own.bytes && i < bytes; i++) visit(own.visitors[at + i], writes);
    }
}

} // namespace

void shim::watch(const void *memory, size_t bytes) {
    void *visitors = mmap(nullptr, bytes * sizeof(Visitors), PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(visitors != MAP_FAILED, "no memory to watch for races");
    allocations.push_back({(uintptr_t)memory, bytes, (Visitors *)visitors});
}

void shim::stop_watching(const void *memory) {
    std::erase_if(allocations, [&](const Allocation &own) {
        return own.start == (uintptr_t)memory && !munmap(own.visitors, own.bytes * sizeof(Visitors));
    });
}

void shim::begin_launch(bool overlaps) {
    first_of_launch = block + 1;
    if (!overlaps) first_of_overlap = first_of_launch;
}

void shim::begin_block() { block++; }

#define HOOKS(bytes)                                                                                                   \
    void __tsan_read##bytes(void *address) { visit(address, bytes, false); }                                           \
    void __tsan_write##bytes(void *address) { visit(address, bytes, true); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16) void __tsan_read_range(void *address, size_t bytes) {
    visit(address, bytes, false);
}
void __tsan_write_range(void *address, size_t bytes) { visit(address, bytes, true); }
void __tsan_init() {}
}
