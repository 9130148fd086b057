// Runs chosen clusters for the timing model, and records what their warps do. trace.py is the other side of this.
//
// It runs an edited copy of the program, in which a marker starts each basic block and the instructions of interest
// are wrapped. So an ordinary run pays nothing for it.
#pragma once

#include "machine.h"

// What becomes of an instruction in the edited program.
enum class Treatment : u8 {
  Keep,
  Drop,
  Jump,     // A branch that is taken whatever its guard says.
  Ones,     // Its results are all 1, and it does nothing else.
  Zeros,    // Likewise.
  Measure,  // Its work is added to its totals.
  Event,    // It is measured and recorded, with the barrier phases that it signals and awaits.
  Poll,     // An event that is tried again until it awaits a phase.
};

enum class RecordKind : u32 { Block, Event, Signal, Await, Cut };

struct Record {
  RecordKind kind;
  u32 subject;  // A basic block, an instruction or a phase.
  u32 lanes;    // Of the path that ran it.
};

// Of one instruction, over the whole trace.
struct Totals {
  u64 runs;
  u64 buffer, lowest, highest;  // The last buffer that it touched, from 1, and the bounds of its global addresses.
  u64 counts[UNITS];
  u32 operands[4];  // Its first few, at its last run.
};

using Deliver = void (*)(const void* data, u64 bytes);

struct TraceOrder {
  const Treatment* treatments;  // For each instruction.
  const u32* block_starts;      // Rising, and with the end of the code after them.
  u64 block_count;
  const u64* clusters;
  u64 cluster_count;
  u64 cluster_steps;  // A cluster is cut short after this many.
  u64 all_steps;      // No cluster starts after this many.
  // With `visits`, nothing is recorded but how often `warp` enters each block: a row for each cluster. Bulk copies
  // then move nothing, no cluster takes over another's work, and the warp may run `alone`.
  u32* visits;
  u64 warp, alone;
  Totals* totals;
  Deliver deliver;  // Is given the records of each warp of each cluster, or the visits of each cluster, in turn.
};

// A line for each instruction: its opcode, its PTX line and guard, its targets, and the slots it reads and writes.
void deliver_listing(const Program& program, Deliver deliver);

void run_traced(Launch& original, const TraceOrder& order);
