// mbarriers: phases, arrivals and transaction counts.
#include "decoder.h"
#include "machine.h"

namespace {

enum MbarrierArg { Drops, CountsBytes };

constexpr u32 MOST_COUNT = (1 << 20) - 1;
constexpr u64 LIVE_MBARRIER = 0xffc17fc1ffc17fc1;  // What its bytes hold, so that overwriting them is noticed.
constexpr u32 LONGEST_SPIN = 32;                   // Instructions in a loop that does nothing but poll.

SharedPlace mbarrier_place(Warp& warp, const Inst& inst, u32 lane) {
  return warp.cta.locate(inst.space, warp.address(inst.address[0], lane), 8, 8);
}

string mbarrier_name(SharedPlace place) { return cat("the mbarrier at ", place.cta->describe_shared(place.offset)); }

Mbarrier& mbarrier_at(SharedPlace place) {
  auto found = place.cta->mbarriers.find(place.offset);
  if (found == place.cta->mbarriers.end()) fault("barrier", mbarrier_name(place), " is used before mbarrier.init");
  if (load<u64>(&place.cta->memory.shared[place.offset]) != LIVE_MBARRIER)
    fault("barrier", mbarrier_name(place), " has been overwritten or invalidated");
  return found->second;
}

void touch_mbarrier(SharedPlace place, const Clock& clock, Epoch by, int touch) {
  Access(*place.cta, place.cta->memory.shared_shadow, clock, by, touch).touch_bytes(place.offset, 8);
}

// A wait tells phases apart only by parity. Unless the end of this phase depends on a wait that passed during it, a
// slower warp would have come to that wait too late, and hung.
void check_no_wait_is_lapped(SharedPlace place, Mbarrier& barrier) {
  Cluster& cluster = place.cta->cluster;
  for (Epoch wait : barrier.passed) {
    if (barrier.completed[wait.agent] < wait.time && cluster.launch.is_new(wait.inst, wait.inst)) {
      cluster.launch.report("deadlock",
                            cat(cluster.warps[wait.warp].name(), ", ", cluster.program.where(*wait.inst), ": phase ",
                                barrier.phase, " of ", mbarrier_name(place),
                                " can end before this wait, which then misses the phase that it waits for"));
    }
  }
  barrier.passed.clear();
}

void complete_phase_if_due(SharedPlace place, Mbarrier& barrier) {
  if (Observer* observer = place.cta->cluster.launch.observer) observer->signalled(&barrier, barrier.time);
  if (barrier.pending || barrier.bytes) return;
  barrier.arriving.raise(barrier.agent, barrier.time);
  barrier.time++;
  barrier.completed.join(barrier.arriving);
  barrier.arriving.clear();
  check_no_wait_is_lapped(place, barrier);
  barrier.pending = barrier.expected;
  barrier.phase++;
  barrier.observed = false;
}

void add_bytes(SharedPlace place, Mbarrier& barrier, i64 bytes) {
  barrier.bytes += bytes;
  if (std::abs(barrier.bytes) > MOST_COUNT)
    fault("barrier", "the transaction count of ", mbarrier_name(place), " overflows");
}

void arrive(SharedPlace place, Mbarrier& barrier, u32 count) {
  if (!count || count > barrier.pending) {
    fault("barrier", mbarrier_name(place), " gets ", count, " arrivals in phase ", barrier.phase, ", which lacks ",
          barrier.pending, " of its ", barrier.expected, " and ", barrier.bytes, " bytes");
  }
  if (!barrier.observed && place.cta->cluster.launch.request.strict) {
    fault("barrier", mbarrier_name(place), " gets an arrival in phase ", barrier.phase,
          " before any wait has seen the phase before end");
  }
  barrier.pending -= count;
  complete_phase_if_due(place, barrier);
}

void run_mbarrier_init(Warp& warp, const Inst& inst, u32 lanes) {
  for (u32 lane : Bits{lanes}) {
    SharedPlace place = mbarrier_place(warp, inst, lane);
    u32 count = warp.regs[inst.in[0]][lane];
    if (!count || count > MOST_COUNT) fault("barrier", "an mbarrier cannot expect ", count, " arrivals");
    touch_mbarrier(place, warp.clock, warp.now(inst), Write);
    place.cta->write_shared(place.offset, &LIVE_MBARRIER, 8);
    Mbarrier& barrier = place.cta->mbarriers[place.offset];
    if (barrier.agent == NONE) barrier.agent = warp.cluster.new_agent();
    barrier = {.agent = barrier.agent, .time = barrier.time + 1, .expected = count, .pending = count};
  }
}

void run_mbarrier_invalidate(Warp& warp, const Inst& inst, u32 lanes) {
  for (u32 lane : Bits{lanes}) {
    SharedPlace place = mbarrier_place(warp, inst, lane);
    touch_mbarrier(place, warp.clock, warp.now(inst), Write);
    memset(&place.cta->memory.shared[place.offset], POISON, 8);
    memset(&place.cta->memory.shared_undefined[place.offset], 1, 8);
  }
}

// Calls `act` for each lane with its barrier. `fresh` is false when the lane before had the same one.
template <class F>
void for_each_mbarrier(Warp& warp, const Inst& inst, u32 lanes, F act) {
  SharedPlace place{};
  Mbarrier* barrier = nullptr;
  u64 last = 0;
  for (u32 lane : Bits{lanes}) {
    u64 address = warp.address(inst.address[0], lane);
    bool fresh = !barrier || address != last;
    if (fresh) {
      place = mbarrier_place(warp, inst, lane);
      barrier = &mbarrier_at(place);
      touch_mbarrier(place, warp.clock, warp.now(inst), Signal);
    }
    last = address;
    act(lane, place, *barrier, fresh);
  }
}

void run_mbarrier_arrive(Warp& warp, const Inst& inst, u32 lanes) {
  Lanes state{};
  u32 joined = 0;
  for_each_mbarrier(warp, inst, lanes, [&](u32 lane, SharedPlace place, Mbarrier& barrier, bool fresh) {
    if (fresh || joined != barrier.time) barrier.arriving.join(warp.clock);
    joined = barrier.time;
    state[lane] = barrier.phase;
    u32 count = warp.regs[inst.in[0]][lane];
    if (inst.arg[CountsBytes]) {
      add_bytes(place, barrier, count);
      count = 1;
    }
    if (inst.arg[Drops]) barrier.expected -= std::min(count, barrier.expected);
    arrive(place, barrier, count);
  });
  warp.tick();
  for (u32 slot : inst.writes) warp.put(slot, state, 0, lanes);
}

void run_mbarrier_bytes(Warp& warp, const Inst& inst, u32 lanes) {
  for_each_mbarrier(warp, inst, lanes, [&](u32 lane, SharedPlace place, Mbarrier& barrier, bool) {
    i64 bytes = warp.regs[inst.in[0]][lane];
    warp.publish(barrier.arriving);
    add_bytes(place, barrier, inst.arg[CountsBytes] ? bytes : -bytes);
    complete_phase_if_due(place, barrier);
  });
}

bool any_changed(const vector<Poll>& polls) {
  return std::any_of(polls.begin(), polls.end(), [](const Poll& poll) { return poll.barrier->time != poll.time; });
}

// Says what an mbarrier's present phase still lacks.
string describe_phase(SharedPlace place, const Mbarrier& barrier) {
  string text = cat("phase ", barrier.phase, " (parity ", barrier.phase & 1, ") of ", mbarrier_name(place),
                    ", which lacks ", barrier.pending, " of ", barrier.expected, " arrivals");
  if (barrier.bytes > 0) text += cat(" and ", barrier.bytes, " bytes");
  if (barrier.bytes < 0) text += cat(" and has ", -barrier.bytes, " bytes too many");
  return text;
}

// A failed test gives false, as it may on the hardware. When the same test fails again within a few instructions, the
// lanes are spinning, and they sleep until one of the barriers that they have been testing changes phase.
void poll_failed(Warp& warp, const Inst& inst, SharedPlace place, const Mbarrier& barrier) {
  u64 now = warp.counts[Instructions];
  std::erase_if(warp.polls, [&](const Poll& poll) { return poll.at + LONGEST_SPIN < now; });
  if (any_changed(warp.polls)) warp.polls.clear();
  auto same = [&](const Poll& poll) { return poll.inst == &inst && poll.barrier == &barrier; };
  if (std::none_of(warp.polls.begin(), warp.polls.end(), same))
    return warp.polls.push_back({&inst, &barrier, barrier.time, now});
  auto phase_ended = [polls = warp.polls] { return any_changed(polls); };
  warp.suspend({"deadlock", &inst, phase_ended, [place, &barrier] { return describe_phase(place, barrier); }});
}

void poll_passed(Warp& warp, const Inst& inst, Mbarrier& barrier) {
  if (Observer* observer = warp.cluster.launch.observer) observer->awaited(&barrier, barrier.time - 1);
  warp.clock.join(barrier.completed);
  barrier.observed = true;
  std::erase_if(barrier.passed, [&](Epoch wait) { return wait.warp == warp.id; });
  barrier.passed.push_back(warp.now(inst));
}

void run_mbarrier_test(Warp& warp, const Inst& inst, u32 lanes) {
  Lanes done{};
  bool failed = false;
  for_each_mbarrier(warp, inst, lanes, [&](u32 lane, SharedPlace place, Mbarrier& barrier, bool fresh) {
    done[lane] = (warp.regs[inst.in[0]][lane] ^ barrier.phase) & 1;
    if (done[lane] && (fresh || failed)) poll_passed(warp, inst, barrier);
    if (!done[lane] && !failed) {
      poll_failed(warp, inst, place, barrier);
      failed = true;
    }
  });
  warp.put(inst.out[0], done, 0, lanes);
}

}  // namespace

