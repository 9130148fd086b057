// Reads and changes the fields of a packed tensor map. tensor_map.py packs whole ones.
#include "tensor_map.h"

namespace {

// A field's place: `count` bits from bit `first` of the 32-bit word at `byte`.
struct MapBits {
  u32 byte, first, count;

  u32 get(const u8* packed) const { return field(load<u32>(packed + byte), first, count); }

  void set(u8* packed, u64 value) const {
    u32 word = load<u32>(packed + byte) & ~(low_bits(count) << first);
    word |= (u32(value) & low_bits(count)) << first;
    memcpy(packed + byte, &word, 4);
  }
};

constexpr MapBits MAP_FLAGS{8, 0, 32};
constexpr MapBits MAP_RANK{8, 4, 3};
constexpr MapBits MAP_TYPE{8, 7, 4};
constexpr MapBits MAP_SWIZZLE{8, 13, 2};
constexpr MapBits MAP_ELEMENT_STRIDES{52, 0, 24};
// These features are not emulated. Their places need only be ones that make a copy with the map unsupported.
constexpr MapBits MAP_INTERLEAVE{8, 11, 2};
constexpr MapBits MAP_FILL{8, 15, 1};
constexpr MapBits MAP_ATOMICITY{8, 19, 2};
MapBits element_stride_bits(u32 axis) { return {52, 3 * axis, 3}; }

// Sizes are stored less one. Strides are in units of 16 bytes, and have four more bits in a word of their own.
MapBits size_bits(u32 axis) { return {32 + 4 * axis, 0, 32}; }
MapBits box_bits(u32 axis) { return {(55 + axis) / 4 * 4, (55 + axis) % 4 * 8, 8}; }
MapBits low_stride_bits(u32 stride) { return {12 + 4 * stride, 0, 32}; }
MapBits high_stride_bits(u32 stride) { return {28, 4 * stride, 4}; }

}  // namespace

TensorMap::TensorMap(const u8* packed)
    : address(load<u64>(packed)),
      rank(MAP_RANK.get(packed) + 1),
      element_type(MAP_TYPE.get(packed)),
      swizzle_bytes(16 << MAP_SWIZZLE.get(packed)) {
  // By element type: u8, u16, u32, s32, u64, s64, f16, f32, f32 flushed, f64, bf16.
  constexpr u32 ELEMENT_BYTES[] = {1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2};
  // The DSL always sets bit 1, and bit 21 for larger tensors. Bits 17 and 18 choose the L2 promotion.
  constexpr u32 KNOWN_FLAGS = 1 << 1 | 0x7 << 4 | 0xf << 7 | 0x3 << 13 | 0x3 << 17 | 1 << 21;
  u32 flags = MAP_FLAGS.get(packed);
  u32 element_strides = MAP_ELEMENT_STRIDES.get(packed);
  if (rank > 5) fault("invalid", "the tensor map has ", rank, " dimensions");
  if (flags & ~KNOWN_FLAGS || element_type >= std::size(ELEMENT_BYTES) || element_strides) {
    fault("unsupported", "a tensor map with the flags ", Hex{flags}, " and element strides ", Hex{element_strides},
          " is not emulated");
  }
  element_bytes = ELEMENT_BYTES[element_type];
  strides[0] = element_bytes;
  for (u32 n = 0; n < 4; n++)
    strides[n + 1] = (low_stride_bits(n).get(packed) | u64(high_stride_bits(n).get(packed)) << 32) * 16;
  u64 bytes = element_bytes;
  for (u32 axis = 0; axis < 5; axis++) {
    sizes[axis] = axis < rank ? size_bits(axis).get(packed) + 1ull : 1;
    box[axis] = axis < rank ? box_bits(axis).get(packed) + 1 : 1;
    bytes *= box[axis];
  }
  if (bytes > 1 << 20) fault("bounds", "the tensor map's box of ", bytes, " bytes is larger than shared memory");
  if (address % 16) fault("misaligned", "the tensor map's address ", Hex{address}, " is not aligned to 16 bytes");
  if (row_bytes() % 16 || (swizzle_bytes > 16 && row_bytes() > swizzle_bytes))
    fault("invalid", "the tensor map's box has rows of ", row_bytes(), " bytes, with a swizzle of ", swizzle_bytes);
  if (swizzle_bytes > 16 && row_bytes() < swizzle_bytes)
    fault("unsupported", "a box narrower than its swizzle is not emulated");
}

void TensorMap::replace(u8* packed, Field which, u32 axis, u64 value) {
  auto require_range = [value](u64 least, u64 most) {
    if (value < least || value > most)
      fault("invalid", "this field of a tensor map must be from ", least, " to ", most, ", not ", value);
  };
  switch (which) {
    case Address: memcpy(packed, &value, sizeof value); return;
    case Stride:
      require_range(0, (1ull << 40) - 1);
      if (value % 16) fault("misaligned", "a tensor map's stride of ", value, " bytes is not a multiple of 16");
      low_stride_bits(axis).set(packed, value / 16);
      return high_stride_bits(axis).set(packed, value / 16 >> 32);
    case Box: require_range(1, 256); return box_bits(axis).set(packed, value - 1);
    case Size: return size_bits(axis).set(packed, value - 1);
    case ElementStride: require_range(1, 8); return element_stride_bits(axis).set(packed, value - 1);
    case RankLessOne: require_range(0, 4); return MAP_RANK.set(packed, value);
    case ElementType: require_range(0, 15); return MAP_TYPE.set(packed, value);
    case Interleave: require_range(0, 2); return MAP_INTERLEAVE.set(packed, value);
    case Swizzle: require_range(0, 3); return MAP_SWIZZLE.set(packed, value);
    case Atomicity: require_range(0, 3); return MAP_ATOMICITY.set(packed, value);
    case Fill: require_range(0, 1); return MAP_FILL.set(packed, value);
  }
}
