// Integer and bitwise arithmetic. The core is compiled so that signed overflow wraps.
#include <limits>

#include "lanewise.h"

namespace {

// The integer type that is twice as wide as T.
template <class T>
using Doubled =
    std::conditional_t<sizeof(T) == 2, std::conditional_t<std::is_signed_v<T>, i32, u32>,
                       std::conditional_t<sizeof(T) == 4, std::conditional_t<std::is_signed_v<T>, i64, u64>,
                                          std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>>>;

template <class T>
bool decode_product(Decoder& d) {
  using W = Doubled<T>;
  constexpr u32 BITS = sizeof(T) * 8;
  bool add = d.mnemonic == "mad";
  if (d.take("hi")) {
    if (add) return lanewise(d, [](T a, T b, T c) -> T { return T(W(a) * b >> BITS) + c; });
    return lanewise(d, [](T a, T b) -> T { return W(a) * b >> BITS; });
  }
  if constexpr (BITS < 64) {
    if (d.take("wide")) {
      if (add) return lanewise(d, [](T a, T b, W c) -> W { return W(a) * b + c; });
      return lanewise(d, [](T a, T b) -> W { return W(a) * b; });
    }
  }
  using U = std::make_unsigned_t<T>;
  d.need("lo");
  if (add) return lanewise(d, [](U a, U b, U c) -> U { return a * b + c; });
  return lanewise(d, [](U a, U b) -> U { return a * b; });
}

// Decodes the integer operations that depend on the sign.
template <class T>
bool decode_ordered(Decoder& d) {
  constexpr u32 BITS = sizeof(T) * 8;
  constexpr bool SIGNED = std::is_signed_v<T>;
  string_view name = d.mnemonic;
  if (name == "mul" || name == "mad") return decode_product<T>(d);
  if (name == "setp") {
    int test = d.pick({"lt", "eq", "le", "gt", "ne", "ge"});
    if (test < 0 && !SIGNED) {
      constexpr int SAME_TEST[] = {0, 2, 3, 5};  // As lt, le, gt and ge.
      int alias = d.pick({"lo", "ls", "hi", "hs"});
      if (alias >= 0) test = SAME_TEST[alias];
    }
    d.require(test >= 0, "this comparison");
    return decode_comparison<T>(d, test + 1);
  }
  if (name == "min" || name == "max") {
    if constexpr (std::is_same_v<T, i32>) {
      if (d.take("relu")) {
        if (name == "min") return lanewise(d, [](T a, T b) -> T { return std::max(std::min(a, b), 0); });
        return lanewise(d, [](T a, T b) -> T { return std::max(std::max(a, b), 0); });
      }
    }
    if (name == "min") return lanewise(d, [](T a, T b) -> T { return a < b ? a : b; });
    return lanewise(d, [](T a, T b) -> T { return a > b ? a : b; });
  }
  if (name == "shr")
    return lanewise(d, [](T a, u32 by) -> T { return by < BITS ? a >> by : SIGNED ? a >> (BITS - 1) : 0; });
  // The manual leaves division by zero to the machine. Here it gives all ones.
  if (name == "div")
    return lanewise(d, [](T a, T b) -> T { return !b ? T(-1) : SIGNED && b == T(-1) ? T(-a) : T(a / b); });
  if (name == "rem")
    return lanewise(d, [](T a, T b) -> T { return !b ? T(-1) : SIGNED && b == T(-1) ? T(0) : T(a % b); });
  if constexpr (SIGNED) {
    if (name == "abs") return lanewise(d, [](T a) -> T { return a < 0 ? -a : a; });
  }
  if constexpr (BITS >= 32) {
    using U = std::make_unsigned_t<T>;
    if (name == "bfe") {
      return lanewise(d, [](T a, u32 first, u32 count) -> T {
        first &= 0xff;
        count &= 0xff;
        if (!count) return 0;
        if (first >= BITS) return SIGNED ? a >> (BITS - 1) : 0;
        count = std::min(count, BITS - first);
        return T(U(a) << (BITS - first - count)) >> (BITS - count);
      });
    }
    if (name == "bfind") {
      return lanewise(
          d,
          [](T a, Mode as_shift) -> u32 {
            U bits = a < 0 ? ~a : a;
            return !bits ? ALL : as_shift ? std::countl_zero(bits) : BITS - 1 - std::countl_zero(bits);
          },
          d.take("shiftamt"));
    }
  }
  throw Unsupported{"this type"};
}

template <class U>
bool decode_width(Decoder& d, bool is_signed) {
  constexpr u32 BITS = sizeof(U) * 8;
  string_view name = d.mnemonic;
  if (name == "add") return lanewise(d, [](U a, U b) -> U { return a + b; });
  if (name == "sub") return lanewise(d, [](U a, U b) -> U { return a - b; });
  if (name == "neg") return lanewise(d, [](U a) -> U { return -a; });
  if (name == "and") return lanewise(d, [](U a, U b) -> U { return a & b; });
  if (name == "or") return lanewise(d, [](U a, U b) -> U { return a | b; });
  if (name == "xor") return lanewise(d, [](U a, U b) -> U { return a ^ b; });
  if (name == "not") return lanewise(d, [](U a) -> U { return ~a; });
  if (name == "cnot") return lanewise(d, [](U a) -> U { return !a; });
  if (name == "shl") return lanewise(d, [](U a, u32 by) -> U { return by < BITS ? a << by : 0; });
  if constexpr (BITS >= 32) {
    if (name == "popc") return lanewise(d, [](U a) -> u32 { return std::popcount(a); });
    if (name == "clz") return lanewise(d, [](U a) -> u32 { return std::countl_zero(a); });
    if (name == "brev") {
      return lanewise(d, [](U a) -> U {
        U reversed = 0;
#pragma GCC unroll 1
        for (u32 bit = 0; bit < BITS; bit++) reversed = reversed << 1 | (a >> bit & 1);
        return reversed;
      });
    }
    if (name == "bfi") {
      return lanewise(d, [](U part, U whole, u32 first, u32 count) -> U {
        first &= 0xff;
        count &= 0xff;
        if (first >= BITS) return whole;
        U mask = (count >= BITS ? ~U(0) : (U(1) << count) - 1) << first;
        return (whole & ~mask) | (part << first & mask);
      });
    }
  }
  if (is_signed) return decode_ordered<std::make_signed_t<U>>(d);
  return decode_ordered<U>(d);
}

bool decode_word_only(Decoder& d) {
  d.need("b32");
  if (d.mnemonic == "lop3") {
    return lanewise(d, [](u32 a, u32 b, u32 c, u32 table) -> u32 {
      u32 result = 0;
      for (u32 row = 0; row < 8; row++)
        result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
      return result;
    });
  }
  if (d.mnemonic == "prmt") {
    return lanewise(d, [](u32 a, u32 b, u32 selectors) -> u32 {
      u32 result = 0;
      for (u32 n = 0; n < 4; n++) {
        u32 selector = selectors >> 4 * n;
        u32 byte = (selector & 4 ? b : a) >> (selector & 3) * 8 & 0xff;
        result |= (selector & 8 ? (byte >> 7) * 0xff : byte) << 8 * n;
      }
      return result;
    });
  }
  int clamp = d.pick({"wrap", "clamp"});
  d.require(clamp >= 0);
  if (d.mnemonic == "bmsk") {
    return lanewise(
        d,
        [](u32 first, u32 count, Mode clamp) -> u32 {
          if (!clamp) {
            first &= 31;
            count &= 31;
          }
          return first >= 32 ? 0 : low_bits(count) << first;
        },
        clamp);
  }
  int right = d.pick({"l", "r"});
  d.require(right >= 0);
  return lanewise(
      d,
      [](u32 low, u32 high, u32 by, Mode mode) -> u32 {
        by = mode & 1 ? std::min(by, 32u) : by & 31;
        return (u64(high) << 32 | low) >> (mode & 2 ? by : 32 - by);
      },
      clamp | right << 1);
}

bool decode_predicate_logic(Decoder& d) {
  if (d.mnemonic == "and") return lanewise(d, [](bool a, bool b) -> bool { return a & b; });
  if (d.mnemonic == "or") return lanewise(d, [](bool a, bool b) -> bool { return a | b; });
  if (d.mnemonic == "xor") return lanewise(d, [](bool a, bool b) -> bool { return a ^ b; });
  d.require(d.mnemonic == "not", "this type");
  return lanewise(d, [](bool a) -> bool { return !a; });
}

}  // namespace

