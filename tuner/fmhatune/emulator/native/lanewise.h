// Makes an instruction from a function of one lane's values. The function's signature gives the operands.
#pragma once

#include "decoder.h"
#include "machine.h"

// A parameter of this type takes no operand, and receives the `mode` given to `lanewise`.
enum Mode : u32 {};

template <class T>
constexpr Type TYPE_OF =
    std::is_same_v<T, bool> ? PRED : Type{std::is_floating_point_v<T> ? Type::Float : Type::Untyped, sizeof(T) * 8};

// A value of under 32 bits lies in the low bits of its slot, and the rest may hold anything.
template <class T>
T lane_value(const Lanes* from, u32 lane) {
  if constexpr (sizeof(T) == 8)
    return bit_cast<T>(from[0][lane] | u64(from[1][lane]) << 32);
  else if constexpr (sizeof(T) == 4)
    return bit_cast<T>(from[0][lane]);
  else if constexpr (std::is_same_v<T, bool>)
    return from[0][lane] & 1;
  else
    return T(from[0][lane]);
}

template <class T>
void set_lane(Lanes* to, u32 lane, T value) {
  if constexpr (sizeof(T) == 8) {
    to[0][lane] = u32(bit_cast<u64>(value));
    to[1][lane] = bit_cast<u64>(value) >> 32;
  } else if constexpr (sizeof(T) == 4) {
    to[0][lane] = bit_cast<u32>(value);
  } else {
    to[0][lane] = value;
  }
}

// Writes a result that is undefined wherever any register that was read is.
[[gnu::noinline]] inline void put_result(Warp& warp, const Inst& inst, const Lanes* result, u32 lanes) {
  u32 undefined = 0;
  for (u32 slot : inst.reads) undefined |= warp.undefined(slot);
  for (size_t n = 0; n < inst.writes.size(); n++) warp.put(inst.writes[n], result[n], undefined, lanes);
}

template <class F, class Result, class... Args, size_t... N>
Handler lanewise_handler(std::index_sequence<N...>) {
  return [](Warp& warp, const Inst& inst, u32 lanes) {
    const Lanes* from[] = {warp.regs + inst.in[N]...};
    Lanes result[2];
#pragma GCC unroll 1
    for (u32 lane = 0; lane < WARP; lane++) set_lane<Result>(result, lane, F{}(lane_value<Args>(from[N], lane)...));
    put_result(warp, inst, result, lanes);
  };
}

template <class Arg>
void decode_lanewise_operand(Decoder& d, u32 mode) {
  if constexpr (std::is_same_v<Arg, Mode>)
    d.constant(mode);
  else
    d.source(TYPE_OF<Arg>);
}

template <class F, class Result, class... Args>
void bind_lanewise(Decoder& d, u32 mode, Result (F::*)(Args...) const) {
  d.dest(TYPE_OF<Result>);
  (decode_lanewise_operand<Args>(d, mode), ...);
  d.inst.run = lanewise_handler<F, Result, Args...>(std::index_sequence_for<Args...>{});
  d.inst.unit = Arithmetic;
}

template <class F>
bool lanewise(Decoder& d, F, u32 mode = 0) {
  bind_lanewise(d, mode, &F::operator());
  return true;
}

// The outcomes of a comparison that make it true.
enum Comparison : u32 { Less = 1, Equal = 2, Greater = 4, Unordered = 8 };

template <class T>
bool compares_true(T a, T b, u32 outcomes) {
  return outcomes & (a < b ? Less : a == b ? Equal : a > b ? Greater : Unordered);
}

template <class T>
bool decode_comparison(Decoder& d, u32 outcomes) {
  int combine = d.pick({"and", "or", "xor"});
  if (combine < 0) return lanewise(d, [](T a, T b, Mode outcomes) { return compares_true(a, b, outcomes); }, outcomes);
  // Above the outcomes go the results for none, one and both of the test and the predicate being true.
  constexpr u32 TABLES[] = {0b100, 0b110, 0b010};
  auto combined = [](T a, T b, bool c, Mode mode) -> bool { return mode >> (4 + compares_true(a, b, mode) + c) & 1; };
  return lanewise(d, combined, outcomes | TABLES[combine] << 4);
}
