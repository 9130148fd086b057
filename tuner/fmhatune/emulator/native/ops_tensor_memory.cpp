// Blackwell's tensor memory: allocation, loads and stores.
#include "decoder.h"
#include "machine.h"

namespace {

enum AllocationArg { AllocationCtaGroup };
enum AllocationOperation { Allocate, Deallocate, Relinquish };
enum TensorArg { Shape, SecondHalf };
enum TensorShape { Shape32x32b, Shape16x64b, Shape16x128b, Shape16x256b, Shape16x32bx2 };

constexpr u32 ALLOCATION_UNIT = 32;

u32 units_of(u32 column, u32 columns) { return low_bits(columns / ALLOCATION_UNIT) << column / ALLOCATION_UNIT; }

u32 column_count(Warp& warp, u32 slot, u32 lanes) {
  u32 columns = warp.uniform(slot, lanes);
  if (columns < ALLOCATION_UNIT || columns > TMEM_COLUMNS || !std::has_single_bit(columns))
    fault("invalid", columns, " columns are not a power of two from 32 to 512");
  return columns;
}

u32 free_column(const Cta& cta, u32 columns) {
  for (u32 column = 0; column < TMEM_COLUMNS; column += columns)
    if (!(cta.allocated_units & units_of(column, columns))) return column;
  return NONE;
}

// Gives a test of whether the other CTA of a pair has come to the same alloc or dealloc. With .cta_group::2, a warp of
// each CTA takes part, and the first to come may wait for the other.
std::function<bool()> meet_peer(Warp& warp, const Inst& inst) {
  warp.cluster.use_cta_group(inst.arg[AllocationCtaGroup]);
  if (inst.arg[AllocationCtaGroup] == 1) return [] { return true; };
  warp.cta.paired_operations++;
  return [&peer = warp.cta.peer(), number = warp.cta.paired_operations] { return peer.paired_operations >= number; };
}

void claim_columns(Cta& cta, u32 column, u32 columns, const Inst& by) {
  cta.allocations[column] = {columns, &by};
  cta.allocated_units |= units_of(column, columns);
  CtaMemory& memory = cta.memory;
  memory.tensor.resize(TMEM_COLUMNS * 4);
  memory.tensor_undefined.resize(TMEM_COLUMNS * 4);
  memset(&memory.tensor[column * 4], POISON, columns * 4 * sizeof(Lanes));
  std::fill_n(&memory.tensor_undefined[column * 4], columns * 4, ALL);
}

void run_allocate(Warp& warp, const Inst& inst, u32 lanes) {
  Cta& cta = warp.cta;
  u32 columns = column_count(warp, inst.in[0], lanes);
  SharedPlace result = cta.locate(inst.space, warp.address(inst.address[0], first_lane(lanes)), 4, 4);
  if (!cta.may_allocate) fault("invalid", "the CTA has given up its right to allocate tensor memory");
  if (columns > cta.last_allocation) fault("invalid", "an allocation of ", columns, " columns follows a smaller one");
  cta.last_allocation = columns;
  std::function<bool()> peer_has_come = meet_peer(warp, inst);
  auto allocated = [=, &warp, &cta, &inst] {
    u32 column = free_column(cta, columns);
    if (column == NONE || !peer_has_come()) return false;
    claim_columns(cta, column, columns, inst);
    Access access(*result.cta, result.cta->memory.shared_shadow, warp.clock, warp.now(inst), Write);
    access.touch_bytes(result.offset, 4);
    result.cta->write_shared(result.offset, &column, 4);
    return true;
  };
  auto reason = [=, &cta] {
    return free_column(cta, columns) == NONE ? cat(columns, " free columns of tensor memory")
                                             : "its peer's tcgen05.alloc";
  };
  warp.suspend({"deadlock", &inst, allocated, reason});
}

void run_deallocate(Warp& warp, const Inst& inst, u32 lanes) {
  Cta& cta = warp.cta;
  u32 column = warp.uniform(inst.in[0], lanes);
  u32 columns = column_count(warp, inst.in[1], lanes);
  auto found = cta.allocations.find(column);
  if (found == cta.allocations.end() || found->second.columns != columns)
    fault("bounds", "no allocation of ", columns, " columns starts at tensor memory address ", Hex{column});
  cta.allocations.erase(found);
  cta.allocated_units &= ~units_of(column, columns);
  Clock seen = warp.clock;
  seen.join(warp.strict_clock);
  Access release(cta, cta.memory.tensor_shadow, seen, warp.now(inst), Write | Release);
  for (u32 cell = column * 4; cell < (column + columns) * 4; cell++) release.touch(cell, ALL);
  warp.suspend({"deadlock", &inst, meet_peer(warp, inst), [] { return string("its peer's tcgen05.dealloc"); }});
}

void run_relinquish(Warp& warp, const Inst& inst, u32) {
  warp.cluster.use_cta_group(inst.arg[AllocationCtaGroup]);
  warp.cta.may_allocate = false;
}

// The rectangle of tensor memory that a warp loads or stores.
struct TensorTile {
  u32 shape, quarter, first_lane, column, columns, second_half;

