// cvt between integers, f32, f16, bf16 and the 8-bit floats.
#include "half.h"
#include "lanewise.h"

namespace {

enum ConvertArg { FromBits, FromKind, ToBits, ToKind, Direction, Options };
enum Toward { Nearest, Zero, Down, Up };
enum ConvertOption { Flush = 1, Saturate = 2, Relu = 4, Finite = 8, ToWhole = 16 };

using Exact = __int128;  // Holds any integer operand.

Exact integer_value(u64 bits, u32 width, bool is_signed) {
  bits <<= 64 - width;
  return is_signed ? Exact(i64(bits) >> (64 - width)) : Exact(bits >> (64 - width));
}

Exact clamp_to(Exact value, u32 width, bool is_signed) {
  Exact limit = Exact(1) << (width - is_signed);
  return std::clamp<Exact>(value, is_signed ? -limit : 0, limit - 1);
}

double decode_value(u32 bits, u32 kind) {
  return kind == Type::Float ? bit_cast<float>(bits) : kind == Type::Half ? from_f16(bits) : from_bf16(bits);
}

double whole_number(double value, u32 direction) {
  return direction == Nearest ? std::nearbyint(value)
         : direction == Zero  ? std::trunc(value)
         : direction == Down  ? std::floor(value)
                              : std::ceil(value);
}

// The bits of a value in a floating-point format. It is rounded to the format's precision first, so that the
// conversion itself is exact or overflows.
u32 encode_value(double value, u32 kind, u32 direction, bool finite) {
  int digits = kind == Type::Float ? 24 : kind == Type::Half ? 11 : 8;
  int least = kind == Type::Half ? -14 : -126;
  double largest = std::ldexp(2 - std::ldexp(1.0, 1 - digits), 1 - least);
  if (std::isfinite(value) && value != 0) {
    int step = std::max(std::ilogb(value), least) - digits + 1;
    value = std::ldexp(whole_number(std::ldexp(value, -step), direction), step);
    finite |= direction == Zero || direction == (value > 0 ? Down : Up);
  }
  if (std::fabs(value) > largest) value = std::copysign(finite ? largest : INFINITY, value);
  if (kind == Type::Float) return value != value ? 0x7fffffff : bit_cast<u32>(float(value));
  return kind == Type::Half ? to_f16(value) : to_bf16(value);
}

// An integer as a double: exact, or else rounded to odd so that a second rounding is right.
double as_double(Exact value) {
  u64 magnitude = value < 0 ? -value : value;
  if (magnitude >> 53) magnitude = (magnitude & ~0x7ffull) | (magnitude & 0x7ff ? 0x800 : 0);
  return value < 0 ? -double(magnitude) : double(magnitude);
}

u64 convert(const Inst& inst, u64 bits) {
  auto [from_bits, from_kind, to_bits, to_kind, direction, options] = inst.arg;
  bool to_signed = to_kind == Type::Signed;
  bool to_integer = to_kind <= Type::Signed;
  double value;
  if (from_kind <= Type::Signed) {
    Exact exact = integer_value(bits, from_bits, from_kind == Type::Signed);
    if (to_integer)
      return integer_value(options & Saturate ? clamp_to(exact, to_bits, to_signed) : exact, to_bits, to_signed);
    value = as_double(exact);
  } else {
    value = decode_value(bits, from_kind);
    if (options & Flush && from_kind == Type::Float) value = flushed(value);
  }
  if (options & ToWhole) value = whole_number(value, direction);
  if (to_integer && value != value) return to_bits == 64 ? 1ull << 63 : 0;
  if (to_integer) return clamp_to(Exact(std::clamp(value, -0x1p65, 0x1p65)), to_bits, to_signed);
  if (options & Saturate) value = value > 0 ? std::min(value, 1.0) : 0;
  if (options & Relu && value < 0) value = 0;
  u32 result = encode_value(value, to_kind, direction, options & Finite);
  return options & Flush && to_kind == Type::Float ? bit_cast<u32>(flushed(bit_cast<float>(result))) : result;
}

// Runs any conversion, lane by lane. With two sources, the first goes to the upper half of the result.
void run_convert(Warp& warp, const Inst& inst, u32 lanes) {
  Lanes result[2] = {};
  for (u32 lane : Bits{lanes}) {
    u64 value = 0;
    for (u32 slot : inst.in)
      value = value << 16 | convert(inst, inst.arg[FromBits] == 64 ? warp.wide(slot, lane) : warp.regs[slot][lane]);
    set_lane(result, lane, value);
  }
  put_result(warp, inst, result, lanes);
}

// The conversions of a kernel's inner loops, in a form that vectorises.
bool decode_common_conversion(Decoder& d, Type to, Type from) {
  bool bfloat = to.kind == Type::BFloat || from.kind == Type::BFloat;
  if (from == F32 && to.count == 2) {
    if (bfloat) return lanewise(d, [](float high, float low) -> u32 { return to_bf16(high) << 16 | to_bf16(low); });
    return lanewise(d, [](float high, float low) -> u32 { return to_f16(high) << 16 | to_f16(low); });
  }
  if (from == F32 && to.kind >= Type::Half) {
    if (bfloat) return lanewise(d, [](float a) -> u16 { return to_bf16(a); });
    return lanewise(d, [](float a) -> u16 { return to_f16(a); });
  }
  if (to == F32 && from.kind >= Type::Half) {
    if (bfloat) return lanewise(d, [](u16 a) { return from_bf16(a); });
    return lanewise(d, [](u16 a) { return from_f16(a); });
  }
  if (!to.integer() || !from.integer()) return false;
  if (from.bits == 64 && to.bits == 32 && d.slots_of(d.peek()) == 1) return lanewise(d, [](u64 a) -> u32 { return a; });
  if (from.bits != 32 || to.bits != 64) return false;
  if (from.kind == Type::Signed) return lanewise(d, [](i32 a) -> i64 { return a; });
  return lanewise(d, [](u32 a) -> u64 { return a; });
}

enum Fp8Mode { IsE4m3 = 1, HalvesAreBFloat = 2, Fp8Relu = 4 };

inline float clamped_for_fp8(float value, u32 mode) { return mode & Fp8Relu && value <= 0 ? 0.0f : value; }

u16 pack_fp8(float high, float low, u32 mode) {
  return to_fp8(clamped_for_fp8(high, mode), mode & IsE4m3) << 8 | to_fp8(clamped_for_fp8(low, mode), mode & IsE4m3);
}

// Converts a pair of 8-bit floats to a pair of 16-bit ones, or makes one from those or from two f32.
bool decode_fp8_conversion(Decoder& d, bool widens, bool e4m3) {
  Type wide = d.type();
  bool halves = wide.bits == 32 && wide.count == 2;
  d.require(halves || (wide == F32 && !widens), "this pair of types");
  d.need("rn");
  u32 mode = e4m3 * IsE4m3 | (wide.kind == Type::BFloat) * HalvesAreBFloat;
  if (d.take("relu")) mode |= Fp8Relu;
  auto widen = [](u16 pair, Mode mode) -> u32 {
    float high = clamped_for_fp8(from_fp8(pair >> 8, mode & u32(IsE4m3)), mode);
    float low = clamped_for_fp8(from_fp8(pair & 0xff, mode & u32(IsE4m3)), mode);
    bool bfloat = mode & u32(HalvesAreBFloat);
    return to_half(high, bfloat) << 16 | to_half(low, bfloat);
  };
  auto narrow_halves = [](u32 pair, Mode mode) {
    bool bfloat = mode & u32(HalvesAreBFloat);
    return pack_fp8(from_half(pair >> 16, bfloat), from_half(pair & 0xffff, bfloat), mode);
  };
  if (widens) return lanewise(d, widen, mode);
  d.need("satfinite");
  if (halves) return lanewise(d, narrow_halves, mode);
  return lanewise(d, [](float high, float low, Mode mode) { return pack_fp8(high, low, mode); }, mode);
}

}  // namespace

