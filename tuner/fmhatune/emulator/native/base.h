// Small types that every part of the emulator uses.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i8 = int8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;
using std::bit_cast;
using std::string;
using std::string_view;
using std::vector;

constexpr u32 WARP = 32;
constexpr u32 ALL = ~0u;
constexpr u32 NONE = ~0u;

// The input is not PTX, or not a launch of it.
struct Malformed {
  string message;
};

// Thrown while decoding: valid PTX, perhaps, but not a form that is emulated.
struct Unsupported {
  string message;
};

// Thrown while running: a finding after which the kernel cannot go on.
struct Fault {
  string kind, message;
};

// Thrown when the caller wants the run to stop.
struct Interrupted {};

struct Hex {
  u64 value;
};

inline void append(string& text, string_view part) { text += part; }
inline void append(string& text, i64 part) { text += std::to_string(part); }
inline void append(string& text, Hex part) {
  char digits[24];
  snprintf(digits, sizeof digits, "0x%llx", static_cast<unsigned long long>(part.value));
  text += digits;
}

template <class... Parts>
[[gnu::cold, gnu::noinline]] string cat(const Parts&... parts) {
  string text;
  (append(text, parts), ...);
  return text;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fault(const char* kind, const Parts&... parts) {
  throw Fault{kind, cat(parts...)};
}

// 32 bits for each lane of a warp. A wider register is several of these, lowest bits first.
struct alignas(32) Lanes {
  u32 v[WARP];
  u32& operator[](u32 lane) { return v[lane]; }
  u32 operator[](u32 lane) const { return v[lane]; }
};

// Iterates over the set bits of a mask.
struct Bits {
  u32 rest;
  Bits begin() const { return *this; }
  Bits end() const { return {0}; }
  bool operator!=(Bits other) const { return rest != other.rest; }
  void operator++() { rest &= rest - 1; }
  u32 operator*() const { return std::countr_zero(rest); }
};

inline u32 first_lane(u32 mask) { return std::countr_zero(mask); }
inline u32 low_bits(u32 count) { return count >= 32 ? ALL : (1u << count) - 1; }
inline u32 field(u64 word, u32 first, u32 count) { return u32(word >> first) & low_bits(count); }

inline constexpr Lanes LANE_BIT = [] {
  Lanes bits{};
  for (u32 lane = 0; lane < WARP; lane++) bits.v[lane] = 1u << lane;
  return bits;
}();

// The mask of the lanes in which a predicate is true.
inline u32 ballot(const Lanes& predicate) {
  u32 mask = 0;
#pragma GCC unroll 1
  for (u32 lane = 0; lane < WARP; lane++) mask |= -(predicate[lane] & 1) & LANE_BIT[lane];
  return mask;
}

template <class T>
T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

// SplitMix64, so that a seed means the same with every standard library.
struct Random {
  u64 state;
  u64 next() {
    state += 0x9e3779b97f4a7c15;
    u64 z = state;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }
  u32 below(u32 bound) { return u32(next() >> 32) % bound; }
};
