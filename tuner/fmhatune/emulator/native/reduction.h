// The operations with which atom, red and cp.reduce.async.bulk combine a value with one in memory.
#pragma once

#include "decoder.h"
#include "global_shadow.h"
#include "half.h"

struct Reducer {
  enum Operation { Add, Min, Max, And, Or, Xor, Exchange, Increment, Decrement, CompareAndSwap } operation;
  Type type;
  // Takes the modifier that names the operation. The caller gives the type, which a tensor map may hold.
  static Operation decode_operation(Decoder& d) {
    int operation = d.pick({"add", "min", "max", "and", "or", "xor", "exch", "inc", "dec", "cas"});
    d.require(operation >= 0);
    return Operation(operation);
  }

  static Reducer decode(Decoder& d) {
    Operation operation = decode_operation(d);
    Reducer reducer{operation, d.type()};
    if (reducer.type.kind == Type::Half || reducer.type.kind == Type::BFloat) d.take("noftz");
    d.require(reducer.is_defined(), "this type");
    return reducer;
  }

  bool is_reduction() const { return operation != Exchange && operation != CompareAndSwap; }
  bool is_float_sum() const { return operation == Add && !type.integer(); }
  int touch() const { return Stores | Coherent | (is_float_sum() ? FloatSum : 0); }  // Of global memory.
  u32 bytes() const { return type.bits / 8; }

  bool is_defined() const {
    if (type.integer()) return type.bits == 32 || type.bits == 64;
    if (type.kind == Type::Float) return operation == Add && type.count == 1;
    return type != PRED && operation <= Max;
  }

  // Updates one element in memory, and gives what it held. Only a compare-and-swap has a `replacement`.
  u64 apply(u8* memory, u64 value, u64 replacement = 0) const {
    u64 old = 0;
    memcpy(&old, memory, bytes());
    u64 updated = type.integer() ? on_integers(old, value, replacement) : on_floats(old, value);
    memcpy(memory, &updated, bytes());
    return old;
  }

  void apply_to_array(u8* memory, const u8* values, u32 size) const {
    for (u32 offset = 0; offset < size; offset += bytes()) {
      u64 value = 0;
      memcpy(&value, values + offset, bytes());
      apply(memory + offset, value);
    }
  }

 private:
  u64 on_integers(u64 old, u64 value, u64 replacement) const {
    u64 bias = type.kind == Type::Signed ? 1ull << (type.bits - 1) : 0;  // Makes signed order unsigned.
    switch (operation) {
      case Add: return old + value;
      case Min: return (old ^ bias) < (value ^ bias) ? old : value;
      case Max: return (old ^ bias) > (value ^ bias) ? old : value;
      case And: return old & value;
      case Or: return old | value;
      case Xor: return old ^ value;
      case Exchange: return value;
      case Increment: return old >= value ? 0 : old + 1;
      case Decrement: return !old || old > value ? value : old - 1;
      default: return old == value ? replacement : old;
    }
  }

  u64 on_floats(u64 old, u64 value) const {
    if (type == F32) {
      float a = bit_cast<float>(u32(old));
      float b = bit_cast<float>(u32(value));
      return bit_cast<u32>(flushed(flushed(a) + flushed(b)));
    }
    if (type.kind == Type::Float) return bit_cast<u64>(bit_cast<double>(old) + bit_cast<double>(value));
    bool bfloat = type.kind == Type::BFloat;
    u64 packed = 0;
    for (u32 shift = 0; shift < type.bits; shift += 16) {
      float a = from_half(field(old, shift, 16), bfloat);
      float b = from_half(field(value, shift, 16), bfloat);
      float result = operation == Add ? a + b : operation == Min ? smaller(a, b) : larger(a, b);
      packed |= to_half(result, bfloat) << shift;
    }
    return packed;
  }
};

// An instruction keeps its reducer in one of its arguments.
inline u32 pack_reducer(const Reducer& reducer) {
  return reducer.operation | reducer.type.kind << 4 | reducer.type.bits << 8 | reducer.type.count << 16;
}

inline Reducer unpack_reducer(u32 packed) {
  Type type{Type::Kind(field(packed, 4, 4)), field(packed, 8, 8), field(packed, 16, 4)};
  return {Reducer::Operation(field(packed, 0, 4)), type};
}
