// The 16-bit floating-point formats, written without branches so that loops over them vectorise.
#pragma once

#include "base.h"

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

inline float flushed(float value) {
  u32 bits = bit_cast<u32>(value);
  return bit_cast<float>(bits & 0x7f800000 ? bits : bits & 0x80000000);
}

inline float saturated(float value) { return value > 0 ? (value < 1 ? value : 1.0f) : 0.0f; }
