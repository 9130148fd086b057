#include "matrix.h"

#include "half.h"
#include "tensor_map.h"

namespace {

typedef float Floats8 __attribute__((vector_size(32), aligned(4), may_alias));

template <bool BFLOAT>
inline void widen_eight(float* __restrict to, const u8* __restrict from, u32 sign) {
#pragma GCC unroll 1
  for (size_t n = 0; n < 8; n++) {
    u32 bits = load<u16>(from + 2 * n) ^ sign;
    to[n] = BFLOAT ? from_bf16(bits) : from_f16(bits);
  }
}

// Reads rows of an operand, and says whether any of their bytes is unwritten. An operand is made of core matrices: 8
// pieces of 16 bytes, one swizzle width apart.
template <bool BFLOAT>
bool read_core_matrices(Matrix& matrix, Cta& cta, Access& access, const MatrixSource& source, u32 first, u32 count,
                        u32 to) {
  const u8* data = cta.memory.shared.data();
  const u8* flags = cta.memory.shared_undefined.data();
  u32 width = source.swizzle_bytes;
  u32 across = width / 16;
  u32 sign = source.negated << 15;
  u32 piece_stride = source.k_major ? matrix.row_stride : matrix.k_stride;
  u32 room = (cta.memory.shared.size() - SHARED_START) / 16 * 16;
  bool any_undefined = false;
  for (u32 row = 0; row < count; row += 8) {
    for (u32 half = 0; half < 2; half++) {
      u32 group = (first + row) / 8;
      u32 start = source.start;
      if (width == 16)
        start += group * source.stride_offset + half * source.leading_offset;
      else if (source.k_major)
        start += group * source.stride_offset + half * 16;
      else
        start += group % across * 16 + group / across * source.leading_offset + half * source.stride_offset;
      float* values = matrix.values + (to + row) * matrix.row_stride + half * 8 * matrix.k_stride;
      for (size_t piece = 0; piece < 8; piece++) {
        u32 offset = swizzled(start + piece * width, width);
        if (offset - SHARED_START >= room) cta.check_shared(offset, 16);
        access.touch(offset / 16, 0xffff);
        widen_eight<BFLOAT>(values + piece * piece_stride, data + offset, sign);
        if (!(load<u64>(flags + offset) | load<u64>(flags + offset + 8))) continue;
        any_undefined = true;
        for (u32 n = 0; n < 8; n++) {
          u32 spoiled = to + row + (source.k_major ? piece : n);
          if (load<u16>(flags + offset + 2 * n)) matrix.undefined[spoiled / 32] |= 1u << spoiled % 32;
        }
      }
    }
  }
  return any_undefined;
}

template <u32 ROW_STRIDE, u32 K_STRIDE>
void multiply_strided(float* d, u32 d_stride, const float* a, const float* b, u32 n_count, bool accumulate) {
  for (size_t n = 0; n < n_count; n += 4) {
    Floats8 sums[4][2] = {};
#pragma GCC unroll 16
    for (size_t k = 0; k < MMA_K; k++) {
      const Floats8* rows = reinterpret_cast<const Floats8*>(a + k * Matrix::K_STRIDE);
#pragma GCC unroll 4
      for (size_t j = 0; j < 4; j++) {
        float factor = b[(n + j) * ROW_STRIDE + k * K_STRIDE];
        sums[j][0] += rows[0] * factor;
        sums[j][1] += rows[1] * factor;
      }
    }
#pragma GCC unroll 4
    for (u32 j = 0; j < 4; j++) {
      Floats8* column = reinterpret_cast<Floats8*>(d + (n + j) * d_stride);
      column[0] = accumulate ? column[0] + sums[j][0] : sums[j][0];
      column[1] = accumulate ? column[1] + sums[j][1] : sums[j][1];
    }
  }
}

}  // namespace

MatrixSource::MatrixSource(u64 descriptor, u32 swizzle_bytes, bool transposed, bool bfloat, bool negated)
    : start(field(descriptor, 0, 14) * 16),
      leading_offset(field(descriptor, 16, 14) * 16),
      stride_offset(field(descriptor, 32, 14) * 16),
      swizzle_bytes(swizzle_bytes),
      k_major(!transposed),
      bfloat(bfloat),
      negated(negated) {
  if (field(descriptor, 49, 3))
    fault("unsupported", "a matrix descriptor with a base offset is not emulated: ", Hex{descriptor});
}

void Matrix::start(bool k_major) {
  row_stride = k_major ? MMA_K : 1;
  k_stride = k_major ? 1 : K_STRIDE;
  std::fill_n(undefined, std::size(undefined), 0);
}

void Matrix::read(Cta& cta, const Pending& operation, const MatrixSource& source, u32 first, u32 count, u32 to) {
  Access access(cta, cta.memory.shared_shadow, operation.clock, operation.by, Async | Read);
  auto reader = source.bfloat ? read_core_matrices<true> : read_core_matrices<false>;
  if (reader(*this, cta, access, source, first, count, to)) cta.cluster.note_undefined_read(operation.by);
}

void Matrix::make_rows_adjacent(u32 rows) {
  if (row_stride == 1) return;
  float by_row[TMEM_LANES * MMA_K];
  std::copy_n(values, rows * MMA_K, by_row);
  for (size_t row = 0; row < rows; row++)
#pragma GCC unroll 16
    for (size_t k = 0; k < MMA_K; k++) values[k * K_STRIDE + row] = by_row[row * MMA_K + k];
  row_stride = 1;
  k_stride = K_STRIDE;
}

// Products of 16-bit values are exact in f32. The 16 are summed first and then added to D, as the hardware does.
void multiply(float* d, u32 d_stride, const Matrix& a, u32 a_row, const Matrix& b, u32 b_row, u32 n_count,
              bool accumulate) {
  auto strided = b.k_stride == 1 ? multiply_strided<MMA_K, 1> : multiply_strided<1, Matrix::K_STRIDE>;
  strided(d, d_stride, a.values + a_row, b.values + b_row * b.row_stride, n_count, accumulate);
}
