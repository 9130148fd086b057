// The state of the SMs that run one cluster after another.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <functional>
#include <limits>
#include <queue>
#include <vector>

#include "model.h"

constexpr Time NEVER = std::numeric_limits<Time>::max() / 2;
constexpr u32 SCHEDULERS = 4, WARPGROUP = 4, SCOREBOARDS = 6;

struct Warp;
struct Scheduler;
struct Sm;

// An instruction that has been issued.
struct Issued {
  Warp* warp = nullptr;
  const Step* step = nullptr;
  Time at = 0;
  const Record* records = nullptr;  // The phases that it signals and awaits, up to `records_end`.
  const Record* records_end = nullptr;
};

// One phase of a barrier. It ends once all the signals that the emulator saw for it have come.
struct Phase {
  u32 missing = 0;
  Time ends = 0;
  Issued last;
  std::vector<Issued> waiting;
};

struct Cluster {
  u32 number, live_warps = 0;
  std::vector<Phase> phases;
};

struct Warp {
  u32 number;
  Sm* sm;
  Cluster* cluster;
  const WarpScript* script;
  const Step *step = nullptr, *route_end = nullptr;
  u64 routes_begun = 0;
  const Record* record = nullptr;
  Scheduler* scheduler = nullptr;

  Time ready = 0;         // It cannot issue before this, as far as is known.
  Time stalled_until = 0;  // By its last instruction's stall count, or by a barrier.
  Time last_issue = -1;
  Time scoreboard_free[SCOREBOARDS] = {};
  u32 scoreboard_open[SCOREBOARDS] = {};  // Holders whose end is not yet known.
  u32 fetched_line = NONE, accesses_queued = 0, barriers_open = 0;
  Time accesses_done = 0, copies_done = 0;
  Issued last_copy;
  std::vector<Time> copy_groups;
  u32 mmas_issued = 0, mma_groups_issued = 0;
  Time queueing_since = NEVER;  // For room in the tensor cores' queue.
  Warp* leader = nullptr;       // The first of its warpgroup, which has the next three for all four.
  u32 mmas_admitted = 0;
  std::vector<Issued> mma_groups;  // The last MMA of each that has run, and in `mma_groups_done` when its results came.
  std::vector<Time> mma_groups_done;
};

struct Scheduler {
  std::vector<Warp*> warps;
  Warp* greedy = nullptr;
  Time wake = NEVER;
  double pipe_free[PIPES] = {};
  Time bank_free[2] = {}, blocked_until = 0;
  u32 accesses_queued = 0;
};

struct Mma {
  Issued issued;
  u32 number, warps_missing;  // Among its warpgroup's MMAs; and the warps that have yet to issue it.
};

struct Access {
  Issued issued;
  double passes_left;
};

struct Sm {
  Scheduler schedulers[SCHEDULERS];
  u32 next_scheduler = 0;

  std::deque<Mma> mmas;
  bool mma_running = false;
  Warp* queue_owner = nullptr;
  std::vector<Warp*> queueing;
  Time results_done = 0;
  Time operands_until = 0, registers_until = 0;  // While the running MMA reads shared memory, and registers.
  double operand_share = 0;

  std::deque<Access> accesses;
  bool has_copied = false;
  double load_port_free = 0, store_port_free = 0, l2_free = 0, dram_free = 0, stores_free = 0;

  std::vector<Time> line_used, line_arrives;  // For each line of the code; `line_used` is -1 if it is not cached.
  u32 lines_cached = 0;
  double fetch_free = 0;

  double busy[UNITS] = {};
};

class Simulator {
 public:
  explicit Simulator(const Job& job);
  void run();

 private:
  struct Alarm {
    Time at;
    u64 order;
    std::function<void()> ring;
    bool operator<(const Alarm& other) const { return std::tie(at, order) > std::tie(other.at, other.order); }
  };

  const Job& job;
  const Constants& k;
  Time now = 0;
  u64 alarms_set = 0, clusters_started = 0;
  std::vector<Sm> sms;
  std::deque<Cluster> clusters;
  std::deque<Warp> warps;
  std::priority_queue<Alarm> alarms;
  std::vector<Span> spans;

  // schedule.cpp: which warp issues when.
  void at(Time time, std::function<void()> ring) { alarms.push({time, alarms_set++, std::move(ring)}); }
  void start_cluster();
  void finish_warp(Warp& warp);
  bool next_step(Warp& warp);
  void reconsider(Warp& warp);
  Time earliest_issue(Warp& warp, Scheduler& scheduler);
  Time fetch(Warp& warp);
  void schedule(Sm& sm, Scheduler& scheduler);
  void issue(Warp& warp, Scheduler& scheduler);
  void hold(Warp& warp, u8 scoreboard);
  void release(Warp& warp, u8 scoreboard, Time time);
  void hold_until(Warp& warp, u8 scoreboard, Time time) { hold(warp, scoreboard), release(warp, scoreboard, time); }

  // units.cpp: what becomes of an instruction once it is issued.
  void perform(const Issued& issued, Time pipe_start);
  void signal(const Issued& issued, Time time);
  void await(const Issued& issued);
  void end_wait(const Issued& waiter, const Phase& phase);
  bool queue_has_room(Warp& warp);
  void admit_mma(const Issued& issued);
  void run_next_mma(Sm& sm);
  void finish_mma(Sm& sm);
  void serve_accesses(Sm& sm);
  void finish_access(const Issued& issued);
  double transfer(Sm& sm, const Step& step, bool stores);
  void note_wait(const Warp& warp, const Step& step, Time start, Time end, const Issued& cause);
  void note_work(const Issued& issued, Unit unit, Time start, Time end);
};
