// Loads, stores, atomics and fences. Each access is checked for its bounds, its alignment and its order.
#include "accesses.h"

#include <algorithm>
#include <type_traits>

#include "work.h"

constexpr u32 READ_ONLY = 1;

static std::vector<u8> shared_bytes, local_bytes;
static std::vector<Shadow> shared_shadows;
static Region shared, parameters;

void make_room(const Kernel &kernel, u32 threads, const std::vector<u8> &given) {
    shared_bytes.resize(kernel.shared_bytes), shared_shadows.resize(kernel.shared_bytes / 4 + 1);
    local_bytes.assign((size_t)kernel.local_bytes * threads, 0xff);
    shared = {shared_bytes.data(), kernel.shared_bytes, shared_shadows.data()};
    parameters = {(u8 *)given.data(), given.size()};
}

void begin_shared() { std::fill(shared_shadows.begin(), shared_shadows.end(), Shadow{}); }

// Finds addresses for one instruction, whose lanes mostly stay in one allocation.
struct Finder {
    Warp &warp;
    const Instruction &own;
    u32 bytes;
    bool is_write;
    Region region;
    Space space;
    u64 offset;

    __attribute__((always_inline)) u8 *find(u64 address, u32 lane) {
        space = own.space, offset = address + own.offset;
        if (space == Space::GENERIC) {
            const u64 window = offset & (SHARED_WINDOW | LOCAL_WINDOW);
            space = window == SHARED_WINDOW ? Space::SHARED : window == LOCAL_WINDOW ? Space::LOCAL : Space::GLOBAL;
            offset ^= space == Space::GLOBAL ? 0 : window;
        }
        if (space == Space::GLOBAL) {
            if (offset - (u64)region.start >= region.bytes) region = allocation_at((void *)offset);
            offset -= (u64)region.start;
        } else if (space == Space::LOCAL) {
            const size_t each = warp.kernel->local_bytes;
            region = {local_bytes.data() + (warp.first_thread + lane) * each, each};
        } else region = space == Space::SHARED ? shared : parameters, offset = (u32)offset;
        if (offset >= region.bytes || offset + bytes > region.bytes) throw Fault{"an access is out of bounds"};
        if (offset & (bytes - 1)) throw Fault{"an access is misaligned"};
        if (space == Space::GLOBAL) note_traffic(region.start + offset, bytes, is_write);
        return region.start + offset;
    }

    Shadow *shadow() const { return region.shadows + offset / 4; }

    // Calls `visit` with each word's shadow, and a bit for each of its bytes that is touched.
    template <class Visit> __attribute__((always_inline)) void words(Visit visit) {
        if (!region.shadows) return;
        if (bytes < 4) visit(*shadow(), ((1 << bytes) - 1) << offset % 4);
        for (u32 word = 0; word < bytes / 4; word++) visit(shadow()[word], 15);
    }

    __attribute__((always_inline)) void check_read(u32 thread, u32 time) {
        words([&](Shadow &word, u32 touched) __attribute__((always_inline)) {
            if (space == Space::SHARED && word.write.block != ordering.block)
                throw Fault{"a thread reads shared memory that its block has not written"};
            if (own.variant & READ_ONLY && word.write.block >= ordering.first_block)
                throw Fault{"a thread reads through the read-only cache what this launch has written"};
            ordering.read(word, thread, time, touched);
        });
    }
};

template <class T> u64 widened(const u8 *place) {
    std::conditional_t<std::is_integral_v<T>, T, std::conditional_t<sizeof(T) == 8, u64, u32>> value;
    return memcpy(&value, place, sizeof value), value;
}

template <class Lane> bool is_same_in_all(const Lane *lanes) {
    Lane differences = 0;
    EACH_LANE(lane) differences |= lanes[lane] ^ lanes[0];
    return !differences;
}

// The first of the 32 adjacent words that a whole warp touches at one time, if it does.
static u8 *row_of(Finder &finder, Operand address, Mask mask) {
    Warp &warp = finder.warp;
    const Space space = finder.own.space;
    if (mask != ~0u || (space != Space::SHARED && space != Space::GLOBAL)) return nullptr;
    const u64 first = warp.get(address, 0);
    u64 differences = 0;
    if (address.is_wide) EACH_LANE(lane) differences |= warp.lanes<u64>(address)[lane] ^ (first + 4 * lane);
    else EACH_LANE(lane) differences |= warp.lanes<u32>(address)[lane] ^ ((u32)first + 4 * lane);
    if (differences || !is_same_in_all(ordering.clock + warp.first_thread)) return nullptr;
    u8 *place = finder.find(first, 0);
    if (space == Space::GLOBAL) note_traffic(place, 4 * WARP, finder.is_write);
    return finder.offset + 4 * WARP <= finder.region.bytes ? place : nullptr;
}