bool decode_convert(Decoder& d) {
  if (d.mnemonic != "cvt") return false;
  bool from_8_bits = d.ends_with("e4m3x2") || d.ends_with("e5m2x2");
  if (int format = d.pick({"e5m2x2", "e4m3x2"}); format >= 0) return decode_fp8_conversion(d, from_8_bits, format);
  Type to = d.type();
  Type from = d.type();
  for (Type type : {to, from}) d.require(type != PRED && type.bits <= (type.integer() ? 64u : 32u), "this type");
  d.require(from.count == 1 && (to.count == 1 || from == F32), "this pair of types");
  u32 options = 0;
  if (d.take("ftz")) options |= Flush;
  if (d.take("sat")) options |= Saturate;
  if (d.take("relu")) options |= Relu;
  if (d.take("satfinite")) options |= Finite;
  int direction = d.pick({"rni", "rzi", "rmi", "rpi"});
  if (direction >= 0)
    options |= ToWhole;
  else
    direction = std::max(d.pick({"rn", "rz", "rm", "rp"}), 0);
  d.require(!to.integer() || from.integer() || options & ToWhole, "a form with no integer rounding");
  if (!options && direction == Nearest && decode_common_conversion(d, to, from)) return true;
  u32 settings[] = {from.bits, from.kind, to.bits, to.kind, u32(direction), options};
  std::copy_n(settings, std::size(settings), d.inst.arg);
  d.dest(to.integer() && d.slots_of(d.peek()) == 2 ? B64 : to);  // A wider register is filled by extension.
  for (u32 n = 0; n < to.count; n++) d.source(from);
  d.inst.run = run_convert;
  d.inst.unit = Arithmetic;
  return true;
}
