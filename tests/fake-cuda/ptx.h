// A kernel's PTX as the double runs it: a warp at a time, with each instruction applied to all its active lanes.
#pragma once
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
// A bit for each lane.
using Mask = u32;

constexpr u32 WARP = 32, MOST_THREADS = 1024, MOST_SHARED = 48 << 10;
#define EACH_LANE(lane) for (u32 lane = 0; lane < WARP; lane++)
#define ACTIVE_LANES(lane, mask) \
    for (u32 rest_ = (mask), lane; rest_ && (lane = __builtin_ctz(rest_), true); rest_ &= rest_ - 1)

// What ends a launch, or a module's loading.
struct Fault {
    std::string what;
};

template <class To, class From> To bits(From from) { return __builtin_bit_cast(To, from); }

// A register. Numbers and symbols are registers that nothing writes. Types of up to 32 bits all take 32.
struct Operand {
    u32 place = 0;
    bool is_wide = false;
};

enum class Space { GENERIC, GLOBAL, SHARED, LOCAL, PARAM };
// Where generic addresses reach these two spaces. No host memory is there.
constexpr u64 SHARED_WINDOW = 1ull << 60, LOCAL_WINDOW = 2ull << 60;

enum class Flow { ON, BRANCH, EXIT, BARRIER, WITH_WARP };

struct Warp;
struct Instruction;
using Effect = void (*)(Warp &, const Instruction &, Mask);

struct Instruction {
    Effect effect = nullptr;
    Flow flow = Flow::ON;
    std::vector<Operand> operands;
    bool is_guarded = false, is_guard_negated = false;
    Operand guard;
    Space space = Space::GENERIC;
    int64_t offset = 0;
    // A branch's instruction, or which form of an operation this is.
    u32 target = 0, variant = 0;
    // Of the source.
    u32 line = 0;
    mutable bool has_run = false;
};

struct Module;

struct Kernel {
    std::string name;
    const Module *module;
    std::vector<Instruction> code;
    // Each parameter's offset and size.
    std::vector<std::pair<u32, u32>> parameters;
    // A warp's registers as they start, from the special ones on.
    std::vector<u32> registers;
    u32 parameter_bytes = 0, shared_bytes = 0, local_bytes = 0;
    bool is_broken = false;
};

struct Module {
    std::vector<std::string> lines;
    std::vector<Kernel> kernels;
};

// The first registers: x, y and z of each of these, and then %laneid.
constexpr const char *SPECIALS[] = {"%tid", "%ntid", "%ctaid", "%nctaid"};
constexpr u32 LANE_ID = 12;

struct Warp {
    const Kernel *kernel;
    u32 first_thread;
    std::vector<u32> registers;

    template <class T> T *lanes(Operand operand) { return (T *)(registers.data() + operand.place); }
    u64 get(Operand operand, u32 lane) { return operand.is_wide ? lanes<u64>(operand)[lane] : lanes<u32>(operand)[lane]; }

    void set(Operand operand, u32 lane, u64 value) {
        if (operand.is_wide) lanes<u64>(operand)[lane] = value;
        else lanes<u32>(operand)[lane] = value;
    }

    Mask where(Operand predicate) {
        Mask mask = 0;
        EACH_LANE(lane) mask |= lanes<u32>(predicate)[lane] << lane;
        return mask;
    }
};

// An instruction's name, such as ld.global.f32, as its words.
struct Opcode {
    std::vector<std::string> words;

    bool is(const char *name) const { return words[0] == name; }

    bool has(const char *word) const {
        for (const auto &own : words)
            if (own == word) return true;
        return false;
    }
};

// Calls `with` on a zero of the type that PTX names so.
template <class With> Effect typed(const std::string &type, With with) {
    if (type == "f32") return with(float());
    if (type == "f64") return with(double());
    if (type == "s8") return with(int8_t());
    if (type == "s16") return with(int16_t());
    if (type == "s32") return with(int32_t());
    if (type == "s64") return with(int64_t());
    if (type == "u8" || type == "b8") return with(u8());
    if (type == "u16" || type == "b16") return with(u16());
    if (type == "u32" || type == "b32" || type == "pred") return with(u32());
    return type == "u64" || type == "b64" ? with(u64()) : nullptr;
}

// Each gives nothing for an instruction that is not its own.
Effect arithmetic(const Opcode &opcode, Instruction &instruction);
Effect memory_access(const Opcode &opcode, Instruction &instruction);
Effect with_warp(const Opcode &opcode, Instruction &instruction);

void parse(const std::string &ptx, Module &module);

struct Size {
    u32 x, y, z;
    u64 count() const { return (u64)x * y * z; }
};

void run_grid(const Kernel &kernel, Size grid, Size block, const std::vector<u8> &parameters);
// Notes in FAKE_GPU_COVERAGE that a line of the source has code, or has run.
void cover(const char *how, const Module &module, u32 line);
