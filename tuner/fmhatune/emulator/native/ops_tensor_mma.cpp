// Blackwell's MMA on 16-bit inputs, by one CTA or a pair, and the commit that signals its end.
#include "decoder.h"
#include "half.h"
#include "matrix.h"

namespace {

enum MmaArg { MmaCtaGroup, OperandInTensorMemory, MaskWords, CommitMulticasts };

// How to read A (`which` is 0) or B (1), from its matrix descriptor and the instruction descriptor.
MatrixSource tensor_mma_source(u64 descriptor, u32 instruction, u32 which) {
  constexpr u32 SWIZZLES[] = {16, 0, 128, 0, 64, 0, 32, 0};
  u32 mode = descriptor >> 61;
  if (mode == 1 || field(descriptor, 52, 1))
    fault("unsupported", "the mode of the matrix descriptor ", Hex{descriptor}, " is not emulated");
  if (!SWIZZLES[mode] || field(descriptor, 46, 3) != 1 || field(descriptor, 53, 8))
    fault("invalid", Hex{descriptor}, " is not a matrix descriptor");
  return {descriptor, SWIZZLES[mode], bool(field(instruction, 15 + which, 1)),
          field(instruction, 7 + 3 * which, 3) == 1, bool(field(instruction, 13 + which, 1))};
}

// One tcgen05.mma. It is checked and counted when it is made, and does its work when it is called.
class TensorMma {
 public:
  TensorMma(Warp& warp, const Inst& inst, u32 lane, u32 instruction, u64 b_descriptor)
      : cta_count(inst.arg[MmaCtaGroup]),
        m(field(instruction, 24, 5) * 16 / cta_count),
        n(field(instruction, 17, 6) * 8),
        a_in_tensor_memory(inst.arg[OperandInTensorMemory]),
        accumulate(warp.regs[inst.in.back()][lane] & 1),
        d_address(warp.address(inst.address[0], lane)),
        a_address(a_in_tensor_memory ? warp.address(inst.address[1], lane) : 0),
        a_source(tensor_mma_source(a_in_tensor_memory ? b_descriptor : warp.wide(inst.in[0], lane), instruction, 0)),
        b_source(tensor_mma_source(b_descriptor, instruction, 1)) {
    ctas[0] = &warp.cta;
    ctas[1] = &warp.cta;
    if (cta_count == 2) ctas[~warp.cta.rank & 1] = &warp.cta.peer();
    validate(instruction);
    for (u32 rank = 0; rank < cta_count; rank++) {
      ctas[rank]->check_tensor(d_address & 0xffff, columns());
      if (a_in_tensor_memory) ctas[rank]->check_tensor(a_address & 0xffff, MMA_K / 2);
    }
    warp.counts[MmaFlops] += 2 * m * cta_count * n * MMA_K;
    warp.counts[SharedBytes] += (n + (a_in_tensor_memory ? 0 : m * cta_count)) * MMA_K * 2;
    warp.cluster.steps += m * cta_count * n / 64;
  }

  void operator()(const Pending& operation) const {
    Matrix a, b;
    b.start(b_source.k_major);
    for (u32 rank = 0; rank < cta_count; rank++)
      b.read(*ctas[rank], operation, b_source, 0, n / cta_count, rank * n / cta_count);
    for (u32 rank = 0; rank < cta_count; rank++) {
      Cta& cta = *ctas[rank];
      a.start(!a_in_tensor_memory && a_source.k_major);
      if (a_in_tensor_memory) {
        read_a(cta, operation, a);
      } else {
        a.read(cta, operation, a_source, 0, m, 0);
        a.make_rows_adjacent(m);
      }
      write_d(cta, operation, a, b);
    }
  }

 private:
  Cta* ctas[2];
  u32 cta_count, m, n;  // `m` is one CTA's share.
  bool a_in_tensor_memory, accumulate;
  u32 d_address, a_address;
  MatrixSource a_source, b_source;

