// Whether CUDA's rules order one access before another, whichever way they happened to run.
//
// Within a block, a barrier does, and __syncwarp does within a warp. Between blocks it takes a fence after the first access,
// then an atomic in each block on one address, and then a fence before the second. Barriers may join those steps.
#pragma once
#include "ptx.h"

// Who touched a word, and when.
struct Stamp {
    // Counted over all launches, from 1.
    u32 block;
    // The time, the thread, and a bit for each byte.
    u32 rest;

    static Stamp of(u32 block, u32 time, u32 thread, u32 bytes) { return {block, time | thread << 17 | bytes << 28}; }
    u32 time() const { return rest & 0x1ffff; }
    u32 thread() const { return rest >> 17 & 0x7ff; }
    u32 bytes() const { return rest >> 28; }
};

// In place of a thread: WARPS + n for several of warp n, several of the block, or several blocks.
constexpr u32 WARPS = MOST_THREADS, THREADS = 2046, BLOCKS = 2047;

// What is kept for each word of global and shared memory. Reads that nothing orders are merged into one.
struct Shadow {
    Stamp write, read;
};

// Blocks run one at a time, and this is the state of the one in hand.
struct Ordering {
    u32 first_block = 1, block = 0, threads = 0;
    // A thread's clock moves at its barriers and fences. `barrier` is every clock just after the last barrier.
    u32 barrier = 0, clock[MOST_THREADS];

    void begin_launch(u32 block_size);
    void begin_block();
    void pass_barrier();
    void sync_warp(u32 first_thread, Mask lanes);
    void fence(u32 thread);
    void atomic(u32 thread, u64 address);

    // `thread` may stand for all of a warp.
    void read(Shadow &word, u32 thread, u32 time, u32 bytes) {
        if (!is_settled(word.write)) expect_before(word.write, thread, bytes, "reads what", "wrote");
        const Stamp now = Stamp::of(block, time, thread, bytes);
        word.read = is_settled(word.read) ? now : merged(word.read, now);
    }

    void write(Shadow &word, u32 thread, u32 bytes) {
        if (!is_settled(word.write)) expect_before(word.write, thread, bytes, "overwrites what", "wrote");
        if (!is_settled(word.read)) expect_before(word.read, thread, bytes, "overwrites what", "read");
        word.write = Stamp::of(block, clock[thread], thread, bytes);
    }

    // The same for a warp's lanes on adjacent words, at one time. They say whether that was simple, and else change nothing.
    bool read_row(Shadow *words, u32 first_thread, u32 least_writer);
    bool write_row(Shadow *words, u32 first_thread);

private:
    // For each thread, the time before which all its accesses are covered.
    struct Release {
        u64 address;
        std::vector<u32> times;
    };

    // Each thread's own, and then what the last barrier has made the whole block's.
    struct Knowledge {
        u32 own[MOST_THREADS], common;
    };

    // Of each block of this launch.
    std::vector<std::vector<Release>> releases;
    // When each thread last fenced, and the same as of the last barrier.
    u32 fenced[MOST_THREADS], fenced_by_barrier[MOST_THREADS], synced[MOST_THREADS];
    // The barrier before a fence, and a bit for each of this block's atomics that has been seen, or seen and then fenced.
    Knowledge covered, seen, acquired;
    bool has_news = true;

    bool is_settled(Stamp stamp) const {
        return (stamp.block < first_block) | ((stamp.block == block) & (stamp.time() < barrier) & (stamp.thread() != BLOCKS));
    }

    bool is_released(u32 by_block, Stamp stamp, u32 thread) const;
    bool is_before(Stamp stamp, u32 thread) const;
    void expect_before(Stamp stamp, u32 thread, u32 bytes, const char *does, const char *did) const;

    static u32 warp_of(u32 thread) { return thread < WARPS ? WARPS + thread / WARP : thread; }

    Stamp merged(Stamp earlier, Stamp later) const {
        const u32 was = earlier.thread(), is = later.thread();
        const u32 near = was == is ? is : warp_of(was) == warp_of(is) ? warp_of(is) : THREADS;
        const u32 time = earlier.time() > later.time() ? earlier.time() : later.time();
        return Stamp::of(block, time, (earlier.block != block) | (was == BLOCKS) ? BLOCKS : near, earlier.bytes() | later.bytes());
    }
};

extern Ordering ordering;
