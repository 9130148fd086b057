// Branches, exits, register limits, dependent launches, and the instructions whose whole effect is on timing.
#include "decoder.h"
#include "machine.h"

namespace {

enum BranchArg { DeclaredUniform };
enum RegisterLimitArg { WantedRegisters, Grows };

constexpr u32 MOST_LISTED = 8;

void run_trap(Warp&, const Inst&, u32) { fault("trap", "the kernel traps"); }

void run_hint(Warp&, const Inst&, u32) {}

// Sends lanes of the running path to a place in the code. If they are not all of it, they become a path of their own.
void jump(Warp& warp, const Inst& inst, u32 lanes, u32 target) {
  if (lanes == warp.path.lanes) {
    warp.path.pc = target;
    return;
  }
  if (inst.arg[DeclaredUniform])
    fault("divergence", "only lanes ", Hex{lanes}, " take a branch that is declared uniform");
  warp.path.lanes &= ~lanes;
  warp.parked.push_back({target, lanes, false, nullptr});
}

void run_branch(Warp& warp, const Inst& inst, u32 lanes) { jump(warp, inst, lanes, inst.targets[0]); }

void run_indexed_branch(Warp& warp, const Inst& inst, u32 lanes) {
  const Lanes& indices = warp.regs[inst.in[0]];
  if (u32 undefined = warp.undefined(inst.in[0]) & lanes)
    fault("uninitialized", "lane ", first_lane(undefined), "'s index comes from nothing that was written");
  while (lanes) {
    u32 index = indices[first_lane(lanes)];
    if (index >= inst.targets.size())
      fault("bounds", "lane ", first_lane(lanes), " has the index ", index, " into ", inst.targets.size(), " labels");
    u32 alike = 0;
    for (u32 lane : Bits{lanes}) alike |= u32(indices[lane] == index) << lane;
    jump(warp, inst, alike, inst.targets[index]);
    lanes &= ~alike;
  }
}

// A cache policy changes no result, so any value will do for one.
void run_create_policy(Warp& warp, const Inst& inst, u32 lanes) {
  for (u32 slot : inst.writes) warp.fill(slot, 0, 0, lanes);
}

void decode_create_policy(Decoder& d) {
  d.need("fractional");
  d.require(d.pick({"L2::evict_last", "L2::evict_normal", "L2::evict_first", "L2::evict_unchanged"}) >= 0);
  d.pick({"L2::evict_first", "L2::evict_unchanged"});
  d.need("b64");
  d.dest(B64);
  if (d.operands_left()) d.source(F32);
  d.inst.run = run_create_policy;
}

void run_set_register_limit(Warp& warp, const Inst& inst, u32) {
  u32 wanted = inst.arg[WantedRegisters];
  u32 held = warp.register_limit;
  bool grows = inst.arg[Grows];
  if (wanted < 24 || wanted > 256 || wanted % 8) fault("registers", wanted, " is not a multiple of 8 from 24 to 256");
  // When the CTA's size sets no limit, the starting count is ptxas's choice, and unknown here.
  if (held != 256 && (grows ? wanted < held : wanted > held))
    fault("registers", "a warp with ", held, " registers cannot ", grows ? "grow" : "shrink", " to ", wanted);
  auto granted = [&warp, wanted] {
    u32 available = warp.cta.free_registers + warp.register_limit;
    if (available < wanted) return false;
    warp.cta.free_registers = available - wanted;
    warp.register_limit = wanted;
    return true;
  };
  auto reason = [&warp, wanted] {
    return cat(wanted, " registers a thread (it holds ", warp.register_limit, ", and ", warp.cta.free_registers,
               " more are free)");
  };
  warp.suspend({"registers", &inst, granted, reason});
}

// Earlier launches have in fact ended. But until this wait, the kernel must not count on it.
void run_wait_for_launches(Warp& warp, const Inst&, u32) { warp.clock.raise(warp.cluster.earlier_launches, 1); }

void run_launch_dependents(Warp& warp, const Inst&, u32) {
  warp.cta.lets_next_start_early |= !warp.clock[warp.cluster.earlier_launches];
}

// Prefetches only warm caches.
bool decode_hint(Decoder& d) {
  if (d.mnemonic == "prefetch" || d.mnemonic == "prefetchu") {
    d.space();
    d.take("const");
    d.require(d.pick({"tensormap", "L1", "L2", "L2::evict_last", "L2::evict_normal"}) >= 0);
    d.address();
  } else if (d.mnemonic == "nanosleep") {
    d.need("u32");
    d.source(B32);
  } else {
    return false;
  }
  d.inst.run = run_hint;
  return true;
}

}  // namespace

void run_exit(Warp& warp, const Inst&, u32 lanes) {
  warp.path.lanes &= ~lanes;
  warp.alive &= ~lanes;
  for (Path& other : warp.parked) other.gathering = false;
  if (warp.alive) return;
  Cta& cta = warp.cta;
  cta.at_exit.join(warp.clock);
  cta.live_warps--;
  for (WarpBarrier& barrier : cta.named_barriers) barrier.finish_if_full(cta.live_warps * WARP);
  // A warp that has arrived at the cluster's barrier must not count twice.
  if (warp.cluster_round && !warp.cluster_round->over) warp.cluster_round->arrived -= WARP;
  warp.cluster.live_warps--;
  warp.cluster.barrier.finish_if_full(warp.cluster.live_warps * WARP);
}

// Reports an instruction that is not emulated, and the kernel's other such forms, so that one run shows them all.
void run_unsupported(Warp& warp, const Inst& inst, u32) {
  const Program& program = warp.cluster.program;
  std::set<string_view> listed{inst.opcode};
  string others;
  for (const auto& [index, reason] : program.unsupported) {
    const Inst& other = program.code[index];
    if (listed.size() > MOST_LISTED || listed.contains(other.opcode)) continue;
    listed.insert(other.opcode);
    others += cat(others.empty() ? ". Nor are: " : ", ", other.opcode, " (line ", other.line, ")");
  }
  fault("unsupported", program.unsupported[inst.arg[Reason]].second, " is not emulated, in ", inst.opcode, others);
}

bool decode_control(Decoder& d) {
  Inst& inst = d.inst;
  if (d.mnemonic == "bra") {
    inst.arg[DeclaredUniform] = d.take("uni");
    inst.targets = {d.label()};
    inst.run = run_branch;
  } else if (d.mnemonic == "brx") {
    d.need("idx");
    inst.arg[DeclaredUniform] = d.take("uni");
    d.source(B32);
    inst.targets = d.label_table();
    inst.run = run_indexed_branch;
  } else if (d.mnemonic == "createpolicy") {
    decode_create_policy(d);
  } else if (d.mnemonic == "ret" || d.mnemonic == "exit") {
    d.take("uni");
    inst.run = run_exit;
    inst.yields = true;
  } else if (d.mnemonic == "griddepcontrol") {
    bool waits = d.take("wait");
    if (!waits) d.need("launch_dependents");
    inst.run = waits ? run_wait_for_launches : run_launch_dependents;
  } else if (d.mnemonic == "trap") {
    inst.run = run_trap;
  } else if (d.mnemonic == "setmaxnreg") {
    inst.arg[Grows] = d.take("inc");
    if (!inst.arg[Grows]) d.need("dec");
    d.aligned();
    d.need("u32");
    inst.arg[WantedRegisters] = d.immediate();
    inst.run = run_set_register_limit;
    inst.yields = true;
  } else {
    return decode_hint(d);
  }
  return true;
}