// What a copy writes becomes visible to those who see the end of the phase in which its bytes were counted.
Epoch landing_epoch(SharedPlace place, const Pending& operation) {
  const Mbarrier& barrier = mbarrier_at(place);
  return {operation.by.inst, barrier.time, u16(barrier.agent), operation.by.warp};
}

void complete_bytes(SharedPlace place, const Pending& operation, u32 bytes) {
  Mbarrier& barrier = mbarrier_at(place);
  touch_mbarrier(place, operation.clock, landing_epoch(place, operation), Signal);
  barrier.arriving.join(operation.clock);
  add_bytes(place, barrier, -i64(bytes));
  complete_phase_if_due(place, barrier);
}

void arrive_after(SharedPlace place, const Pending& operation) {
  Mbarrier& barrier = mbarrier_at(place);
  touch_mbarrier(place, operation.clock, operation.by, Signal | Async);
  barrier.arriving.join(operation.clock);
  arrive(place, barrier, 1);
}

void expect_arrival(SharedPlace place) { mbarrier_at(place).pending++; }

bool decode_mbarrier(Decoder& d) {
  if (d.mnemonic != "mbarrier") return false;
  Inst& inst = d.inst;
  inst.space = d.space();
  d.require(inst.space == Space::Generic || inst.space == Space::Shared || inst.space == Space::Cluster);
  d.need("b64");
  d.pick({"release", "acquire", "relaxed"});
  d.pick({"cta", "cluster"});
  inst.yields = true;
  if (d.take("init")) {
    inst.address[0] = d.address();
    d.source(B32);
    inst.run = run_mbarrier_init;
  } else if (d.take("inval")) {
    inst.address[0] = d.address();
    inst.run = run_mbarrier_invalidate;
  } else if (int kind = d.pick({"arrive", "arrive_drop"}); kind >= 0) {
    inst.arg[Drops] = kind;
    inst.arg[CountsBytes] = d.take("expect_tx");
    if (d.peek().kind != Operand::Address) d.dest(B64);
    inst.address[0] = d.address();
    if (d.operands_left() || inst.arg[CountsBytes])
      d.source(B32);
    else
      d.constant(1);
    inst.run = run_mbarrier_arrive;
  } else if (int kind = d.pick({"complete_tx", "expect_tx"}); kind >= 0) {
    inst.arg[CountsBytes] = kind;
    inst.address[0] = d.address();
    d.source(B32);
    inst.run = run_mbarrier_bytes;
  } else {
    int timed = d.pick({"test_wait", "try_wait"});
    d.require(timed >= 0);
    d.dest(PRED);
    inst.address[0] = d.address();
    bool by_parity = d.take("parity");
    d.source(by_parity ? B32 : B64);  // A state from mbarrier.arrive holds the phase's number.
    if (timed && d.operands_left()) d.source(B32);
    inst.run = run_mbarrier_test;
  }
  return true;
}