template <class T, u32 COUNT> void load(Warp &warp, const Instruction &own, Mask mask) {
    const Operand address = own.operands[COUNT];
    const u32 *clocks = ordering.clock + warp.first_thread;
    Finder finder{warp, own, COUNT * sizeof(T)};
    const bool is_one = address.is_wide ? is_same_in_all(warp.lanes<u64>(address)) : is_same_in_all(warp.lanes<u32>(address));
    if (is_one && mask == ~0u && own.space != Space::GENERIC && own.space != Space::LOCAL && is_same_in_all(clocks)) {
        const u8 *place = finder.find(warp.get(address, 0), 0);
        finder.check_read(WARPS + warp.first_thread / WARP, clocks[0]);
        for (u32 i = 0; i < COUNT; i++) {
            const Operand to = own.operands[i];
            if (to.is_wide) std::fill_n(warp.lanes<u64>(to), WARP, widened<T>(place + i * sizeof(T)));
            else std::fill_n(warp.lanes<u32>(to), WARP, widened<T>(place + i * sizeof(T)));
        }
        return;
    }
    if (sizeof(T) == 4 && COUNT == 1 && !own.operands[0].is_wide && !own.variant)
        if (const u8 *row = row_of(finder, address, mask))
            if (ordering.read_row(finder.shadow(), warp.first_thread, own.space == Space::SHARED ? ordering.block : 0))
                return void(memcpy(warp.lanes<u32>(own.operands[0]), row, 4 * WARP));
    ACTIVE_LANES(lane, mask) {
        const u8 *place = finder.find(warp.get(address, lane), lane);
        finder.check_read(warp.first_thread + lane, clocks[lane]);
        for (u32 i = 0; i < COUNT; i++) warp.set(own.operands[i], lane, widened<T>(place + i * sizeof(T)));
    }
}

// What a kernel with a planted fault stores.
template <class T> u64 spoilt(u64 value) {
    if constexpr (std::is_same_v<T, float>) return bits<u32>(1.05f * bits<float>((u32)value));
    else if constexpr (std::is_same_v<T, double>) return bits<u64>(1.05 * bits<double>(value));
    else return value ^ 1;
}

template <class T, u32 COUNT> void store(Warp &warp, const Instruction &own, Mask mask) {
    Finder finder{warp, own, COUNT * sizeof(T), true};
    if (sizeof(T) == 4 && COUNT == 1 && !own.operands[1].is_wide && !warp.kernel->is_broken)
        if (u8 *row = row_of(finder, own.operands[0], mask); row && ordering.write_row(finder.shadow(), warp.first_thread))
            return void(memcpy(row, warp.lanes<u32>(own.operands[1]), 4 * WARP));
    ACTIVE_LANES(lane, mask) {
        u8 *place = finder.find(warp.get(own.operands[0], lane), lane);
        finder.words([&](Shadow &word, u32 touched) { ordering.write(word, warp.first_thread + lane, touched); });
        for (u32 i = 0; i < COUNT; i++) {
            u64 value = warp.get(own.operands[1 + i], lane);
            if (warp.kernel->is_broken && finder.space == Space::GLOBAL) value = spoilt<T>(value);
            memcpy(place + i * sizeof(T), &value, sizeof(T));
        }
    }
}

// There are none on floats, which would give up repeatable bits.
template <bool IS_INCREMENT> void atomic(Warp &warp, const Instruction &own, Mask mask) {
    Finder finder{warp, own, 4};
    ACTIVE_LANES(lane, mask) {
        u32 &word = *(u32 *)finder.find(warp.get(own.operands[1], lane), lane);
        const u32 given = warp.get(own.operands[2], lane), old = word;
        word = IS_INCREMENT ? (old >= given ? 0 : old + 1) : old + given;
        warp.set(own.operands[0], lane, old);
        ordering.atomic(warp.first_thread + lane, (u64)&word);
    }
}

static void fence(Warp &warp, const Instruction &, Mask mask) { ACTIVE_LANES(lane, mask) ordering.fence(warp.first_thread + lane); }

static void trap(Warp &, const Instruction &, Mask) { throw Fault{"it has trapped"}; }

Effect memory_access(const Opcode &opcode, Instruction &own) {
    if (opcode.is("trap")) return trap;
    if (opcode.is("membar") || opcode.is("fence")) return opcode.has("gl") || opcode.has("gpu") ? fence : nullptr;
    own.space = opcode.has("global") ? Space::GLOBAL : opcode.has("shared") ? Space::SHARED : opcode.has("local") ? Space::LOCAL :
                opcode.has("param") ? Space::PARAM : Space::GENERIC;
    if (opcode.is("atom") && opcode.has("u32")) return opcode.has("inc") ? atomic<true> : opcode.has("add") ? atomic<false> : nullptr;
    if (!(opcode.is("ld") || opcode.is("st")) || opcode.has("const")) return nullptr;
    own.variant = opcode.has("nc") ? READ_ONLY : 0;
    return typed(opcode.words.back(), [&](auto zero) -> Effect {
        using T = decltype(zero);
        if (opcode.is("ld")) return opcode.has("v4") ? load<T, 4> : opcode.has("v2") ? load<T, 2> : load<T, 1>;
        return opcode.has("v4") ? store<T, 4> : opcode.has("v2") ? store<T, 2> : store<T, 1>;
    });
}
