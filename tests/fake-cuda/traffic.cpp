// Counting the bytes that each piece of work moves to and from the card's memory.
#include <fcntl.h>

#include <bitset>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <unordered_map>

#include "work.h"

constexpr size_t SECTOR = 32, PAGE = 4096;

static const char *const path = getenv("FAKE_GPU_TRAFFIC");
// The sectors that were read, and those that were written, by pages of so many.
static std::unordered_map<uintptr_t, std::bitset<PAGE>> touched[2];

void note_traffic(const void *start, size_t bytes, bool is_write) {
    if (!path || !bytes) return;
    for (uintptr_t sector = (uintptr_t)start / SECTOR; sector <= ((uintptr_t)start + bytes - 1) / SECTOR; sector++)
        touched[is_write][sector / PAGE].set(sector % PAGE);
}

void end_traffic(const char *name) {
    if (!path) return;
    static const int file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
    size_t sectors = 0;
    for (auto &pages : touched) {
        for (const auto &[page, own] : pages) sectors += own.count();
        pages.clear();
    }
    dprintf(file, "%s %zu\n", name, SECTOR * sectors);
}
