// Instructions that go from registers to a register, each lane by itself.
#include <cmath>
#include <limits>
#include <type_traits>

#include "ptx.h"

template <class T> using Stored = std::conditional_t<sizeof(T) == 8, u64, u32>;
template <class T> constexpr bool IS_FLOAT = std::is_floating_point_v<T>;
template <class T> constexpr u32 WIDTH = 8 * sizeof(T);
// Twice as wide, for a product's upper half.
template <class T>
using Doubled = std::conditional_t<sizeof(T) == 8, std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>,
                                   std::conditional_t<std::is_signed_v<T>, int64_t, u64>>;

template <class T> T decode(Stored<T> stored) {
    if constexpr (IS_FLOAT<T>) return bits<T>(stored);
    else return stored;
}

template <class T> Stored<T> encode(T value) {
    if constexpr (IS_FLOAT<T>) return bits<Stored<T>>(value);
    else return value;
}

template <class Operation, class Result, class... Input, size_t... POSITION>
void apply(Warp &warp, const Instruction &own, Mask mask, std::index_sequence<POSITION...>) {
    Stored<Result> results[WARP], *to = warp.lanes<Stored<Result>>(own.operands[0]);
    const auto fill = [&](const Stored<Input> *...from) {
        EACH_LANE(lane) results[lane] = encode<Result>(Operation()(decode<Input>(from[lane])...));
    };
    fill(warp.lanes<Stored<Input>>(own.operands[1 + POSITION])...);
    if (mask == ~0u) memcpy(to, results, sizeof results);
    else EACH_LANE(lane) to[lane] = mask >> lane & 1 ? results[lane] : to[lane];
}

// Idle lanes are worked out too, and dropped. So no operation may trap, whatever its inputs.
template <class Result, class... Input, class Operation> Effect of(Operation) {
    return [](Warp &warp, const Instruction &own, Mask mask) {
        apply<Operation, Result, Input...>(warp, own, mask, std::index_sequence_for<Input...>());
    };
}

#define UNARY(formula) of<T, T>([](T a) -> T { return formula; })
#define BINARY(formula) of<T, T, T>([](T a, T b) -> T { return formula; })
#define TERNARY(formula) of<T, T, T, T>([](T a, T b, T c) -> T { return formula; })
#define COMPARE(formula) of<u32, T, T>([](T a, T b) { return formula; })

template <class T> Effect of_any(const Opcode &opcode) {
    const std::string form = opcode.words[1];
    if (opcode.is("mov")) return UNARY(a);
    if (opcode.is("selp")) return of<T, T, T, u32>([](T a, T b, u32 is_first) { return is_first ? a : b; });
    if (opcode.is("add")) return BINARY(a + b);
    if (opcode.is("sub")) return BINARY(a - b);
    if (opcode.is("neg")) return UNARY(-a);
    if (opcode.is("min")) return BINARY(a != a || b < a ? b : a);
    if (opcode.is("max")) return BINARY(a != a || b > a ? b : a);
    if (!opcode.is("setp") || opcode.words.size() != 3) return nullptr;
    if (form == "eq") return COMPARE(a == b);
    if (form == "ne") return COMPARE(a < b || a > b);
    if (form == "lt" || form == "lo") return COMPARE(a < b);
    if (form == "le" || form == "ls") return COMPARE(a <= b);
    if (form == "gt" || form == "hi") return COMPARE(a > b);
    return form == "ge" || form == "hs" ? COMPARE(a >= b) : nullptr;
}

template <class T> T fma_down(T a, T b, T c) {
    const T nearest = std::fma(a, b, c);
    return (double)a * b + c < nearest ? std::nextafter(nearest, -INFINITY) : nearest;
}

