// What both generations of tensor core share: operands in shared memory, and the product itself.
#pragma once

#include "machine.h"

constexpr u32 MMA_K = 16;
constexpr u32 MOST_MMA_N = 256;

// How to read an operand from shared memory.
struct MatrixSource {
  u32 start, leading_offset, stride_offset, swizzle_bytes;
  bool k_major, bfloat, negated;

  // The fields that lie alike in wgmma's and tcgen05's descriptors.
  MatrixSource(u64 descriptor, u32 swizzle_bytes, bool transposed, bool bfloat, bool negated);
};

// Rows of an operand by 16 steps of K, as floats.
struct Matrix {
  static constexpr u32 K_STRIDE = MOST_MMA_N + 16;  // When rows are adjacent. The padding spreads them over the cache.
  alignas(32) float values[K_STRIDE * MMA_K];
  u32 row_stride, k_stride;
  u32 undefined[MOST_MMA_N / 32];  // A bit for each row.

  void start(bool k_major);
  // Fills `count` rows from `to`, with the operand's from `first`. All three are multiples of 8.
  void read(Cta& cta, const Pending& operation, const MatrixSource& source, u32 first, u32 count, u32 to);
  void make_rows_adjacent(u32 rows);
  bool row_undefined(u32 row) const { return undefined[row / 32] >> row % 32 & 1; }
};

// d[n * d_stride + m] (+)= sum over k of a(a_row + m, k) * b(b_row + n, k), for m < 16. The rows of `a` are adjacent.
void multiply(float* d, u32 d_stride, const Matrix& a, u32 a_row, const Matrix& b, u32 b_row, u32 n_count,
              bool accumulate);