  // In a pair with 64 rows each, lanes 0 to 63 hold the first half of D's columns and the other lanes the second.
  bool folded() const { return cta_count == 2 && m == 64; }
  // One CTA's 64 rows take 16 lanes of each quarter.
  bool spread() const { return cta_count == 1 && m == 64; }
  u32 columns() const { return folded() ? n / 2 : n; }
  u32 lane_of(u32 row) const { return spread() ? row * 2 + (d_address >> 16) : row; }

  void validate(u32 instruction) const {
    u32 a_type = field(instruction, 7, 3);
    u32 b_type = field(instruction, 10, 3);
    u32 d_type = field(instruction, 4, 2);
    if (field(instruction, 2, 1) || !d_type || (folded() && a_in_tensor_memory)) {
      fault("unsupported", "the instruction descriptor ", Hex{instruction},
            " asks for sparsity, an f16 result or a layout that is not emulated");
    }
    constexpr u32 RESERVED = 1 << 3 | 1 << 6 | 1 << 23 | 1 << 29;
    if (instruction & RESERVED || d_type != 1 || a_type > 1 || a_type != b_type ||
        (a_in_tensor_memory && !a_source.k_major)) {
      fault("invalid", Hex{instruction}, " is not an instruction descriptor for this MMA");
    }
    if ((m != 64 && m != 128) || !n || n > MOST_MMA_N || n % (8 * cta_count))
      fault("invalid", "an MMA by ", cta_count, " CTAs cannot have M = ", m * cta_count, " and N = ", n);
    u32 lane = d_address >> 16;
    if ((lane && !(spread() && lane == 16)) || (a_in_tensor_memory && a_address >> 16 != lane)) {
      fault("bounds", "an MMA of this shape cannot have D at tensor memory lane ", lane,
            a_in_tensor_memory ? cat(" and A at ", a_address >> 16) : "");
    }
  }

  // Reads A from tensor memory, where a column holds two steps of K, the even one in its low half.
  void read_a(Cta& cta, const Pending& operation, Matrix& a) const {
    CtaMemory& memory = cta.memory;
    Access access(cta, memory.tensor_shadow, operation.tensor_clock(), operation.by, Read);
    u32 signs = a_source.negated ? 0x80008000 : 0;
    u32 any_undefined = 0;
    for (u32 pair = 0; pair < MMA_K / 2; pair++) {
      for (u32 row = 0; row < m; row += 16) {
        u32 cell = ((a_address & 0xffff) + pair) * 4 + lane_of(row) / WARP;
        u32 first = lane_of(row) % WARP;
        if (spread() || !first) access.touch(cell, spread() ? 0xffffu << first : ALL);
        const u32* words = memory.tensor[cell].v + first;
        float* even = a.values + 2 * pair * Matrix::K_STRIDE + row;
        float* odd = even + Matrix::K_STRIDE;
        for (u32 lane = 0; lane < 16; lane++) {
          u32 word = words[lane] ^ signs;
          even[lane] = a_source.bfloat ? from_bf16(word) : from_f16(word);
          odd[lane] = a_source.bfloat ? from_bf16(word >> 16) : from_f16(word >> 16);
        }
        u32 undefined_rows = field(memory.tensor_undefined[cell], first, 16);
        a.undefined[row / 32] |= undefined_rows << row % 32;
        any_undefined |= undefined_rows;
      }
    }
    if (any_undefined) cta.cluster.note_undefined_read(operation.by);
  }