template <class T> Effect of_floats(const Opcode &opcode) {
    const std::string form = opcode.words[1];
    if (opcode.is("fma") && form == "rm" && sizeof(T) == 4) return TERNARY(fma_down(a, b, c));
    if (form == "rm" || form == "rp" || form == "rz" || opcode.has("sat") || opcode.has("NaN")) return nullptr;
    if (opcode.is("mul")) return BINARY(a * b);
    if (opcode.is("div")) return BINARY(a / b);
    if (opcode.is("fma")) return TERNARY(std::fma(a, b, c));
    if (opcode.is("abs")) return UNARY(std::abs(a));
    if (opcode.is("copysign")) return BINARY(std::copysign(b, a));
    if (opcode.is("sqrt")) return UNARY(std::sqrt(a));
    if (opcode.is("rsqrt")) return UNARY(1 / std::sqrt(a));
    if (opcode.is("rcp")) return UNARY(1 / a);
    if (opcode.is("ex2")) return UNARY(std::exp2(a));
    if (opcode.is("lg2")) return UNARY(std::log2(a));
    if (opcode.is("setp") && opcode.words.size() == 3) {
        if (form == "equ") return COMPARE(!(a < b || a > b));
        if (form == "neu") return COMPARE(a != b);
        if (form == "ltu") return COMPARE(!(a >= b));
        if (form == "leu") return COMPARE(!(a > b));
        if (form == "gtu") return COMPARE(!(a <= b));
        if (form == "geu") return COMPARE(!(a < b));
        if (form == "nan") return COMPARE(a != a || b != b);
        if (form == "num") return COMPARE(a == a && b == b);
    }
    return of_any<T>(opcode);
}

