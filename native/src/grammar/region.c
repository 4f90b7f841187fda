#include "grammar/region.h"

#include <stdlib.h>
#include <string.h>

#include "core/handle.h"

enum { SMALLEST_CHUNK = 4096, LARGEST_CHUNK = 65536 };

struct Block {
    Block *next, **link; // `link` is whatever points at this block
    size_t bytes;
    uint64_t data[];
};

void bq_region_fail(Region *region, const char *reason) {
    bq_fail("%s", reason);
    longjmp(region->escape, 1);
}

void *bq_region_resize(Region *region, void *data, size_t bytes) {
    Block *block = realloc(data ? (char *)data - offsetof(Block, data) : NULL, sizeof(Block) + bytes);
    if (!block) bq_region_fail(region, "out of memory");
    if (!data) *block = (Block){.next = region->blocks, .link = &region->blocks};
    *block->link = block;
    if (block->next) block->next->link = &block->next;
    region->bytes += bytes - block->bytes;
    block->bytes = bytes;
    return block->data;
}

void *bq_region_take(Region *region, size_t bytes) {
#ifdef __SANITIZE_ADDRESS__
    return bq_region_resize(region, NULL, bytes); // ASan sees only the bounds of whole blocks
#endif
    if (bytes >= SMALLEST_CHUNK) return bq_region_resize(region, NULL, bytes);
    bytes = (bytes + 7) & ~(size_t)7;
    if (bytes >= region->left) {
        size_t chunk = region->bytes < LARGEST_CHUNK ? SMALLEST_CHUNK : LARGEST_CHUNK;
        region->free = bq_region_resize(region, NULL, chunk);
        region->left = chunk;
    }
    region->free += bytes;
    region->left -= bytes;
    return region->free - bytes;
}

void *bq_region_take_zeroed(Region *region, size_t bytes) { return memset(bq_region_take(region, bytes), 0, bytes); }

void bq_region_release(Region *region) {
    while (region->blocks) {
        Block *block = region->blocks;
        region->blocks = block->next;
        free(block);
    }
}