  TensorTile(Warp& warp, const Inst& inst, u32 lanes, u32 registers)
      : shape(inst.arg[Shape]), second_half(inst.arg[SecondHalf]) {
    if (lanes != ALL) fault("divergence", "it needs all 32 lanes");
    u32 address = warp.uniform(inst.address[0].slot, ALL) + inst.address[0].offset;
    u32 lane = address >> 16;
    u32 height = shape == Shape32x32b ? 32 : 16;
    quarter = warp.index % 4;
    first_lane = lane % WARP;
    column = address & 0xffff;
    columns = shape == Shape32x32b || shape == Shape16x32bx2 ? registers : 2 * registers;
    // The manual wants each warp to name its own quarter of the lanes. NVIDIA's own kernels name the first from every
    // warp, and get their own.
    bool quarter_is_implied = lane < WARP && !warp.cluster.launch.request.strict;
    if ((lane / WARP != quarter && !quarter_is_implied) || lane % height) {
      fault("bounds", "tensor memory lanes ", lane, " to ", lane + height - 1, " are not this warp's, which are ",
            quarter * WARP, " to ", quarter * WARP + 31);
    }
    check(warp.cta);
    warp.counts[TensorBytes] += registers * sizeof(Lanes);
    warp.cluster.steps += registers / 4;
  }

  void check(const Cta& cta) const {
    cta.check_tensor(column, columns);
    if (shape == Shape16x32bx2) cta.check_tensor(column + second_half, columns);
  }

  void touch(Cta& cta, const Pending& operation, int kind) const {
    Access access(cta, cta.memory.tensor_shadow, operation.tensor_clock(), operation.by, kind);
    u32 mask = shape == Shape32x32b ? ALL : 0xffffu << first_lane;
    for (u32 n = 0; n < columns; n++) {
      access.touch(cell(n), mask);
      if (shape == Shape16x32bx2) access.touch(cell(n + second_half), mask);
    }
  }

  u32 cell(u32 offset) const { return (column + offset) * 4 + quarter; }

