// A kernel decoded for running: each instruction is a function and the register slots that it works on.
#pragma once

#include "syntax.h"

struct Warp;
struct Inst;
using Handler = void (*)(Warp&, const Inst&, u32 lanes);

// What a warp's work is counted in. outcome.py names these in the same order.
enum Unit : u8 {
  Instructions,
  Moves,
  MmaFlops,
  Exp,
  Special,
  Arithmetic,
  SharedBytes,
  BankConflicts,
  GlobalBytes,
  TensorBytes,
  UNITS
};

// Shared addresses are as on the hardware: the CTA's rank above bit 24, and the first KB reserved.
constexpr u32 RANK_SHIFT = 24;
constexpr u32 SHARED_START = 1024;

struct AddressOperand {
  u32 slot = 0;
  bool wide = false;
  i64 offset = 0;
};

// An instruction's part in multiplications and additions that may be fused. See fusion.cpp.
struct Fusion {
  enum Role : u8 { None, Multiply, Add, Subtract, Negate, Move } role = None;
  u8 format = 0;  // Only instructions of one element type and one treatment of subnormals are fused.
  // For each slot of a multiplication's result: the first of the two spare slots that keep its factors.
  u32 kept_factors[2] = {NONE, NONE};
  // For each slot of an addition's result: the FMA that takes its place, if `kernel` is set.
  struct {
    u32 in[3];
    void (*kernel)();
  } fused[2] = {};
};

struct Inst {
  Handler run = nullptr;
  u32 guard = NONE;
  bool guard_negated = false;
  bool converges = false;  // Waits for the lanes in `members`, or for the whole warp.
  bool yields = false;     // Lets another warp or path go next.
  bool copies = false;     // Only moves bits between registers.
  bool is_wgmma = false;
  Unit unit = UNITS;  // Counted once for each lane, but Moves once for the warp.
  u32 members = NONE;
  vector<u32> in, out;        // Each operand's first slot.
  vector<u32> reads, writes;  // Every slot of every register operand.
  vector<u32> targets;        // Where a branch may go: statements while decoding, and then places in the code.
  Space space = Space::Generic;
  AddressOperand address[3];
  u32 arg[6] = {};  // What the modifiers and immediates said. Each family names its own.
  void (*kernel)() = nullptr;
  string_view opcode;
  u32 line = 0, source_file = 0, source_line = 0;
  Fusion fusion;
};

// A register slot that holds its value from the start: a literal, a variable's address or a special register.
struct Preset {
  enum Kind { Literal, SharedAddress, SpecialRegister } kind;
  u32 slot, value;
};

struct Program {
  Module module;
  vector<Inst> code;
  vector<Preset> presets;
  vector<std::pair<u32, string>> unsupported;  // Places in the code, and why.
  u32 slots = 0, dynamic_start = 0;
  bool has_wgmma = false;
  bool communicates = false;  // Whether it has atomics, reductions or flags that may be in global memory.

  string where(const Inst& inst) const;
};

extern const vector<string_view> SPECIAL_REGISTERS;

Program decode(string_view text);
