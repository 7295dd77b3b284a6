// Memory on the card, pinned memory, and copies, whose bounds are checked.
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "work.h"

// Each allocation's size, by its start.
using Blocks = std::map<const char *, size_t>;
static Blocks on_device, pinned;
static size_t used;
// An idle card still takes copies up to this size, such as those of scalars.
static const size_t SMALL = 4096;

static bool holds(const Blocks &blocks, const void *start, size_t bytes) {
    auto block = blocks.upper_bound((const char *)start);
    return block != blocks.begin() && (--block, (const char *)start + bytes <= block->first + block->second);
}

bool is_on_device(const void *start, size_t bytes) { return bytes == 0 || holds(on_device, start, bytes); }

bool would_fit(size_t bytes) {
    return used + bytes <= memory_left_by_others() && used + bytes <= (size_t)env_int("FAKE_GPU_USABLE_MB", 1 << 30) << 20;
}

static int allocate(Blocks &blocks, void **start, size_t bytes) {
    REQUIRE(bytes > 0, INVALID_VALUE);
    REQUIRE(*start = aligned_alloc(256, (bytes + 255) / 256 * 256), OUT_OF_MEMORY);
    if (!is_idle()) memset(*start, 0xff, bytes);
    blocks[(const char *)*start] = bytes;
    return OK;
}

static int release(Blocks &blocks, void *start) {
    TRY(finish(nullptr));
    const auto block = blocks.find((const char *)start);
    REQUIRE(block != blocks.end(), INVALID_VALUE);
    if (&blocks == &on_device) used -= block->second;
    return blocks.erase(block), free(start), OK;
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
    return release(on_device, start);
}

int cuMemHostAlloc(void **start, size_t bytes, unsigned flags) {
    ENTER;
    TRY(block());
    return allocate(pinned, start, bytes);
}

int cuMemFreeHost(void *start) {
    ENTER;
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
    };
    return submit(stream, fill, "launch");
}
}
