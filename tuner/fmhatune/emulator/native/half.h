// The 16- and 8-bit floating-point formats, written without branches so that loops over them vectorise.
#pragma once

#include "base.h"

constexpr u32 CANONICAL_NAN = 0x7fffffff;  // What every f32 operation gives for a NaN.

inline float from_bf16(u32 bits) { return bit_cast<float>(bits << 16); }

inline float from_f16(u32 bits) {
  u32 magnitude = bits & 0x7fff;
  u32 normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224u << 23 : 112u << 23);
  u32 subnormal = bit_cast<u32>(float(i32(magnitude)) * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

// `to_bf16` and `to_f16` round to nearest, ties to even, and give the canonical NaN.
inline u32 to_bf16(float value) {
  u32 bits = bit_cast<u32>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 to_f16(float value) {
  u32 bits = bit_cast<u32>(value);
  u32 magnitude = bits & 0x7fffffff;
  u32 normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // A float in [0.5, 1) has steps of 2^-24, as a subnormal half has, so this addition does the rounding.
  u32 subnormal = bit_cast<u32>(bit_cast<float>(magnitude) + 0.5f) - bit_cast<u32>(0.5f);
  u32 rounded = magnitude < 113u << 23 ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
  return value != value ? 0x7fff : rounded | (bits >> 16 & 0x8000);
}

inline float from_half(u32 bits, bool bfloat) { return bfloat ? from_bf16(bits) : from_f16(bits); }
inline u32 to_half(float value, bool bfloat) { return bfloat ? to_bf16(value) : to_f16(value); }

// An e5m2 is the upper byte of an f16. An e4m3, shifted by 7, is the f16 of a 256th of its value; it has no infinity.
inline float from_fp8(u32 bits, bool e4m3) {
  if (!e4m3) return from_f16(bits << 8);
  return (bits & 0x7f) == 0x7f ? NAN : 256 * from_f16((bits & 0x7f) << 7 | (bits & 0x80) << 8);
}

// Rounds to nearest, ties to even, and saturates at the largest finite value.
inline u32 to_fp8(float value, bool e4m3) {
  if (value != value) return 0x7f;
  float magnitude = std::min(std::fabs(value), e4m3 ? 448.0f : 57344.0f);
  int step = std::max(std::ilogb(magnitude), e4m3 ? -6 : -14) - (e4m3 ? 3 : 2);
  float rounded = std::ldexp(std::nearbyint(std::ldexp(magnitude, -step)), step);
  return (e4m3 ? to_f16(rounded / 256) >> 7 : to_f16(rounded) >> 8) | std::signbit(value) << 7;
}

// The maximum as PTX has it: a NaN loses to a number, and -0 is less than +0.
inline float larger(float a, float b) {
  float tie = bit_cast<float>(bit_cast<u32>(a) & bit_cast<u32>(b));
  return a == b ? tie : (a > b) | (b != b) ? a : b;
}
inline float smaller(float a, float b) { return -larger(-a, -b); }

inline float flushed(float value) {
  u32 bits = bit_cast<u32>(value);
  return bit_cast<float>(bits & 0x7f800000 ? bits : bits & 0x80000000);
}

inline float saturated(float value) { return value > 0 ? (value < 1 ? value : 1.0f) : 0.0f; }