  // The cell, and the lane within it, of register `r` of thread `t`, for the shapes of 16 lanes.
  std::pair<u32, u32> place(u32 r, u32 t) const {
    switch (shape) {
      case Shape16x64b: return {cell(2 * r + t / 2 % 2), first_lane + t / 4 + 8 * (t % 2)};
      case Shape16x128b: return {cell(4 * (r / 2) + t % 4), first_lane + t / 4 + 8 * (r % 2)};
      case Shape16x256b: return {cell(8 * (r / 4) + 2 * (t % 4) + r % 2), first_lane + t / 4 + 8 * (r / 2 % 2)};
      default: return {cell(r + t / 16 * second_half), first_lane + t % 16};
    }
  }
};

void run_tensor_load(Warp& warp, const Inst& inst, u32 lanes) {
  TensorTile tile(warp, inst, lanes, inst.out.size());
  for (u32 slot : inst.out) warp.marks[slot].written_by = warp.results.issued + 1;
  warp.issue(warp.results, inst, [tile, &warp, &inst](const Pending& operation) {
    const CtaMemory& memory = warp.cta.memory;
    tile.touch(warp.cta, operation, Read);
    for (u32 r = 0; r < inst.out.size(); r++) {
      Lanes& to = warp.regs[inst.out[r]];
      u32 undefined = 0;
      if (tile.shape == Shape32x32b) {
        to = memory.tensor[tile.cell(r)];
        undefined = memory.tensor_undefined[tile.cell(r)];
      } else {
        for (u32 thread = 0; thread < WARP; thread++) {
          auto [cell, lane] = tile.place(r, thread);
          to[thread] = memory.tensor[cell][lane];
          undefined |= (memory.tensor_undefined[cell] >> lane & 1) << thread;
        }
      }
      warp.marks[inst.out[r]].undefined = undefined;
      if (undefined) warp.cluster.note_undefined_read(operation.by);
    }
  });
}

void run_tensor_store(Warp& warp, const Inst& inst, u32 lanes) {
  TensorTile tile(warp, inst, lanes, inst.in.size());
  vector<std::pair<Lanes, u32>> registers;
  registers.reserve(inst.in.size());
  for (u32 slot : inst.in) registers.emplace_back(warp.regs[slot], warp.undefined(slot));
  auto store = [tile, registers = std::move(registers), &cta = warp.cta](const Pending& operation) {
    CtaMemory& memory = cta.memory;
    tile.touch(cta, operation, Write);
    for (u32 r = 0; r < registers.size(); r++) {
      const auto& [values, undefined] = registers[r];
      if (tile.shape == Shape32x32b) {
        memory.tensor[tile.cell(r)] = values;
        memory.tensor_undefined[tile.cell(r)] = undefined;
        continue;
      }
      for (u32 thread = 0; thread < WARP; thread++) {
        auto [cell, lane] = tile.place(r, thread);
        memory.tensor[cell][lane] = values[thread];
        memory.tensor_undefined[cell] &= ~(1u << lane);
        memory.tensor_undefined[cell] |= (undefined >> thread & 1) << lane;
      }
    }
  };
  warp.issue(warp.tensor_stores, inst, std::move(store));
}

// Waits for a warp's tensor-memory loads or stores. In a strict run, other warps learn of it only through a fence.
void await_accesses(Warp& warp, Queue& queue) {
  if (!warp.cluster.launch.request.strict || !queue.issued) return warp.await(queue, queue.issued);
  warp.cluster.finish(queue, queue.issued);
  warp.strict_clock.raise(queue.agent, queue.issued);
}

void run_fence_before_sync(Warp& warp, const Inst& inst, u32 lanes) {
  warp.clock.join(warp.strict_clock);
  run_fence(warp, inst, lanes);
}

void decode_tensor_access(Decoder& d, bool stores) {
  Inst& inst = d.inst;
  d.aligned();
  d.need("b32");
  int shape = d.pick({"32x32b", "16x64b", "16x128b", "16x256b", "16x32bx2"});
  int repeats = d.pick({"x1", "x2", "x4", "x8", "x16", "x32", "x64", "x128"});
  d.require(shape >= 0 && repeats >= 0, "this shape");
  u32 registers = (shape == Shape16x128b ? 2 : shape == Shape16x256b ? 4 : 1) << repeats;
  if (!stores) d.require(d.dests(B32) == registers, "this number of registers");
  inst.address[0] = d.address();
  if (shape == Shape16x32bx2) inst.arg[SecondHalf] = d.immediate() & 0xffff;
  if (stores) d.require(d.sources(B32) == registers, "this number of registers");
  inst.arg[Shape] = shape;
  inst.run = stores ? run_tensor_store : run_tensor_load;
}

void decode_allocation(Decoder& d) {
  Inst& inst = d.inst;
  int kind = d.pick({"alloc", "dealloc", "relinquish_alloc_permit"});
  d.require(kind >= 0, "this instruction");
  d.aligned();
  inst.arg[AllocationCtaGroup] = d.cta_group();
  d.require(inst.arg[AllocationCtaGroup]);
  inst.yields = true;
  inst.run = std::array{run_allocate, run_deallocate, run_relinquish}[kind];
  if (kind == Relinquish) return;
  d.need("b32");
  if (kind == Allocate) {
    inst.space = d.take("shared::cta") ? Space::Shared : Space::Generic;
    inst.address[0] = d.address();
  } else {
    d.source(B32);
  }
  d.source(B32);
}

}  // namespace

void Cta::check_tensor(u32 column, u32 columns) const {
  u32 first = column / ALLOCATION_UNIT;
  u32 last = (column + columns - 1) / ALLOCATION_UNIT;
  if (column + columns <= TMEM_COLUMNS && !(low_bits(last - first + 1) << first & ~allocated_units)) return;
  fault("bounds", "tensor memory columns ", column, " to ", column + columns - 1, " are not among the ",
        std::popcount(allocated_units) * ALLOCATION_UNIT, " that ", name(), " has allocated");
}

void Cluster::use_cta_group(u32 group) {
  if (cta_group && cta_group != group) fault("invalid", "the kernel mixes .cta_group::1 and .cta_group::2");
  cta_group = group;
}

bool decode_tensor_memory(Decoder& d) {
  if (d.mnemonic != "tcgen05") return false;
  Inst& inst = d.inst;
  if (d.take("mma")) {
    decode_tensor_mma(d);
  } else if (d.take("commit")) {
    decode_tensor_commit(d);
  } else if (int stores = d.pick({"ld", "st"}); stores >= 0) {
    decode_tensor_access(d, stores);
  } else if (d.take("wait::ld")) {
    d.aligned();
    inst.run = [](Warp& warp, const Inst&, u32) {
      await_accesses(warp, warp.results);
      warp.results_seen = warp.results.issued;
    };
  } else if (d.take("wait::st")) {
    d.aligned();
    inst.run = [](Warp& warp, const Inst&, u32) { await_accesses(warp, warp.tensor_stores); };
  } else if (d.take("fence::before_thread_sync")) {
    inst.run = run_fence_before_sync;
  } else if (d.take("fence::after_thread_sync")) {
    inst.run = [](Warp& warp, const Inst&, u32) { warp.strict_clock.join(warp.clock); };
  } else {
    decode_allocation(d);
  }
  return true;
}
