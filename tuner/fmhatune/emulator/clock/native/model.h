// What Python gives the simulator, and what it gets back. simulator.py has the same structures.
#pragma once

#include <cstdint>

using u8 = uint8_t;
using u32 = uint32_t;
using u64 = uint64_t;
using Time = int64_t;  // In an SM's cycles.

// What an instruction does, beyond taking an issue slot and a pipe.
enum class Action : u8 {
  Compute,       // Its result comes `latency` after its pipe takes it.
  Shared,        // It takes `passes` of the load and store unit, and its result comes `latency` later.
  Load,          // The same, and then its bytes come from L2 or DRAM.
  Store,         // The same, and then its bytes go there.
  CopyIn,        // A load into shared memory, which joins the open group of copies.
  CommitCopies,  // Closes that group.
  AwaitCopies,   // Until at most `passes` groups are open.
  Fence,
  Poll,
  Signal,
  SignalAfterCopies,
  Barrier,
  WarpgroupMma,
  AwaitMmas,  // Until at most `passes` groups are running.
  TensorMma,
  Commit,
  BulkLoad,
  BulkStore,
};

// Up to Tensor they are pipes, of which each of an SM's four schedulers has one. The rest serve the whole SM.
enum Unit : u8 { Fma, Alu, Uniform, Special, TensorMemory, Tensor, Issue, SharedMemory, Copies, L2, Dram, UNITS };
constexpr u32 PIPES = Tensor + 1;  // mma.sync takes its scheduler's tensor core as a pipe.
constexpr u8 NO_SCOREBOARD = 7;
constexpr u32 NONE = ~0u;

struct Step {
  u32 place;  // In the SASS. NONE for an event that has no instruction there.
  u32 event;  // The PTX instruction whose signals and waits it has, or NONE.
  float busy;  // The cycles for which it takes its pipe or the tensor cores.
  float passes;
  float port_bytes, l2_bytes, dram_bytes;
  uint16_t latency;
  Action action;
  u8 pipe;  // UNITS if it takes none.
  u8 stall, yields, result_scoreboard, operand_scoreboard, awaits;
  u8 bank_reads[2];
  u8 queue_depth;   // How many MMAs the tensor cores' queue may hold when it is let in.
  u8 closes_group;  // Of warpgroup MMAs.
  u8 paired;        // An MMA that both SMs of a pair run.
};

// As the emulator's trace has them.
enum class RecordKind : u32 { Block, Event, Signal, Await };
struct Record {
  RecordKind kind;
  u32 subject, lanes;
};

struct WarpScript {
  const u32* routes;  // The steps of route n are from route_starts[n] to route_starts[n + 1].
  u64 route_count;
  const Record* records;
  u64 record_count;
  Time* route_ends;  // Filled in.
};

struct Constants {
  double operand_release, special_queue, load_store_queue, least_shared_share;
  double mma_issue_share, special_beside_mma;
  double remote_signal, wake_up;
  double cached_instructions, instruction_line, line_fetch;
  double load_bytes, store_bytes, l2_load_bytes, l2_store_bytes, dram_bytes, first_copy, store_backlog;
  double cta_turnover;
};

// A stretch of time in which a warp waits, or a unit works for it.
struct Span {
  Time start, end;
  Time cause_issued;  // When the instruction that ended a wait was issued,
  u32 cause_warp, cause_event;  // by whom, and which it is.
  u32 warp, event;
  Action action, cause_action;
  u8 unit;  // UNITS for a wait.
};

struct Job {
  Constants constants;
  const Step* steps;
  const u32* route_starts;
  u64 code_size;
  const WarpScript* warps;  // Cluster by cluster, and CTA by CTA.
  u64 clusters, ctas_per_cluster, warps_per_cta, resident;
  Time* cluster_starts;  // These three are filled in.
  Time* cluster_ends;
  double* busy;  // For each unit of the first SM.
  void (*deliver_spans)(const Span* spans, u64 count);
};
