// Floating-point arithmetic on f32, f16 and bf16, single or packed. Every operation is worked in f32.
#include <cfenv>

#include "half.h"
#include "lanewise.h"

namespace {

using FloatKernel = void (*)(Lanes& __restrict, const Lanes&, const Lanes&, const Lanes&);
enum FloatArg { Rounding, FlushToZero, Clamp, Elements, IsBFloat, NarrowOperands };
enum Clamping { Unclamped, ToUnit, ToPositive };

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

inline bool any_nan(float a, float b, float c) { return (a != a) | (b != b) | (c != c); }

// What makes one slot of a result: a kernel, and the slots that it reads.
struct FloatStep {
  void (*kernel)();
  size_t count;
  u32 in[3];
};

// Gives the step for one slot of an instruction's result. In a run that fuses, a multiplication first keeps its
// factors, and the addition that it feeds becomes an FMA of them.
inline FloatStep begin_step(Warp& warp, const Inst& inst, u32 slot, u32 lanes) {
  FloatStep step{inst.kernel, inst.in.size(), {}};
  for (size_t n = 0; n < step.count; n++) step.in[n] = inst.in[n] + slot;
  if (!warp.cluster.launch.request.fuses) return step;
  if (u32 kept = inst.fusion.kept_factors[slot]; kept != NONE)
    for (u32 n = 0; n < 2; n++) warp.put(kept + n, warp.regs[step.in[n]], warp.undefined(step.in[n]), lanes);
  const auto& fused = inst.fusion.fused[slot];
  return fused.kernel ? FloatStep{fused.kernel, 3, {fused.in[0], fused.in[1], fused.in[2]}} : step;
}

void apply_kernel(const Inst& inst, const FloatStep& step, Lanes& to, const Lanes& a, const Lanes& b, const Lanes& c) {
  if (inst.arg[Rounding] != FE_TONEAREST) fesetround(inst.arg[Rounding]);
  reinterpret_cast<FloatKernel>(step.kernel)(to, a, b, c);
  if (inst.arg[Rounding] != FE_TONEAREST) fesetround(FE_TONEAREST);
  if (inst.arg[Clamp] == ToUnit) map_floats(to, to, saturated);
  if (inst.arg[Clamp] == ToPositive) map_floats(to, to, [](float x) { return x < 0 ? 0.0f : x; });
}

// Runs an operation whose result is f32 or f32x2. Every kernel takes three operands, so one that has fewer repeats its
// last.
void run_single(Warp& warp, const Inst& inst, u32 lanes) {
  for (u32 element = 0; element < inst.arg[Elements]; element++) {
    FloatStep step = begin_step(warp, inst, element, lanes);
    Lanes result, copies[3];
    const Lanes* from[3] = {};
    u32 undefined = 0;
    for (size_t n = 0; n < step.count; n++) {
      from[n] = warp.regs + step.in[n];
      undefined |= warp.undefined(step.in[n]);
      if (n < inst.arg[NarrowOperands]) {
        for (u32 lane = 0; lane < WARP; lane++)
          copies[n][lane] = bit_cast<u32>(from_half((*from[n])[lane] & 0xffff, inst.arg[IsBFloat]));
        from[n] = copies + n;
      } else if (inst.arg[FlushToZero]) {
        map_floats(copies[n], *from[n], flushed);
        from[n] = copies + n;
      }
    }
    apply_kernel(inst, step, result, *from[0], *from[step.count > 1], *from[step.count - 1]);
    if (inst.arg[FlushToZero]) map_floats(result, result, flushed);
    warp.put(inst.out[0] + element, result, undefined, lanes);
  }
}

void run_half(Warp& warp, const Inst& inst, u32 lanes) {
  FloatStep step = begin_step(warp, inst, 0, lanes);
  size_t count = step.count;
  bool bfloat = inst.arg[IsBFloat];
  u32 exponent = !inst.arg[FlushToZero] ? ALL : bfloat ? 0x7f80 : 0x7c00;
  auto flush = [=](u32 bits) { return bits & exponent ? bits : bits & 0x8000; };
  Lanes packed{};
  for (u32 element = 0; element < inst.arg[Elements]; element++) {
    Lanes result, from[3];
    for (size_t n = 0; n < count; n++) {
      for (u32 lane = 0; lane < WARP; lane++) {
        u32 bits = flush(warp.regs[step.in[n]][lane] >> 16 * element & 0xffff);
        from[n][lane] = bit_cast<u32>(from_half(bits, bfloat));
      }
    }
    apply_kernel(inst, step, result, from[0], from[count > 1], from[count - 1]);
    for (u32 lane = 0; lane < WARP; lane++) {
      float value = bit_cast<float>(result[lane]);
      packed[lane] |= flush(to_half(value, bfloat)) << 16 * element;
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

template <int PRODUCT_SIGN, int ADDEND_SIGN>
FloatKernel signed_fma(bool half) {
  return half ? KERNEL(fused_for_half(PRODUCT_SIGN * a, b, ADDEND_SIGN * c))
              : KERNEL(std::fma(PRODUCT_SIGN * a, b, ADDEND_SIGN * c));
}

#undef KERNEL

// A multiplication and an addition may be fused only if neither names its rounding.
Fusion::Role fusion_role(const Decoder& d, bool names_rounding) {
  if (d.mnemonic == "neg") return Fusion::Negate;
  if (names_rounding || d.inst.arg[NarrowOperands]) return Fusion::None;
  if (d.mnemonic == "mul" && d.inst.arg[Clamp] == Unclamped) return Fusion::Multiply;
  if (d.mnemonic == "add") return Fusion::Add;
  return d.mnemonic == "sub" ? Fusion::Subtract : Fusion::None;
}

// In add, sub and fma of mixed precision, such as fma.rn.f32.bf16, all operands but the last are 16-bit floats.
Type decode_narrow_operands(Decoder& d, u32 operands) {
  Type narrow = d.type();
  d.require(narrow.bits == 16 && (d.mnemonic == "add" || d.mnemonic == "sub" || d.mnemonic == "fma"), "this type");
  d.inst.arg[NarrowOperands] = operands - 1;
  return narrow;
}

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

void (*fused_kernel(const Inst& add, bool negates_product, bool negates_addend))() {
  auto with_positive_product = negates_addend ? signed_fma<1, -1> : signed_fma<1, 1>;
  auto with_negative_product = negates_addend ? signed_fma<-1, -1> : signed_fma<-1, 1>;
  FloatKernel kernel = (negates_product ? with_negative_product : with_positive_product)(add.run == run_half);
  return reinterpret_cast<void (*)()>(kernel);
}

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
  Type narrow = type;
  if (type == F32 && !d.last_type().integer()) narrow = decode_narrow_operands(d, operation.operands);
  int named_rounding = d.pick({"rn", "rz", "rm", "rp"});
  int rounding = std::max(named_rounding, 0);
  d.require(!half || rounding == 0, "this rounding");
  Inst& inst = d.inst;
  inst.arg[Rounding] = std::array{FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD}[rounding];
  inst.arg[FlushToZero] = !inst.arg[NarrowOperands] && d.take("ftz");
  if (d.take("sat"))
    inst.arg[Clamp] = ToUnit;
  else if (half && d.take("relu"))
    inst.arg[Clamp] = ToPositive;
  inst.arg[Elements] = type.count;
  inst.arg[IsBFloat] = narrow.kind == Type::BFloat;
  inst.fusion.role = fusion_role(d, named_rounding >= 0);
  inst.fusion.format = type.kind << 2 | (half && type.count == 2) << 1 | inst.arg[FlushToZero];
  inst.kernel = reinterpret_cast<void (*)()>(operation.kernel);
  inst.unit = operation.unit;
  inst.run = half ? run_half : run_single;
  d.dest(type);
  for (u32 n = 0; n < operation.operands; n++) d.source(n < inst.arg[NarrowOperands] ? narrow : type);
  return true;
}
