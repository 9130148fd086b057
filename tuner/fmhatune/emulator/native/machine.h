// The state of one cluster of CTAs while it runs.
#pragma once

#include "launch.h"

struct Cluster;

constexpr u32 TMEM_LANES = 128;
constexpr u32 TMEM_COLUMNS = 512;
constexpr u8 POISON = 0xff;  // Fills memory that nothing has written: a NaN in every format.

// Generic addresses of the spaces other than global lie in windows that no buffer can have.
constexpr u32 WINDOW_SHIFT = 60;
inline u64 window(Space space) {
  switch (space) {
    case Space::Shared:
    case Space::Cluster: return 1ull << WINDOW_SHIFT;
    case Space::Param: return 2ull << WINDOW_SHIFT;
    case Space::Local: return 3ull << WINDOW_SHIFT;
    default: return 0;
  }
}

inline bool in_window(u64 address, Space space) { return (address ^ window(space)) >> 32 == 0; }

// An operation that has been issued and has yet to happen.
struct Pending {
  Epoch by;
  Clock clock;         // What its issuer could see.
  Clock strict_clock;  // What of that it could see in tensor memory. Empty unless the run is strict.
  std::function<void(const Pending&)> happen;

  const Clock& tensor_clock() const { return strict_clock[by.agent] ? strict_clock : clock; }
};

// Asynchronous operations that happen in the order of their issue, numbered from 1.
struct Queue {
  u32 agent = NONE, issued = 0, done = 0;
  std::deque<Pending> pending;
};

// The numbers of the last operations of the most recent commit groups.
struct Groups {
  static constexpr u32 KEPT = 64;
  vector<u32> ends;

  void commit(u32 last) {
    if (ends.size() > KEPT) ends.erase(ends.begin());
    ends.push_back(last);
  }
  u32 all_but(u32 recent) const { return recent < ends.size() ? ends[ends.size() - 1 - recent] : 0; }
};

// A warp's asynchronous copies. Each thread commits and waits for its own.
struct CopyGroups {
  Queue queue;
  u32 last[WARP] = {};
  Groups groups[WARP];
  u32 writing_agent = NONE;  // For what bulk stores write, which a wait for their reads does not cover.
};

struct Mbarrier {
  u32 agent = NONE;
  u32 time = 1;  // Its agent's time. It grows with each phase, and across initialisations.
  u32 phase = 0, expected = 0, pending = 0;
  i64 bytes = 0;
  Clock arriving, completed;
  bool observed = true;  // Whether any wait has seen the last phase end.
  vector<Epoch> passed;  // Each warp's last wait that has passed in this phase.
};

// A barrier that counts warps: one of a CTA's 16 named ones, or the cluster's.
struct WarpBarrier {
  struct Round {
    Clock clock;
    u32 arrived = 0, expected = 0, votes = 0, voters = 0;  // `expected` is 0 for all that have not exited.
    u32 passed = 0;                                        // The warps that have arrived without waiting.
    bool over = false;
  };
  std::shared_ptr<Round> round = std::make_shared<Round>();
  u32 rounds_over = 0;

  void finish_if_full(u32 live_threads) {
    if (!round->arrived || round->arrived < (round->expected ? round->expected : live_threads)) return;
    round->over = true;
    rounds_over++;
    round = std::make_shared<Round>();
  }
};

// An instruction that cannot finish yet.
struct Wait {
  const char* kind;  // The kind of finding to give if the wait never ends.
  const Inst* inst;
  std::function<bool()> over;  // Finishes the instruction's work when it gives true.
  std::function<string()> reason;
  bool on_flag = false;  // Whether another cluster could end it.
};

// Lanes of a warp that are at the same instruction.
struct Path {
  u32 pc = 0, lanes = 0;
  bool gathering = false;  // Its next instruction needs lanes that are elsewhere.
  std::shared_ptr<Wait> wait;
};

// What is known about a register slot besides its value.
struct Mark {
  u32 undefined;    // The lanes whose value comes from memory or registers that nothing wrote.
  u32 written_by;   // The number of the wgmma or tcgen05.ld that last had it as a destination.
  u32 read_by;      // The number of the wgmma that last had it as A.
  u32 last_access;  // The count of wgmma fences before the last ordinary access, plus one.
};

// A test of an mbarrier that failed, when the barrier's time was `time` and the warp had run `at` instructions.
struct Poll {
  const Inst* inst;
  const Mbarrier* barrier;
  u32 time;
  u64 at;
};

// What one lane has read from a flag in global memory.
struct FlagRead {
  u64 address, value;
  const u8* data;
  u32 size;