void run_negation(Warp& warp, const Inst& inst, u32 lanes) {
  Lanes result;
  for (u32 lane = 0; lane < WARP; lane++) result[lane] = ~warp.regs[inst.in[0]][lane] & 1;
  warp.put(inst.out[0], result, warp.undefined(inst.in[0]), lanes);
}

bool decode_integer(Decoder& d) {
  static const std::set<string_view> WORD_ONLY = {"lop3", "prmt", "shf", "bmsk"};
  static const std::set<string_view> ANY_WIDTH = {"add", "sub", "neg",  "and", "or",   "xor", "not", "cnot",
                                                  "shl", "shr", "popc", "clz", "brev", "bfi", "bfe", "bfind",
                                                  "mul", "mad", "setp", "min", "max",  "div", "rem", "abs"};
  if (WORD_ONLY.contains(d.mnemonic)) return decode_word_only(d);
  if (!ANY_WIDTH.contains(d.mnemonic)) return false;
  Type type = d.type();
  if (type == PRED) return decode_predicate_logic(d);
  d.require(type.integer() && type.bits >= 16 && type.bits <= 64, "this type");
  bool is_signed = type.kind == Type::Signed;
  if (type.bits == 16) return decode_width<u16>(d, is_signed);
  if (type.bits == 32) return decode_width<u32>(d, is_signed);
  return decode_width<u64>(d, is_signed);
}
