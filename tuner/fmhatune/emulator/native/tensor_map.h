// A tiled tensor map, as the DSL's host code packs it. The layout is undocumented; the tests hold it to the pinned DSL.
#pragma once

#include "program.h"

struct TensorMap {
  static constexpr u32 BYTES = 128;
  // What tensormap.replace can change.
  enum Field {
    Address,
    Stride,
    Box,
    Size,
    ElementStride,
    RankLessOne,
    ElementType,
    Interleave,
    Swizzle,
    Atomicity,
    Fill
  };

  u64 address, strides[5], sizes[5];  // Strides are in bytes.
  u32 box[5], rank;
  u32 element_type;  // As tensormap.replace numbers it.
  u32 element_bytes;
  u32 swizzle_bytes;  // 16 if there is no swizzle.

  explicit TensorMap(const u8* packed);
  u32 row_bytes() const { return box[0] * element_bytes; }
  u32 rows() const { return box[1] * box[2] * box[3] * box[4]; }
  u32 box_bytes() const { return rows() * row_bytes(); }

  static bool is_wide(Field which) { return which == Address || which == Stride; }
  // Changes one field of a packed map. The strides are numbered from the second dimension's.
  static void replace(u8* packed, Field which, u32 axis, u64 value);
};

// The tensor map that a copy names, in the parameters or in global memory.
TensorMap read_tensor_map(Warp& warp, const Inst& inst, u64 address);

// Swizzling exchanges the 16-byte pieces of each 128 bytes, by the address's bits from 7 up.
inline u32 swizzled(u32 offset, u32 swizzle_bytes) { return offset ^ (offset >> 3 & (swizzle_bytes - 16)); }