  bool operator==(const FlagRead&) const = default;
};

// An instruction's last reads of flags, when the warp had run `at` instructions, and how often they have been the same.
struct Spin {
  vector<FlagRead> reads;
  u64 at = 0;
  u32 repeats = 0;
};

struct Warp {
  Cluster& cluster;
  Cta& cta;
  u32 id;     // The warp's number in the cluster.
  u32 index;  // Its number in the CTA.
  Lanes* regs;
  Mark* marks;
  u64* counts;
  u32 alive = 0;
  Path path;
  vector<Path> parked;
  Clock clock, fenced;  // `fenced` is the clock at the last fence, which is all that a relaxed arrival publishes.
  // In a strict run: the clock at the last tcgen05.fence::after_thread_sync, and the warp's own finished loads and
  // stores.
  Clock strict_clock;
  vector<Poll> polls;
  std::map<std::pair<const Inst*, u64>, Spin> spins;  // By the instruction and its first address.
  vector<u8> local, local_undefined;
  Queue results;  // wgmma or tcgen05.ld: whatever writes registers asynchronously.
  Queue tensor_stores;
  std::map<u32, Queue> tensor_mmas;  // By issuing lane.
  Groups wgmma_groups;
  CopyGroups bulk_copies, small_copies;
  u32 wgmma_fences = 0, results_seen = 0, register_limit = 0;
  std::shared_ptr<WarpBarrier::Round> cluster_round;
  u64 priority = 0;

  Warp(Cta& cta, u32 index, Lanes* regs, Mark* marks, u64* counts);
  string name() const;
  void report(const char* kind, const Inst& inst, const string& what) const;  // A finding after which the run goes on.
  bool can_run();
  void run_slice();

  void put(u32 slot, const Lanes& values, u32 undefined, u32 lanes) {
    Lanes& to = regs[slot];
    if (lanes == ALL)
      to = values;
    else
      for (u32 lane = 0; lane < WARP; lane++) to[lane] = lanes & LANE_BIT[lane] ? values[lane] : to[lane];
    marks[slot].undefined = (marks[slot].undefined & ~lanes) | (undefined & lanes);
  }
  void fill(u32 slot, u32 value, u32 undefined, u32 lanes) {
    Lanes values;
    std::fill_n(values.v, WARP, value);
    put(slot, values, undefined, lanes);
  }
  u32 undefined(u32 slot) const { return marks[slot].undefined; }
  u64 wide(u32 slot, u32 lane) const { return regs[slot][lane] | u64(regs[slot + 1][lane]) << 32; }
  u64 address(const AddressOperand& operand, u32 lane) const {
    return operand.wide ? wide(operand.slot, lane) + operand.offset : u32(regs[operand.slot][lane] + operand.offset);
  }
  u32 uniform(u32 slot, u32 lanes) const;  // The value that all these lanes must share.

  Epoch now(const Inst& inst) const { return {&inst, clock[id], u16(id), u16(id)}; }
  void tick() { clock.raise(id, clock[id] + 1); }
  void publish(Clock& to) {
    to.join(clock);
    tick();
  }
  void suspend(Wait wait);  // Stops the running path until the wait is over.

  u32 issue(Queue& queue, const Inst& inst, std::function<void(const Pending&)> happen);
  void issue_unordered(const Inst& inst, std::function<void(const Pending&)> happen);
  void await(Queue& queue, u32 number);
  void await_results(u32 number);

  // Order at gpu scope, in flags.cpp. A write that `updates` a flag keeps what earlier ones released through it.
  void fence_globally(bool acquires, bool releases);
  void read_flag(u64 address, bool acquires);
  void write_flag(u64 address, bool releases, bool updates);
  void sleep_if_spinning(const Inst& inst, const vector<FlagRead>& reads);

 private:
  bool choose_path();
  bool gathered(const Inst& inst, u32 lanes);
  void watch_registers(const Inst& inst);
  void pass_on_marks(const Inst& inst);
  u32 special_register(u32 which, u32 lane) const;
};

// A place in the shared memory of some CTA of the cluster.
struct SharedPlace {
  Cta* cta;
  u32 offset;
};

// A CTA's shared and tensor memory, with what of them is unwritten and who has accessed them.
struct CtaMemory {
  vector<u8> shared, shared_undefined;
  vector<Lanes> tensor;          // A cell is 32 lanes of a column: column * 4 + quarter.
  vector<u32> tensor_undefined;  // For each cell.
  Shadow shared_shadow, tensor_shadow;
};