  void write_d(Cta& cta, const Pending& operation, const Matrix& a, const Matrix& b) const {
    CtaMemory& memory = cta.memory;
    Access access(cta, memory.tensor_shadow, operation.tensor_clock(), operation.by, Write);
    u32 first_cell = (d_address & 0xffff) * 4;
    u32 height = spread() ? 16 : WARP;
    u32 shift = d_address >> 16;
    u32 mask = low_bits(height) << shift;
    u32 inherited = 0;
    for (u32 quarter = 0; quarter < 4; quarter++) {
      u32 a_row = quarter * height % m;
      u32 b_row = folded() ? quarter / 2 * columns() : 0;
      u32 undefined_rows = field(a.undefined[a_row / 32], a_row % 32, height) << shift;
      for (u32 column = 0; column < columns(); column++) {
        u32 cell = first_cell + column * 4 + quarter;
        u32& undefined = memory.tensor_undefined[cell];
        access.touch(cell, mask);
        if (!accumulate) undefined &= ~mask;
        inherited |= undefined & mask;
        undefined |= b.row_undefined(b_row + column) ? mask : undefined_rows;
      }
      float* d = reinterpret_cast<float*>(memory.tensor[first_cell + quarter].v + shift);
      for (u32 row = 0; row < height; row += 16)
        multiply(d + row, TMEM_LANES, a, a_row + row, b, b_row, columns(), accumulate);
    }
    if (inherited) cta.cluster.note_undefined_read(operation.by);
  }
};

void run_tensor_mma(Warp& warp, const Inst& inst, u32 lanes) {
  warp.cluster.use_cta_group(inst.arg[MmaCtaGroup]);
  u32 b_operand = !inst.arg[OperandInTensorMemory];
  for (u32 lane : Bits{lanes}) {
    for (u32 word = 0; word < inst.arg[MaskWords]; word++)
      if (warp.regs[inst.in[b_operand + 2 + word]][lane])
        fault("unsupported", "disabling output lanes is not emulated");
    TensorMma mma(warp, inst, lane, warp.regs[inst.in[b_operand + 1]][lane], warp.wide(inst.in[b_operand], lane));
    warp.issue(warp.tensor_mmas[lane], inst, mma);
  }
}

void run_tensor_commit(Warp& warp, const Inst& inst, u32 lanes) {
  Cluster& cluster = warp.cluster;
  cluster.use_cta_group(inst.arg[MmaCtaGroup]);
  for (u32 lane : Bits{lanes}) {
    // With no state space, compilers give a shared address all the same.
    SharedPlace place =
        warp.cta.locate(inst.address[0].wide ? inst.space : Space::Cluster, warp.address(inst.address[0], lane), 8, 8);
    u32 targets = inst.arg[CommitMulticasts] ? warp.regs[inst.in[0]][lane] & 0xffff : 1u << place.cta->rank;
    if (!targets || targets >> cluster.ctas.size())
      fault("bounds", "the multicast mask ", Hex{targets}, " does not fit the cluster");
    warp.issue(warp.tensor_mmas[lane], inst, [=, &cluster](const Pending& operation) {
      for (u32 rank : Bits{targets}) arrive_after({&cluster.ctas[rank], place.offset}, operation);
    });
  }
}

}  // namespace

void decode_tensor_mma(Decoder& d) {
  Inst& inst = d.inst;
  inst.arg[MmaCtaGroup] = d.cta_group();
  d.require(inst.arg[MmaCtaGroup]);
  d.need("kind::f16");
  inst.address[0] = d.address();
  inst.arg[OperandInTensorMemory] = d.peek().kind == Operand::Address;
  if (inst.arg[OperandInTensorMemory])
    inst.address[1] = d.address();
  else
    d.source(B64);
  d.source(B64);
  d.source(B32);
  if (d.peek().kind == Operand::List) inst.arg[MaskWords] = d.sources(B32);
  d.source(PRED);
  d.take("collector::a::discard");  // The default.
  inst.run = run_tensor_mma;
}

void decode_tensor_commit(Decoder& d) {
  Inst& inst = d.inst;
  inst.arg[MmaCtaGroup] = d.cta_group();
  d.require(inst.arg[MmaCtaGroup]);
  d.need("mbarrier::arrive::one");
  d.need("b64");
  inst.space = d.take("shared::cluster") ? Space::Cluster : Space::Generic;
  inst.address[0] = d.address();
  inst.arg[CommitMulticasts] = d.take("multicast::cluster");
  if (inst.arg[CommitMulticasts]) d.source(B16);
  inst.run = run_tensor_commit;
  inst.yields = true;
}
