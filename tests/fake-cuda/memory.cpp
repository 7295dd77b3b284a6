// Memory on the card, pinned memory, and copies, whose bounds are checked.
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "accesses.h"
#include "work.h"

using Blocks = std::map<const void *, Region>;
static Blocks on_device, pinned;
static size_t used;
// An idle card still takes copies up to this size, such as those of scalars.
static const size_t SMALL = 4096;

static Region before(const Blocks &blocks, const void *address) {
    auto block = blocks.upper_bound(address);
    return block == blocks.begin() ? Region() : (--block)->second;
}

static bool holds(const Blocks &blocks, const void *start, size_t bytes) {
    const Region region = before(blocks, start);
    return (const u8 *)start + bytes <= region.start + region.bytes;
}

Region allocation_at(const void *address) { return before(on_device, address); }

bool is_on_device(const void *start, size_t bytes) { return bytes == 0 || holds(on_device, start, bytes); }

bool would_fit(size_t bytes) {
    return used + bytes <= memory_left_by_others() && used + bytes <= (size_t)env_int("FAKE_GPU_USABLE_MB", 1 << 30) << 20;
}

static int allocate(Blocks &blocks, void **start, size_t bytes) {
    REQUIRE(bytes > 0, INVALID_VALUE);
    REQUIRE(*start = aligned_alloc(256, (bytes + 255) / 256 * 256), OUT_OF_MEMORY);
    if (!is_idle()) memset(*start, 0xff, bytes);
    Shadow *shadows = &blocks == &on_device ? (Shadow *)calloc(bytes / 4 + 1, sizeof(Shadow)) : nullptr;
    blocks[*start] = {(u8 *)*start, bytes, shadows};
    return OK;
}

static int release(Blocks &blocks, void *start) {
    const auto block = blocks.find(start);
    REQUIRE(block != blocks.end(), INVALID_VALUE);
    if (&blocks == &on_device) used -= block->second.bytes;
    return free(block->second.shadows), blocks.erase(block), free(start), OK;
}

extern "C" {

int cuMemAlloc_v2(void **start, size_t bytes) {
    ENTER;
    TRY(block());
    REQUIRE(would_fit(bytes), OUT_OF_MEMORY);
    TRY(allocate(on_device, start, bytes));
    return used += bytes, OK;
}

int cuMemFree_v2(void *start) {
    ENTER;
    TRY(finish(nullptr));
    return release(on_device, start);
}

// A real capture may hold allocations. troupe's have none, so here they are a mistake.
int cuMemAllocAsync(void **start, size_t bytes, Stream *stream) {
    ENTER;
    REQUIRE(!is_capturing(stream), CAPTURE_UNSUPPORTED);
    REQUIRE(would_fit(bytes), OUT_OF_MEMORY);
    TRY(allocate(on_device, start, bytes));
    return used += bytes, OK;
}

// It waits for no other stream, so work that is left there meets memory that is gone.
int cuMemFreeAsync(void *start, Stream *stream) {
    ENTER;
    REQUIRE(!is_capturing(stream), CAPTURE_UNSUPPORTED);
    REQUIRE(on_device.count(start), INVALID_VALUE);
    return submit(stream, [=] { release(on_device, start); }, "free");
}

int cuMemHostAlloc(void **start, size_t bytes, unsigned flags) {
    ENTER;
    TRY(block());
    return allocate(pinned, start, bytes);
}

int cuMemFreeHost(void *start) {
    ENTER;
    TRY(finish(nullptr));
    return release(pinned, start);
}

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    ENTER;
    return *total_bytes = memory_total(), *free_bytes = memory_left_by_others() - used, OK;
}

int cuMemcpyHtoDAsync_v2(void *to, const char *from, size_t bytes, Stream *stream) {
    ENTER;
    REQUIRE(is_on_device(to, bytes), INVALID_VALUE);
    if (holds(pinned, from, bytes)) {
        const auto copy = [=] {
            if (bytes <= SMALL || !is_idle()) memcpy(to, from, bytes);
        };
        return submit(stream, copy, "upload", bytes);
    }
    // Other memory is staged before the call returns.
    TRY(block());
    return submit(stream, [=, staged = std::vector(from, from + bytes)] { memcpy(to, staged.data(), bytes); }, "upload", bytes);
}

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, Stream *stream) {
    ENTER;
    REQUIRE(is_on_device(from, bytes), INVALID_VALUE);
    TRY(submit(stream, [=] { memcpy(to, from, bytes); }, "download", bytes));
    return holds(pinned, to, bytes) ? OK : finish(stream);
}

int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes, Stream *stream) {
    ENTER;
    REQUIRE(is_on_device(to, bytes) && is_on_device(from, bytes), INVALID_VALUE);
    return submit(stream, [=] { memmove(to, from, bytes); }, "launch");
}

int cuMemsetD8Async(void *to, unsigned char value, size_t bytes, Stream *stream) {
    ENTER;
    REQUIRE(is_on_device(to, bytes), INVALID_VALUE);
    const auto fill = [=] {
        if (bytes <= SMALL || !is_idle()) memset(to, value, bytes);
        note_traffic(to, bytes, true), end_traffic("fill");
    };
    return submit(stream, fill, "launch");
}
}