struct Cta {
  Cluster& cluster;
  CtaMemory& memory;
  u32 rank;
  Dim3 index;
  u32 live_warps = 0;
  std::unordered_map<u32, Mbarrier> mbarriers;
  WarpBarrier named_barriers[16];
  u32 free_registers = 0;  // For each thread of one warp.
  struct Allocation {
    u32 columns;
    const Inst* by;
  };
  std::map<u32, Allocation> allocations;  // Tensor memory's, by their first column.
  u32 allocated_units = 0;                // A bit for each 32 columns.
  u32 last_allocation = TMEM_COLUMNS;
  u32 paired_operations = 0;
  bool may_allocate = true;
  Clock at_exit;
  bool lets_next_start_early = false;  // Whether it ran griddepcontrol.launch_dependents before the wait.

  Cta(Cluster& cluster, CtaMemory& memory, u32 rank, Dim3 index);
  string name() const { return describe_cta(index); }
  string describe_shared(u32 offset) const;
  Cta& peer();

  // Finds and checks a shared address. `space` is Shared, Cluster or Generic.
  SharedPlace locate(Space space, u64 address, u32 size, u32 alignment);
  void check_shared(u64 offset, u32 size) const {
    if (offset < SHARED_START || offset + size > memory.shared.size()) outside_shared(offset, size);
  }
  void check_tensor(u32 column, u32 columns) const;
  void write_shared(u32 offset, const void* data, u32 size) {
    memcpy(&memory.shared[offset], data, size);
    memset(&memory.shared_undefined[offset], 0, size);
  }

 private:
  [[noreturn]] void outside_shared(u64 offset, u32 size) const;
};

// The large arrays, kept from one cluster and one launch to the next: fresh pages cost more than a small kernel's run.
struct Storage {
  vector<Lanes> regs;
  vector<Mark> marks;
  vector<CtaMemory> memories;

  void fit(const Launch& launch);
};

// When asynchronous operations happen: at random, as late as they can, or as they are issued.
enum class Timing { Random, Late, Early };

struct Cluster {
  Launch& launch;
  const Program& program;
  u32 number;
  Dim3 index;
  Timing timing;
  std::deque<Cta> ctas;
  std::deque<Warp> warps;
  WarpBarrier barrier;
  u32 live_warps = 0, agents = 0, starting_registers = 0, cta_group = 0;
  u64 steps = 0, steps_allowed;
  bool cancel_failed = false;
  vector<Queue*> queues;
  vector<Pending> unordered;
  vector<Epoch> undefined_reads;
  std::unordered_map<const u8*, Clock> flags;  // What has been released to the cluster through each word of memory.
  // What the flags that its warps have read had been given, what of that they have acquired, and what they have fenced.
  Milestones seen, acquired, released;
  u32 earlier_launches;  // An agent whose only event is the end of the launches before this one.

  struct MapEdit {
    Epoch by;
    bool released;
  };
  std::map<u64, MapEdit> edited_maps;  // The tensor maps in global memory whose edits no fence has acquired yet.

  Cluster(Launch& launch, Storage& storage, u64 number);
  void run();
  bool run_for(u64 slices);  // Stops early if the cluster ends or stalls. Gives whether anything happened.
  bool waits_for_flag() const;
  string positions() const;
  [[noreturn]] void report_stall() const;

  u32 new_agent();
  void use_cta_group(u32 group);
  // The first agents use the generic proxy: each warp, then each warp's cp.async copies. Each of them has a twin, which
  // stands for those of its accesses that a proxy fence has followed.
  u32 generic_agents() const { return 2 * warps.size(); }
  u32 fenced_agent(u32 agent) const { return generic_agents() + agent; }
  void finish(Queue& queue, u32 number);
  void happen(const Pending& operation);
  bool advance();
  [[noreturn]] void blame(const Fault& cause, u32 warp, const Inst& inst) const;
  void note_undefined_read(Epoch by);
  void report_undefined_output(Epoch by, u64 address);

 private:
  u32 patience;  // How many slices a warp's priority lasts, on average.

  Warp* choose_warp();
  void check_exits();
};

// A fault whose message already names the warp and the instruction.
struct BlamedFault : Fault {};

// Signals that an asynchronous operation sends to an mbarrier.
Epoch landing_epoch(SharedPlace barrier, const Pending& operation);
void complete_bytes(SharedPlace barrier, const Pending& operation, u32 bytes);
void expect_arrival(SharedPlace barrier);
void arrive_after(SharedPlace barrier, const Pending& operation);
