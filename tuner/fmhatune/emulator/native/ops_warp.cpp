// Instructions through which the lanes of a warp exchange values.
#include "decoder.h"
#include "half.h"
#include "machine.h"

namespace {

enum ExchangeArg { ExchangeMode, SignedOrder, OfMagnitudes, KeepsNan };
enum ReduceMode { ReduceAdd, ReduceMin, ReduceMax };
enum VoteMode { VoteAll, VoteAny, VoteUniform, VoteBallot };
enum ShuffleMode { ShuffleUp, ShuffleDown, Butterfly, Indexed };

void run_shuffle(Warp& warp, const Inst& inst, u32 lanes) {
  const Lanes& values = warp.regs[inst.in[0]];
  const Lanes& operand = warp.regs[inst.in[1]];
  const Lanes& limits = warp.regs[inst.in[2]];
  u32 mode = inst.arg[ExchangeMode];
  u32 missing = warp.undefined(inst.in[0]) | ~lanes;
  u32 undefined = warp.undefined(inst.in[1]);
  Lanes from, valid, result;
  for (i32 lane = 0; lane < i32(WARP); lane++) {
    i32 b = operand[lane] & 31;
    i32 segment = limits[lane] >> 8 & 31;
    i32 first = lane & segment;
    i32 bound = first | (limits[lane] & 31 & ~segment);
    i32 source = mode == ShuffleUp     ? lane - b
                 : mode == ShuffleDown ? lane + b
                 : mode == Butterfly   ? lane ^ b
                                       : first | (b & ~segment);
    valid[lane] = mode == ShuffleUp ? source >= bound : source <= bound;
    from[lane] = valid[lane] ? source : lane;
  }
  for (u32 lane = 0; lane < WARP; lane++) result[lane] = values[from[lane]];
  if (missing)
    for (u32 lane = 0; lane < WARP; lane++) undefined |= (missing >> from[lane] & 1) << lane;
  warp.put(inst.out[0], result, undefined, lanes);
  if (inst.out.size() > 1) warp.put(inst.out[1], valid, 0, lanes);
}

// Calls `act` for each set of lanes that name the same members.
template <class F>
void for_each_team(Warp& warp, const Inst& inst, u32 lanes, F act) {
  while (lanes) {
    u32 team = (warp.regs[inst.members][first_lane(lanes)] | 1u << first_lane(lanes)) & lanes;
    act(team);
    lanes &= ~team;
  }
}

void run_vote(Warp& warp, const Inst& inst, u32 lanes) {
  u32 votes = ballot(warp.regs[inst.in[0]]);
  u32 undefined = warp.undefined(inst.in[0]);
  for_each_team(warp, inst, lanes, [&](u32 team) {
    u32 ayes = votes & team;
    u32 results[] = {ayes == team, ayes != 0, ayes == team || !ayes, ayes};
    warp.fill(inst.out[0], results[inst.arg[ExchangeMode]], undefined & team ? ALL : 0, team);
  });
}

void run_elect(Warp& warp, const Inst& inst, u32 lanes) {
  for_each_team(warp, inst, lanes, [&](u32 team) {
    warp.fill(inst.out[0], first_lane(team), 0, team);
    warp.fill(inst.out[1], 0, 0, team);
    warp.regs[inst.out[1]][first_lane(team)] = 1;
  });
}

void run_reduce(Warp& warp, const Inst& inst, u32 lanes) {
  for_each_team(warp, inst, lanes, [&](u32 team) {
    u32 bias = inst.arg[SignedOrder] ? 1u << 31 : 0;  // Makes signed order unsigned.
    u32 total = warp.regs[inst.in[0]][first_lane(team)];
    for (u32 lane : Bits{team & (team - 1)}) {
      u32 value = warp.regs[inst.in[0]][lane];
      bool less = (value ^ bias) < (total ^ bias);
      total = std::array{total + value, less ? value : total, less ? total : value,
                         total & value, total | value,        total ^ value}[inst.arg[ExchangeMode]];
    }
    warp.fill(inst.out[0], total, warp.undefined(inst.in[0]) & team ? ALL : 0, team);
  });
}

void run_reduce_floats(Warp& warp, const Inst& inst, u32 lanes) {
  for_each_team(warp, inst, lanes, [&](u32 team) {
    float extreme = NAN;
    bool any_nan = false;
    for (u32 lane : Bits{team}) {
      float value = bit_cast<float>(warp.regs[inst.in[0]][lane]);
      if (inst.arg[OfMagnitudes]) value = std::fabs(value);
      any_nan |= value != value;
      extreme = inst.arg[ExchangeMode] == ReduceMax ? larger(extreme, value) : smaller(extreme, value);
    }
    bool is_nan = extreme != extreme || (any_nan && inst.arg[KeepsNan]);
    u32 undefined = warp.undefined(inst.in[0]) & team ? ALL : 0;
    warp.fill(inst.out[0], is_nan ? CANONICAL_NAN : bit_cast<u32>(extreme), undefined, team);
  });
}

void run_active_mask(Warp& warp, const Inst& inst, u32 lanes) { warp.fill(inst.out[0], lanes, 0, lanes); }

// Decodes a destination that is a value or a pair, `value|predicate`.
void value_and_predicate(Decoder& d, bool both_needed) {
  const Operand& to = d.operand();
  if (to.kind != Operand::Pair) {
    d.require(!both_needed);
    d.dest(to, B32);
    return;
  }
  d.dest(to.items[0], B32);
  d.dest(to.items[1], PRED);
}

}  // namespace

bool decode_warp(Decoder& d) {
  Inst& inst = d.inst;
  int mode = 0;
  if (d.mnemonic == "activemask") {
    d.need("b32");
    d.dest(B32);
    inst.run = run_active_mask;
    return true;
  }
  if (d.mnemonic == "shfl") {
    mode = d.pick({"up", "down", "bfly", "idx"});
    d.need("b32");
    value_and_predicate(d, false);
    d.source(B32);
    d.source(B32);
    d.source(B32);
    inst.run = run_shuffle;
  } else if (d.mnemonic == "vote") {
    mode = d.pick({"all", "any", "uni", "ballot"});
    d.need(mode == VoteBallot ? "b32" : "pred");
    d.dest(mode == VoteBallot ? B32 : PRED);
    d.source(PRED);
    inst.run = run_vote;
  } else if (d.mnemonic == "elect") {
    value_and_predicate(d, true);
    inst.run = run_elect;
  } else if (d.mnemonic == "redux") {
    mode = d.pick({"add", "min", "max", "and", "or", "xor"});
    Type type = d.type();
    if (type == F32) {
      d.require(mode == ReduceMin || mode == ReduceMax);
      inst.arg[OfMagnitudes] = d.take("abs");
      inst.arg[KeepsNan] = d.take("NaN");
      inst.run = run_reduce_floats;
    } else {
      d.require(type.integer() && type.bits == 32, "this type");
      inst.arg[SignedOrder] = type.kind == Type::Signed;
      inst.run = run_reduce;
    }
    d.dest(B32);
    d.source(type);
  } else {
    return false;
  }
  d.require(mode >= 0);
  d.need("sync");
  d.member_mask();
  inst.arg[ExchangeMode] = mode;
  inst.unit = Arithmetic;
  return true;
}
