// mma.sync, with which one warp multiplies matrices that it holds in registers, and movmatrix.
//
// In the manual's terms, lane t is thread t % 4 of group t / 4.
#include "half.h"
#include "lanewise.h"

namespace {

enum WarpMmaArg { Depth, InputFormat, HalfAccumulator };
enum WarpMmaInput { InputF16, InputBF16, InputTF32 };

constexpr u32 WARP_MMA_M = 16;
constexpr u32 WARP_MMA_N = 8;
constexpr u32 WARP_MMA_MOST_K = 16;

// The rows of A, or the columns of B, each with its steps of K.
struct WarpMmaOperand {
  float values[WARP_MMA_M][WARP_MMA_MOST_K];
  u32 undefined = 0;  // A bit for each row.

  // Reads a register that holds 8 rows from `first_row`, one for each group. It holds the nth 16 bytes of each row.
  void read(const Warp& warp, u32 slot, u32 format, u32 first_row, u32 n) {
    for (u32 lane = 0; lane < WARP; lane++) {
      u32 word = warp.regs[slot][lane];
      float* row = values[first_row + lane / 4];
      u32 column = 4 * n + lane % 4;
      if (format == InputTF32) {
        row[column] = bit_cast<float>(word & 0xffffe000);  // tf32 has 10 bits of mantissa.
      } else {
        row[2 * column] = from_half(word & 0xffff, format == InputBF16);
        row[2 * column + 1] = from_half(word >> 16, format == InputBF16);
      }
    }
    for (u32 lane : Bits{warp.undefined(slot)}) undefined |= 1u << (first_row + lane / 4);
  }
};

// The registers of B that each lane gives. It gives twice as many of A.
u32 b_registers(const Inst& inst) { return inst.arg[Depth] / (inst.arg[InputFormat] == InputTF32 ? 4 : 8); }

// Element e of a lane's C and D has row group + 8 (e / 2), and column 2 thread + e % 2.
void run_warp_mma(Warp& warp, const Inst& inst, u32 lanes) {
  if (lanes != ALL) fault("divergence", "it needs all 32 lanes");
  const u32* a_slots = inst.in.data();
  const u32* b_slots = a_slots + 2 * b_registers(inst);
  const u32* c_slots = b_slots + b_registers(inst);
  WarpMmaOperand a, b;
  for (u32 r = 0; r < 2 * b_registers(inst); r++) a.read(warp, a_slots[r], inst.arg[InputFormat], 8 * (r % 2), r / 2);
  for (u32 r = 0; r < b_registers(inst); r++) b.read(warp, b_slots[r], inst.arg[InputFormat], 0, r);
  bool halves = inst.arg[HalfAccumulator];
  Lanes result[4] = {};
  u32 undefined[4] = {};
  for (u32 element = 0; element < 4; element++) {
    u32 r = halves ? element / 2 : element;
    u32 shift = 16 * (element % 2);
    undefined[r] |= warp.undefined(c_slots[r]);
    for (u32 lane = 0; lane < WARP; lane++) {
      u32 row = lane / 4 + 8 * (element / 2);
      u32 column = 2 * (lane % 4) + element % 2;
      float sum = 0;
      for (u32 k = 0; k < inst.arg[Depth]; k++) sum += a.values[row][k] * b.values[column][k];
      u32 c = warp.regs[c_slots[r]][lane];
      result[r][lane] |=
          halves ? to_f16(sum + from_f16(field(c, shift, 16))) << shift : bit_cast<u32>(sum + bit_cast<float>(c));
      undefined[r] |= ((a.undefined >> row | b.undefined >> column) & 1) << lane;
    }
  }
  for (u32 r = 0; r < inst.out.size(); r++) warp.put(inst.out[r], result[r], undefined[r], ALL);
  warp.counts[MmaFlops] += 2 * WARP_MMA_M * WARP_MMA_N * inst.arg[Depth];
  warp.cluster.steps += inst.arg[Depth];
}

// Transposes an 8 x 8 matrix of 16-bit elements, of which each group holds a row.
void run_transpose(Warp& warp, const Inst& inst, u32 lanes) {
  if (lanes != ALL) fault("divergence", "it needs all 32 lanes");
  Lanes result{};
  u32 undefined = 0;
  for (u32 lane = 0; lane < WARP; lane++) {
    u32 row = lane / 4;
    for (u32 half = 0; half < 2; half++) {
      u32 column = 2 * (lane % 4) + half;
      u32 holder = 4 * column + row / 2;
      result[lane] |= field(warp.regs[inst.in[0]][holder], 16 * (row % 2), 16) << 16 * half;
      undefined |= (warp.undefined(inst.in[0]) >> holder & 1) << lane;
    }
  }
  warp.put(inst.out[0], result, undefined, ALL);
}

void decode_warp_mma_types(Decoder& d) {
  constexpr Type F16{Type::Half, 16};
  constexpr Type BF16{Type::BFloat, 16};
  Inst& inst = d.inst;
  Type result = d.type();
  if (d.take("tf32")) {
    d.need("tf32");
    inst.arg[InputFormat] = InputTF32;
  } else {
    Type a = d.type();
    Type b = d.type();
    d.require(a == b && (a == F16 || a == BF16), "this type");
    inst.arg[InputFormat] = a == BF16 ? InputBF16 : InputF16;
  }
  Type addend = d.type();
  inst.arg[HalfAccumulator] = result == F16 && inst.arg[InputFormat] == InputF16;
  d.require(addend == result && (result == F32 || inst.arg[HalfAccumulator]), "this type");
}

}  // namespace

bool decode_warp_mma(Decoder& d) {
  Inst& inst = d.inst;
  if (d.mnemonic == "movmatrix") {
    d.aligned();
    d.need("m8n8");
    d.need("trans");
    d.need("b16");
    d.dest(B32);
    d.source(B32);
    inst.unit = Arithmetic;
    inst.run = run_transpose;
    return true;
  }
  if (d.mnemonic != "mma") return false;
  d.aligned();
  d.need("row");
  d.need("col");
  int shape = d.pick({"m16n8k4", "m16n8k8", "m16n8k16"});
  d.require(shape >= 0, "this shape");
  inst.arg[Depth] = 4 << shape;
  decode_warp_mma_types(d);
  d.require(b_registers(inst) == 1 || b_registers(inst) == 2, "this shape");
  u32 accumulator_registers = inst.arg[HalfAccumulator] ? 2 : 4;
  d.require(d.dests(B32) == accumulator_registers, "this number of registers");
  for (u32 registers : {2 * b_registers(inst), b_registers(inst), accumulator_registers})
    d.require(d.sources(B32) == registers, "this number of registers");
  inst.run = run_warp_mma;
  return true;
}
