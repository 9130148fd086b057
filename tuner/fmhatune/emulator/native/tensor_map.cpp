#include "tensor_map.h"

TensorMap::TensorMap(const u8* packed) : address(load<u64>(packed)) {
  // By type code: u8, u16, u32, s32, u64, s64, f16, f32, f32 flushed, f64, bf16.
  constexpr u32 ELEMENT_BYTES[] = {1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2};
  // Bit 1 is always set, bit 21 is set for larger tensors, and bits 17 and 18 choose the L2 promotion.
  constexpr u32 KNOWN_FLAGS = 1 << 1 | 0x7 << 4 | 0xf << 7 | 0x3 << 13 | 0x3 << 17 | 1 << 21;
  u32 flags = load<u32>(packed + 8);
  u32 type = field(flags, 7, 4);
  u32 high_nibbles = load<u32>(packed + 28);
  rank = field(flags, 4, 3) + 1;
  if (rank > 5) fault("invalid", "the tensor map has ", rank, " dimensions");
  if (flags & ~KNOWN_FLAGS || type >= std::size(ELEMENT_BYTES) || field(load<u32>(packed + 52), 0, 24)) {
    fault("unsupported", "a tensor map with the flags ", Hex{flags}, " and element strides ",
          Hex{field(load<u32>(packed + 52), 0, 24)}, " is not emulated");
  }
  element_bytes = ELEMENT_BYTES[type];
  strides[0] = element_bytes;
  swizzle_bytes = 16 << field(flags, 13, 2);
  u64 bytes = element_bytes;
  for (u32 axis = 0; axis < 5; axis++) {
    if (axis)
      strides[axis] = (load<u32>(packed + 8 + 4 * axis) | u64(field(high_nibbles, 4 * (axis - 1), 4)) << 32) * 16;
    sizes[axis] = axis < rank ? load<u32>(packed + 32 + 4 * axis) + 1ull : 1;
    box[axis] = axis < rank ? packed[55 + axis] + 1 : 1;
    bytes *= box[axis];
  }
  if (bytes > 1 << 20) fault("bounds", "the tensor map's box of ", bytes, " bytes is larger than shared memory");
  if (address % 16) fault("misaligned", "the tensor map's address ", Hex{address}, " is not aligned to 16 bytes");
  if (row_bytes() % 16 || (swizzle_bytes > 16 && row_bytes() > swizzle_bytes))
    fault("invalid", "the tensor map's box has rows of ", row_bytes(), " bytes, with a swizzle of ", swizzle_bytes);
  if (swizzle_bytes > 16 && row_bytes() < swizzle_bytes)
    fault("unsupported", "a box narrower than its swizzle is not emulated");
}
