// Instructions that a warp's lanes do together. Each has the lanes that take part as its last operand.
#include "ordering.h"

enum { UP, DOWN, BUTTERFLY, INDEX };

// shfl.sync d|p, value, lane or distance, clamp and segment, members
static void shuffle(Warp &warp, const Instruction &own, Mask mask) {
    const Operand *inputs = &own.operands.back() - 3;
    u32 results[WARP];
    ACTIVE_LANES(lane, mask) {
        const int given = warp.get(inputs[1], lane) & 31, packed = warp.get(inputs[2], lane), self = lane;
        const int segment = packed >> 8 & 31, first = self & segment, bound = first | (packed & 31 & ~segment);
        const int wanted = own.variant == UP ? self - given : own.variant == DOWN ? self + given :
                           own.variant == BUTTERFLY ? self ^ given : first | (given & ~segment);
        const bool is_valid = own.variant == UP ? wanted >= bound : wanted <= bound;
        if (is_valid && !(mask >> wanted & 1)) throw Fault{"a shuffle reads a lane that takes no part"};
        results[lane] = warp.get(inputs[0], is_valid ? wanted : self);
        if (own.operands.size() == 6) warp.set(own.operands[1], lane, is_valid);
    }
    ACTIVE_LANES(lane, mask) warp.set(own.operands[0], lane, results[lane]);
}

enum { BALLOT, ANY, ALL };

static void vote(Warp &warp, const Instruction &own, Mask mask) {
    const Mask ayes = warp.where(own.operands[1]) & mask;
    ACTIVE_LANES(lane, mask) warp.set(own.operands[0], lane, own.variant == BALLOT ? ayes : own.variant == ANY ? ayes != 0 : ayes == mask);
}

// D = A B + C on a tensor core, for A of 16 × 8 and B of 8 × 8, with the fragments that the PTX manual gives each lane.
static void multiply(Warp &warp, const Instruction &own, Mask mask) {
    if (mask != ~0u) throw Fault{"mma needs all of a warp's lanes"};
    const Operand *d = &own.operands[0], *a = d + 4, *b = a + 4, *c = b + 2;
    const auto factor = [&](Operand operand, u32 lane) { return bits<float>((u32)warp.get(operand, lane) & ~0x1fffu); };
    float sums[4][WARP];
    EACH_LANE(lane) for (u32 i = 0; i < 4; i++) {
        const u32 row = lane / 4 + i / 2 * 8, column = lane % 4 * 2 + i % 2;
        double sum = bits<float>((u32)warp.get(c[i], lane));
        for (u32 k = 0; k < 8; k++) sum += factor(a[row / 8 + k / 4 * 2], row % 8 * 4 + k % 4) * factor(b[k / 4], column * 4 + k % 4);
        sums[i][lane] = sum;
    }
    for (u32 i = 0; i < 4; i++) memcpy(warp.lanes<float>(d[i]), sums[i], sizeof sums[i]);
}

Effect with_warp(const Opcode &opcode, Instruction &own) {
    const std::vector<std::string> product = {"mma", "sync", "aligned", "m16n8k8", "row", "col", "f32", "tf32", "tf32", "f32"};
    if (opcode.words == product) return multiply;
    if (!opcode.has("sync")) return nullptr;
    own.flow = Flow::WITH_WARP;
    if (opcode.is("shfl")) return own.variant = opcode.has("up") ? UP : opcode.has("down") ? DOWN : opcode.has("bfly") ? BUTTERFLY : INDEX, shuffle;
    if (opcode.is("vote") && !opcode.has("uni")) return own.variant = opcode.has("ballot") ? BALLOT : opcode.has("any") ? ANY : ALL, vote;
    if (!opcode.has("warp")) return nullptr;
    return [](Warp &warp, const Instruction &, Mask mask) { ordering.sync_warp(warp.first_thread, mask); };
}
