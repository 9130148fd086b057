// Hopper's warpgroup MMA. Each warp computes its own 16 rows.
#include "decoder.h"
#include "half.h"
#include "matrix.h"

namespace {

enum WgmmaArg { Columns, InputsAreBFloat, FragmentsInRegisters, Negations, Transpositions };

enum WgmmaWaitArg { RecentGroups };

// A warp's 16 x 16 of A, when it comes from registers.
struct Fragments {
  Lanes values[4];
  u32 undefined[4];
};

MatrixSource wgmma_source(Warp& warp, const Inst& inst, u32 slot, u32 which) {
  u64 descriptor = warp.uniform(slot, ALL) | u64(warp.uniform(slot + 1, ALL)) << 32;
  constexpr u32 SWIZZLES[] = {16, 128, 64, 32};
  return {descriptor, SWIZZLES[descriptor >> 62], bool(inst.arg[Transpositions] >> which & 1),
          bool(inst.arg[InputsAreBFloat]), bool(inst.arg[Negations] >> which & 1)};
}

// Reads A from registers. Lane t of register r has row t / 4 + 8 (r % 2), and steps 2 (t % 4) + 8 (r / 2) and the next.
void unpack_fragments(Matrix& a, const Fragments& fragments, const Inst& inst) {
  a.start(false);
  u32 signs = inst.arg[Negations] & 1 ? 0x80008000 : 0;
  for (u32 r = 0; r < 4; r++) {
    for (u32 half = 0; half < 2; half++) {
      float values[WARP];
      for (u32 lane = 0; lane < WARP; lane++) {
        u32 bits = (fragments.values[r][lane] ^ signs) >> 16 * half & 0xffff;
        values[lane] = inst.arg[InputsAreBFloat] ? from_bf16(bits) : from_f16(bits);
      }
      float* to = a.values + (8 * (r / 2) + half) * Matrix::K_STRIDE + 8 * (r % 2);
      for (size_t row = 0; row < 8; row++)
#pragma GCC unroll 4
        for (size_t pair = 0; pair < 4; pair++) to[2 * pair * Matrix::K_STRIDE + row] = values[4 * row + pair];
    }
    for (u32 lane : Bits{fragments.undefined[r]}) a.undefined[0] |= 1u << (lane / 4 + 8 * (r % 2));
  }
}

// Adds A x B to the accumulator, where lane t of register r has row t / 4 + 8 (r / 2 % 2) and column 8 (r / 4) + 2 (t %
// 4) + r % 2.
void accumulate_product(Warp& warp, const Inst& inst, const Matrix& a, const Matrix& b, bool accumulate) {
  alignas(32) float product[MOST_MMA_N * 16];
  multiply(product, 16, a, 0, b, 0, inst.arg[Columns], false);
  bool any_undefined =
      a.undefined[0] || std::any_of(std::begin(b.undefined), std::end(b.undefined), [](u32 rows) { return rows; });
  for (u32 r = 0; r < inst.out.size(); r++) {
    u32 row = 8 * (r / 2 % 2);
    u32 column = 8 * (r / 4) + r % 2;
    const float* from = product + column * 16 + row;
    float values[WARP];
#pragma GCC unroll 1
    for (size_t n = 0; n < 8; n++)
#pragma GCC unroll 4
      for (size_t pair = 0; pair < 4; pair++) values[4 * n + pair] = from[32 * pair + n];
    Lanes& to = warp.regs[inst.out[r]];
    u32 kept = -u32(accumulate);
    for (size_t lane = 0; lane < WARP; lane++)
      to[lane] = bit_cast<u32>(values[lane] + bit_cast<float>(to[lane] & kept));
    u32& undefined = warp.marks[inst.out[r]].undefined;
    if (!accumulate) undefined = 0;
    if (any_undefined)
      for (u32 lane = 0; lane < WARP; lane++)
        undefined |= (a.row_undefined(row + lane / 4) | b.row_undefined(column + 2 * (lane % 4))) << lane;
  }
}

// Marks the registers as the operation's, and checks that a wgmma.fence follows their last ordinary use.
void claim_registers(Warp& warp, const Inst& inst, u32 number) {
  u32 last_access = 0;
  for (u32 slot : inst.out) {
    last_access = std::max(last_access, warp.marks[slot].last_access);
    warp.marks[slot].written_by = number;
  }
  for (u32 n = 0; n < 4 * inst.arg[FragmentsInRegisters]; n++) {
    last_access = std::max(last_access, warp.marks[inst.in[n]].last_access);
    warp.marks[inst.in[n]].read_by = number;
  }
  Cluster& cluster = warp.cluster;
  if ((!warp.wgmma_fences || last_access > warp.wgmma_fences) && cluster.launch.is_new(&inst, nullptr)) {
    warp.report("race", inst, "no wgmma.fence follows the last use of its registers");
  }
}

void run_wgmma(Warp& warp, const Inst& inst, u32 lanes) {
  if (lanes != ALL) fault("divergence", "it needs all 32 lanes");
  bool in_registers = inst.arg[FragmentsInRegisters];
  u32 columns = inst.arg[Columns];
  u32 b_operand = in_registers ? 4 : 1;
  MatrixSource b_source = wgmma_source(warp, inst, inst.in[b_operand], 1);
  MatrixSource a_source = in_registers ? b_source : wgmma_source(warp, inst, inst.in[0], 0);
  bool accumulate = warp.uniform(inst.in[b_operand + 1], ALL) & 1;
  Fragments fragments{};
  for (u32 r = 0; r < 4 * in_registers; r++) {
    fragments.values[r] = warp.regs[inst.in[r]];
    fragments.undefined[r] = warp.undefined(inst.in[r]);
  }
  warp.counts[MmaFlops] += 2 * 16 * columns * MMA_K;
  u32 rows_read = columns / 4 + (in_registers ? 0 : 16);  // The four warps share one read of B.
  warp.counts[SharedBytes] += rows_read * MMA_K * 2;
  warp.cluster.steps += columns / 2;
  claim_registers(warp, inst, warp.results.issued + 1);
  warp.issue(warp.results, inst, [=, &warp, &inst](const Pending& operation) {
    Matrix a, b;
    if (in_registers) {
      unpack_fragments(a, fragments, inst);
    } else {
      a.start(a_source.k_major);
      a.read(warp.cta, operation, a_source, warp.index % 4 * 16, 16, 0);
      a.make_rows_adjacent(16);
    }
    b.start(b_source.k_major);
    b.read(warp.cta, operation, b_source, 0, columns, 0);
    accumulate_product(warp, inst, a, b, accumulate);
  });
}

void decode_wgmma_mma(Decoder& d) {
  Inst& inst = d.inst;
  string shape(d.take_prefixed("m64n"));
  u32 columns = shape.size() <= 6 ? atoi(shape.c_str()) : 0;
  d.require(shape == cat(columns, "k16") && columns && columns % 8 == 0 && columns <= MOST_MMA_N, "this shape");
  Type result = d.type();
  Type a = d.type();
  Type b = d.type();
  d.require(result == F32 && a == b && a.bits == 16 && !a.integer(), "this type");
  if (d.dests(B32) != columns / 2) d.malformed(cat("the accumulator of this shape has ", columns / 2, " registers"));
  bool in_registers = d.peek().kind == Operand::List;
  if (in_registers)
    d.require(d.sources(B32) == 4);
  else
    d.source(B64);
  d.source(B64);
  d.source(PRED);
  for (u32 which = 0; which < 2; which++) {
    i64 scale = d.immediate();
    d.require(scale == 1 || scale == -1, "this scale");
    inst.arg[Negations] |= (scale < 0) << which;
  }
  for (u32 which = in_registers; which < 2; which++) inst.arg[Transpositions] |= (d.immediate() != 0) << which;
  inst.arg[Columns] = columns;
  inst.arg[InputsAreBFloat] = a.kind == Type::BFloat;
  inst.arg[FragmentsInRegisters] = in_registers;
  inst.is_wgmma = true;
  d.program.has_wgmma = true;
  inst.run = run_wgmma;
}

}  // namespace

bool decode_wgmma(Decoder& d) {
  if (d.mnemonic != "wgmma") return false;
  Inst& inst = d.inst;
  d.aligned();
  if (d.take("fence")) {
    inst.run = [](Warp& warp, const Inst&, u32) { warp.wgmma_fences++; };
  } else if (d.take("commit_group")) {
    inst.run = [](Warp& warp, const Inst&, u32) { warp.wgmma_groups.commit(warp.results.issued); };
    inst.yields = true;
  } else if (d.take("wait_group")) {
    i64 recent = d.immediate();
    d.require(recent >= 0 && recent < Groups::KEPT, "this many groups");
    inst.arg[RecentGroups] = recent;
    inst.run = [](Warp& warp, const Inst& inst, u32) {
      warp.await_results(warp.wgmma_groups.all_but(inst.arg[RecentGroups]));
    };
  } else {
    d.need("mma_async");
    decode_wgmma_mma(d);
  }
  return true;
}
