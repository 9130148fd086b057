// A tiled tensor map, as the DSL's host code packs it. The layout is undocumented; the tests hold it to the pinned DSL.
#pragma once

#include "base.h"

struct TensorMap {
  static constexpr u32 BYTES = 128;
  u64 address, strides[5], sizes[5];  // Strides are in bytes.
  u32 box[5], rank, element_bytes;
  u32 swizzle_bytes;  // 16 if there is no swizzle.

  explicit TensorMap(const u8* packed);
  u32 row_bytes() const { return box[0] * element_bytes; }
  u32 rows() const { return box[1] * box[2] * box[3] * box[4]; }
  u32 box_bytes() const { return rows() * row_bytes(); }
};

// Swizzling exchanges the 16-byte pieces of each 128 bytes, by the address's bits from 7 up.
inline u32 swizzled(u32 offset, u32 swizzle_bytes) { return offset ^ (offset >> 3 & (swizzle_bytes - 16)); }
