// Floating-point arithmetic on f32, f16 and bf16, single or packed. Every operation is worked in f32.
#include <cfenv>

#include "half.h"
#include "lanewise.h"

namespace {

using FloatKernel = void (*)(Lanes& __restrict, const Lanes&, const Lanes&, const Lanes&);
enum FloatArg { Rounding, FlushToZero, Clamp, Elements, IsBFloat };
enum Clamping { Unclamped, ToUnit, ToPositive };

constexpr u32 CANONICAL_NAN = 0x7fffffff;

template <class F>
FloatKernel float_kernel(F) {
  return [](Lanes& __restrict to, const Lanes& a, const Lanes& b, const Lanes& c) {
#pragma GCC unroll 1
    for (u32 lane = 0; lane < WARP; lane++) {
      float value = F{}(bit_cast<float>(a[lane]), bit_cast<float>(b[lane]), bit_cast<float>(c[lane]));
      to[lane] = value != value ? CANONICAL_NAN : bit_cast<u32>(value);
    }
  };
}

template <class F>
void map_floats(Lanes& to, const Lanes& from, F function) {
  for (u32 lane = 0; lane < WARP; lane++) to[lane] = bit_cast<u32>(function(bit_cast<float>(from[lane])));
}

// 2^x to within one unit in the last place, where the hardware is within two.
inline float power_of_two(float x) {
  float bounded = x > -160 ? (x < 130 ? x : 130) : -160;
  float whole = std::nearbyint(bounded);
  float f = bounded - whole;
  // Taylor's series of 2^f, whose coefficients are ln(2)^n / n!.
  float tail = 9.6181291e-3f + f * (1.3333558e-3f + f * (1.5403530e-4f + f * 1.5252734e-5f));
  float series = 1 + f * (0.69314718f + f * (0.24022651f + f * (5.5504109e-2f + f * tail)));
  i32 first = i32(whole) >> 1;  // Two steps, as 2^whole may be no normal float.
  i32 second = i32(whole) - first;
  float value = series * bit_cast<float>((first + 127) << 23) * bit_cast<float>((second + 127) << 23);
  return x != x ? x : value;
}

// The maximum as PTX has it: a NaN loses to a number, and -0 is less than +0.
inline float larger(float a, float b) {
  float tie = bit_cast<float>(bit_cast<u32>(a) & bit_cast<u32>(b));
  return a == b ? tie : (a > b) | (b != b) ? a : b;
}
inline float smaller(float a, float b) { return -larger(-a, -b); }
inline bool any_nan(float a, float b, float c) { return (a != a) | (b != b) | (c != c); }

void apply_kernel(const Inst& inst, Lanes& to, const Lanes& a, const Lanes& b, const Lanes& c) {
  if (inst.arg[Rounding] != FE_TONEAREST) fesetround(inst.arg[Rounding]);
  reinterpret_cast<FloatKernel>(inst.kernel)(to, a, b, c);
  if (inst.arg[Rounding] != FE_TONEAREST) fesetround(FE_TONEAREST);
  if (inst.arg[Clamp] == ToUnit) map_floats(to, to, saturated);
  if (inst.arg[Clamp] == ToPositive) map_floats(to, to, [](float x) { return x < 0 ? 0.0f : x; });
}

// Runs an f32 or f32x2 operation. Every kernel takes three operands, so one that has fewer repeats its last.
void run_single(Warp& warp, const Inst& inst, u32 lanes) {
  size_t count = inst.in.size();
  for (u32 element = 0; element < inst.arg[Elements]; element++) {
    Lanes result, copies[3];
    const Lanes* from[3] = {};
    u32 undefined = 0;
    for (size_t n = 0; n < count; n++) {
      from[n] = warp.regs + inst.in[n] + element;
      undefined |= warp.undefined(inst.in[n] + element);
      if (inst.arg[FlushToZero]) {
        map_floats(copies[n], *from[n], flushed);
        from[n] = copies + n;
      }
    }
    apply_kernel(inst, result, *from[0], *from[count > 1], *from[count - 1]);
    if (inst.arg[FlushToZero]) map_floats(result, result, flushed);
    warp.put(inst.out[0] + element, result, undefined, lanes);
  }
}

void run_half(Warp& warp, const Inst& inst, u32 lanes) {
  size_t count = inst.in.size();
  bool bfloat = inst.arg[IsBFloat];
  u32 exponent = !inst.arg[FlushToZero] ? ALL : bfloat ? 0x7f80 : 0x7c00;
  auto flush = [=](u32 bits) { return bits & exponent ? bits : bits & 0x8000; };
  Lanes packed{};
  for (u32 element = 0; element < inst.arg[Elements]; element++) {
    Lanes result, from[3];
    for (size_t n = 0; n < count; n++) {
      for (u32 lane = 0; lane < WARP; lane++) {
        u32 bits = flush(warp.regs[inst.in[n]][lane] >> 16 * element & 0xffff);
        from[n][lane] = bit_cast<u32>(bfloat ? from_bf16(bits) : from_f16(bits));
      }
    }
    apply_kernel(inst, result, from[0], from[count > 1], from[count - 1]);
    for (u32 lane = 0; lane < WARP; lane++) {
      float value = bit_cast<float>(result[lane]);
      packed[lane] |= flush(bfloat ? to_bf16(value) : to_f16(value)) << 16 * element;
    }
  }
  put_result(warp, inst, &packed, lanes);
}

// a * b + c rounded to odd, so that rounding it again to 16 bits gives what one rounding would.
inline float fused_for_half(float a, float b, float c) {
  double product = double(a) * b;
  double sum = product + c;
  double part = sum - product;
  double lost = (product - (sum - part)) + (c - part);
  float rounded = float(sum);
  double error = (sum - rounded) + lost;
  u32 bits = bit_cast<u32>(rounded);
  if (!std::isfinite(rounded) || error == 0 || bits & 1) return rounded;
  return bit_cast<float>((error > 0) != std::signbit(rounded) ? bits + 1 : bits - 1);
}

struct FloatOperation {
  u32 operands;
  FloatKernel kernel;
  Unit unit = Arithmetic;
};

#define KERNEL(expression) \
  float_kernel([](float a, [[maybe_unused]] float b, [[maybe_unused]] float c) -> float { return expression; })

FloatOperation extremum(Decoder& d) {
  u32 operands = d.operands_left() == 4 ? 3 : 2;
  bool is_max = d.mnemonic == "max";
  if (!d.take("NaN")) return {operands, is_max ? KERNEL(larger(larger(a, b), c)) : KERNEL(smaller(smaller(a, b), c))};
  return {operands, is_max ? KERNEL(any_nan(a, b, c) ? NAN : larger(larger(a, b), c))
                           : KERNEL(any_nan(a, b, c) ? NAN : smaller(smaller(a, b), c))};
}

FloatOperation float_operation(Decoder& d, bool half) {
  string_view name = d.mnemonic;
  if (name == "add") return {2, KERNEL(a + b)};
  if (name == "sub") return {2, KERNEL(a - b)};
  if (name == "mul") return {2, KERNEL(a * b)};
  if (name == "fma" || name == "mad") return {3, half ? KERNEL(fused_for_half(a, b, c)) : KERNEL(std::fma(a, b, c))};
  if (name == "min" || name == "max") return extremum(d);
  if (name == "neg") return {1, KERNEL(-a)};
  if (name == "abs") return {1, KERNEL(std::fabs(a))};
  if (name == "copysign") return {2, KERNEL(std::copysign(b, a))};
  bool approximate = d.take("approx");
  if (name == "div") {
    d.take("full");
    return {2, KERNEL(a / b), Special};
  }
  if (name == "rcp") return {1, KERNEL(1 / a), Special};
  if (name == "sqrt") return {1, KERNEL(std::sqrt(a)), Special};
  d.require(approximate, "a form without .approx");
  if (name == "ex2") return {1, KERNEL(power_of_two(a)), Exp};
  if (name == "lg2") return {1, KERNEL(std::log2(a)), Special};
  if (name == "rsqrt") return {1, KERNEL(1 / std::sqrt(a)), Special};
  if (name == "tanh") return {1, KERNEL(std::tanh(a)), Special};
  return {1, name == "sin" ? KERNEL(std::sin(a)) : KERNEL(std::cos(a)), Special};
}

#undef KERNEL

bool decode_float_test(Decoder& d) {
  d.need("f32");
  if (d.mnemonic == "testp") {
    // A bit for each of zero, subnormal, normal, infinite and NaN. The manual counts zero as normal.
    constexpr u32 CLASSES[] = {0b00111, 0b01000, 0b01111, 0b10000, 0b00101, 0b00010};
    int test = d.pick({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
    d.require(test >= 0);
    return lanewise(
        d,
        [](u32 bits, Mode classes) -> bool {
          bits &= 0x7fffffff;
          return classes >> ((bits > 0) + (bits >= 0x800000) + (bits >= 0x7f800000) + (bits > 0x7f800000)) & 1;
        },
        CLASSES[test]);
  }
  // Each name's place is its set of outcomes, less one.
  int test = d.pick({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
  d.require(test >= 0, "this comparison");
  if (!d.take("ftz")) return decode_comparison<float>(d, test + 1);
  return lanewise(
      d, [](float a, float b, Mode outcomes) -> bool { return compares_true(flushed(a), flushed(b), outcomes); },
      test + 1);
}

}  // namespace

bool decode_float(Decoder& d) {
  static const std::set<string_view> NAMES = {"add", "sub",   "mul",      "fma", "mad", "min",  "max",
                                              "neg", "abs",   "copysign", "div", "rcp", "sqrt", "ex2",
                                              "lg2", "rsqrt", "tanh",     "sin", "cos", "setp", "testp"};
  if (!NAMES.contains(d.mnemonic) || d.last_type().integer() || d.last_type() == PRED) return false;
  if (d.mnemonic == "setp" || d.mnemonic == "testp") return decode_float_test(d);
  Type type = d.type();
  bool half = type.kind != Type::Float;
  d.require(half || type.bits == 32 * type.count, "f64 arithmetic");
  FloatOperation operation = float_operation(d, half);
  int rounding = std::max(d.pick({"rn", "rz", "rm", "rp"}), 0);
  d.require(!half || rounding == 0, "this rounding");
  Inst& inst = d.inst;
  inst.arg[Rounding] = std::array{FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD}[rounding];
  inst.arg[FlushToZero] = d.take("ftz");
  if (d.take("sat"))
    inst.arg[Clamp] = ToUnit;
  else if (half && d.take("relu"))
    inst.arg[Clamp] = ToPositive;
  inst.arg[Elements] = type.count;
  inst.arg[IsBFloat] = type.kind == Type::BFloat;
  inst.kernel = reinterpret_cast<void (*)()>(operation.kernel);
  inst.unit = operation.unit;
  inst.run = half ? run_half : run_single;
  d.dest(type);
  for (u32 n = 0; n < operation.operands; n++) d.source(type);
  return true;
}