static u64 low_bits(u32 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

template <class T> Effect of_integers(const Opcode &opcode) {
    using Wide = std::conditional_t<sizeof(T) == 2, std::conditional_t<std::is_signed_v<T>, int32_t, u32>,
                                    std::conditional_t<std::is_signed_v<T>, int64_t, u64>>;
    const std::string form = opcode.words[1];
    if (opcode.has("sat") || opcode.has("cc")) return nullptr;
    if (opcode.is("mul") && form == "lo") return BINARY((Stored<T>)a * (Stored<T>)b);
    if (opcode.is("mul") && form == "hi") return BINARY((Doubled<T>)a * b >> WIDTH<T>);
    if (opcode.is("mul") && form == "wide") return of<Wide, T, T>([](T a, T b) { return (Wide)a * b; });
    if (opcode.is("mad") && form == "lo") return TERNARY((Stored<T>)a * (Stored<T>)b + c);
    if (opcode.is("mad") && form == "wide") return of<Wide, T, T, Wide>([](T a, T b, Wide c) { return (Wide)a * b + c; });
    if (opcode.is("div")) return BINARY(b == 0 ? T(-1) : std::is_signed_v<T> && b == T(-1) ? T(-a) : T(a / b));
    if (opcode.is("rem")) return BINARY(b == 0 ? T(-1) : std::is_signed_v<T> && b == T(-1) ? T(0) : T(a % b));
    if (opcode.is("abs")) return UNARY(a < 0 ? -a : a);
    if (opcode.is("and")) return BINARY(a & b);
    if (opcode.is("or")) return BINARY(a | b);
    if (opcode.is("xor")) return BINARY(a ^ b);
    if (opcode.is("not")) return form == "pred" ? UNARY(a ^ 1) : UNARY(~a);
    if (opcode.is("mov") && form == "pred") return UNARY(a != 0);
    if (opcode.is("shl")) return of<T, T, u32>([](T a, u32 by) -> T { return by < WIDTH<T> ? a << by : 0; });
    if (opcode.is("shr")) return of<T, T, u32>([](T a, u32 by) -> T { return by < WIDTH<T> ? a >> by : a < 0 ? -1 : 0; });
    if (opcode.is("bfe") && !std::is_signed_v<T>)
        return of<T, T, u32, u32>([](T a, u32 at, u32 count) -> T { return at < WIDTH<T> ? a >> at & low_bits(count) : 0; });
    if (opcode.is("bfi"))
        return of<T, T, T, u32, u32>([](T field, T base, u32 at, u32 count) -> T {
            return at < WIDTH<T> ? (base & ~(low_bits(count) << at)) | (field & low_bits(count)) << at : base;
        });
    return of_any<T>(opcode);
}

enum { NEAREST, TO_ZERO, DOWN, UP, WHOLE, SATURATED };

// Either register may be wider than its type.
template <class To, class From> void convert(Warp &warp, const Instruction &own, Mask mask) {
    const Operand to = own.operands[0], from = own.operands[1];
    ACTIVE_LANES(lane, mask) {
        From x = decode<From>(warp.get(from, lane));
        if constexpr (IS_FLOAT<From>) {
            if (own.variant == SATURATED) x = x > 1 ? 1 : x > 0 ? x : 0;
            if (own.variant == TO_ZERO) x = std::trunc(x);
            if (own.variant == DOWN) x = std::floor(x);
            if (own.variant == UP) x = std::ceil(x);
            if (own.variant == WHOLE) x = std::nearbyint(x);
        }
        using Limits = std::numeric_limits<To>;
        if constexpr (IS_FLOAT<To>) warp.set(to, lane, encode<To>(x));
        else if constexpr (IS_FLOAT<From>)
            warp.set(to, lane, x != x ? 0 : x >= (From)Limits::max() ? Limits::max() : x <= (From)Limits::min() ? Limits::min() : (To)x);
        else warp.set(to, lane, (To)x);
    }
}

static Effect conversion(const Opcode &opcode, Instruction &own) {
    const std::string form = opcode.words.size() == 3 ? "rn" : opcode.words[1];
    const std::string to = opcode.words.end()[-2], from = opcode.words.back();
    if (to == "tf32" && form == "rna") return of<u32, u32>([](u32 a) { return (a << 1 >> 24 == 255 ? a : a + 0x1000) & ~0x1fff; });
    if (to == "u64" && from == "u32" && !own.operands[1].is_wide) return of<u64, u32>([](u32 a) { return a; });
    const std::string forms[] = {"rn", "rzi", "rmi", "rpi", "rni", to[0] == 'f' ? "sat" : ""};
    while (own.variant <= SATURATED && forms[own.variant] != form) own.variant++;
    if (own.variant > SATURATED || opcode.words.size() > 4) return nullptr;
    return typed(to, [&](auto zero) { return typed(from, [](auto other) -> Effect { return convert<decltype(zero), decltype(other)>; }); });
}

// mov.b64 {low, high}, whole, and the other way.
static void halves(Warp &warp, const Instruction &own, Mask mask) {
    const auto &all = own.operands;
    ACTIVE_LANES(lane, mask) {
        if (all[0].is_wide) warp.set(all[0], lane, (u32)warp.get(all[1], lane) | warp.get(all[2], lane) << 32);
        else warp.set(all[0], lane, warp.get(all[2], lane)), warp.set(all[1], lane, warp.get(all[2], lane) >> 32);
    }
}

Effect arithmetic(const Opcode &opcode, Instruction &own) {
    using T = u64;
    if (opcode.words.size() < 2) return nullptr;
    if (opcode.is("cvt")) return conversion(opcode, own);
    if (opcode.is("mov") && own.operands.size() > 2) return opcode.has("b64") && own.operands.size() == 3 ? halves : nullptr;
    if (opcode.is("cvta") && opcode.has("global")) return UNARY(a);
    // Either way, since a window is one bit that no address within it has.
    if (opcode.is("cvta")) return opcode.has("shared") ? UNARY(a ^ SHARED_WINDOW) : opcode.has("local") ? UNARY(a ^ LOCAL_WINDOW) : nullptr;
    return typed(opcode.words.back(), [&](auto zero) -> Effect {
        if constexpr (IS_FLOAT<decltype(zero)>) return of_floats<decltype(zero)>(opcode);
        else if constexpr (sizeof zero > 1) return of_integers<decltype(zero)>(opcode);
        else return nullptr;
    });
}
