#include "ordering.h"

#include <algorithm>

Ordering ordering;

static u32 next(u32 time) {
    if (time + 1 >= 1 << 17) throw Fault{"it passes more barriers than the double can count"};
    return time + 1;
}

void Ordering::begin_launch(u32 block_size) { first_block = block + 1, threads = block_size, releases.clear(), has_news = true; }

void Ordering::begin_block() {
    block++, barrier = 0, releases.emplace_back();
    std::fill_n(clock, threads, 0);
    if (!has_news) return;
    for (u32 *each : {fenced, fenced_by_barrier, synced, covered.own, seen.own, acquired.own}) std::fill_n(each, threads, 0);
    covered.common = seen.common = acquired.common = 0, has_news = false;
}

void Ordering::pass_barrier() {
    barrier = next(*std::max_element(clock, clock + threads));
    std::fill_n(clock, threads, barrier);
    for (u32 thread = 0; has_news && thread < threads; thread++) {
        fenced_by_barrier[thread] = fenced[thread];
        covered.common = std::max(covered.common, covered.own[thread]);
        seen.common |= seen.own[thread], acquired.common |= acquired.own[thread];
    }
}

void Ordering::sync_warp(u32 first_thread, Mask lanes) {
    const u32 time = next(*std::max_element(clock + first_thread, clock + std::min(threads, first_thread + WARP)));
    ACTIVE_LANES(lane, lanes) clock[first_thread + lane] = synced[first_thread + lane] = time;
    has_news = true;
}

void Ordering::fence(u32 thread) {
    fenced[thread] = clock[thread] = next(clock[thread]);
    covered.own[thread] = barrier;
    acquired.own[thread] |= seen.own[thread] | seen.common;
    has_news = true;
}

void Ordering::atomic(u32 thread, u64 address) {
    auto &own = releases.back();
    size_t number = 0;
    while (number < own.size() && own[number].address != address) number++;
    // A block's later addresses are atomic, and order nothing.
    if (number >= 32) return;
    if (number == own.size()) own.push_back({address, std::vector<u32>(threads)});
    auto &times = own[number].times;
    for (u32 other = 0; other < threads; other++)
        times[other] = std::max({times[other], fenced_by_barrier[other], covered.common, covered.own[thread]});
    times[thread] = std::max(times[thread], fenced[thread]);
    seen.own[thread] |= 1u << number, has_news = true;
}

bool Ordering::is_released(u32 by_block, Stamp stamp, u32 thread) const {
    const u32 known = acquired.common | (thread < WARPS ? acquired.own[thread] : 0);
    for (const Release &theirs : releases[by_block - first_block]) {
        const u32 time = stamp.thread() < WARPS ? theirs.times[stamp.thread()] : *std::min_element(theirs.times.begin(), theirs.times.end());
        ACTIVE_LANES(number, known) if (releases.back()[number].address == theirs.address && stamp.time() < time) return true;
    }
    return false;
}

bool Ordering::is_before(Stamp stamp, u32 thread) const {
    if (stamp.thread() == BLOCKS) {
        for (u32 other = first_block; other < block; other++)
            if (!is_released(other, stamp, thread)) return false;
        return stamp.block != block || stamp.time() < barrier;
    }
    if (stamp.block != block) return is_released(stamp.block, stamp, thread);
    if (thread >= WARPS) return false;
    const bool has_synced = stamp.time() < synced[thread] && (stamp.thread() >= WARPS || stamp.time() < synced[stamp.thread()]);
    return stamp.thread() == thread || (warp_of(stamp.thread()) == warp_of(thread) && has_synced);
}

void Ordering::expect_before(Stamp stamp, u32 thread, u32 bytes, const char *does, const char *did) const {
    if (!(stamp.bytes() & bytes) || is_before(stamp, thread)) return;
    // Each lane may have fenced, or synchronised its warp, by itself.
    bool is_ordered = thread >= WARPS;
    for (u32 lane = 0; is_ordered && lane < WARP; lane++) is_ordered = is_before(stamp, (thread - WARPS) * WARP + lane);
    if (is_ordered) return;
    const bool is_near = stamp.block == block && stamp.thread() != BLOCKS;
    throw Fault{std::string("a thread ") + does + (is_near ? " another thread " : " another block ") + did +
                (is_near ? ", with no barrier between" : ", with no fences and atomic between")};
}

// The compiler vectorises these loops, on a copy that nothing else can change.
struct Row {
    u32 words[4 * WARP];

    Stamp write(u32 lane) const { return {words[4 * lane], words[4 * lane + 1]}; }
    Stamp read(u32 lane) const { return {words[4 * lane + 2], words[4 * lane + 3]}; }
};

bool Ordering::read_row(Shadow *words, u32 first_thread, u32 least_writer) {
    const Row row = *(Row *)words;
    const u32 time = clock[first_thread];
    u32 doubts = 0, rests[WARP];
    EACH_LANE(lane) {
        doubts |= !is_settled(row.write(lane)) | (row.write(lane).block < least_writer);
        const Stamp now = Stamp::of(block, time, first_thread + lane, 15), both = merged(row.read(lane), now);
        rests[lane] = is_settled(row.read(lane)) ? now.rest : both.rest;
    }
    if (doubts) return false;
    const u64 own = block;
    EACH_LANE(lane) ((u64 *)words)[2 * lane + 1] = own | (u64)rests[lane] << 32;
    return true;
}

bool Ordering::write_row(Shadow *words, u32 first_thread) {
    const Row row = *(Row *)words;
    const u32 time = clock[first_thread], own = block;
    u32 doubts = 0;
    EACH_LANE(lane) doubts |= !is_settled(row.write(lane)) | !is_settled(row.read(lane));
    if (doubts) return false;
    EACH_LANE(lane) words[lane].write = Stamp::of(own, time, first_thread + lane, 15);
    return true;
}
