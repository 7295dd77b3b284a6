// The memory that a running kernel can reach.
#pragma once
#include "ordering.h"

struct Region {
    u8 *start = nullptr;
    size_t bytes = 0;
    Shadow *shadows = nullptr;
};

// The allocation on the card that holds this address, or one of no bytes.
Region allocation_at(const void *address);
// Gives a launch its shared, local and parameters' memory.
void make_room(const Kernel &kernel, u32 threads, const std::vector<u8> &parameters);
// A block's shared memory has no past.
void begin_shared();
