// Runs one warp: its divergent paths, its guards, and the registers that asynchronous operations hold.
#include "machine.h"

namespace {

constexpr u32 LONGEST_SLICE = 8192;
constexpr u32 MOST_OUTSTANDING = 256;
constexpr u32 STEPS_PER_ISSUE = 16;

}  // namespace

Warp::Warp(Cta& cta, u32 index, Lanes* regs, Mark* marks, u64* counts)
    : cluster(cta.cluster),
      cta(cta),
      id(cta.rank * cta.cluster.launch.warps_per_cta() + index),
      index(index),
      regs(regs),
      marks(marks),
      counts(counts) {
  const Program& program = cluster.program;
  alive = low_bits(cluster.launch.threads() - index * WARP);
  path.lanes = alive;
  priority = cluster.launch.random.next();
  register_limit = cluster.starting_registers;
  local.assign(program.module.local_bytes * WARP, POISON);
  local_undefined.assign(local.size(), 1);
  std::fill_n(marks, program.slots, Mark{ALL, 0, 0, 0});
  for (auto [kind, slot, value] : program.presets) {
    fill(slot, kind == Preset::SharedAddress ? value + (cta.rank << RANK_SHIFT) : value, 0, ALL);
    if (kind == Preset::SpecialRegister)
      for (u32 lane = 0; lane < WARP; lane++) regs[slot][lane] = special_register(value, lane);
  }
  tick();
}

// A lane's value of the special register that is number `which` in SPECIAL_REGISTERS.
u32 Warp::special_register(u32 which, u32 lane) const {
  const Request& request = cluster.launch.request;
  const Dim3 triples[] = {
      unflatten(index * WARP + lane, request.cta), request.cta,     cta.index,     request.grid,
      unflatten(cta.rank, request.cluster),        request.cluster, cluster.index, cluster.launch.clusters};
  if (which < 3 * std::size(triples)) return triples[which / 3][which % 3];
  const u32 singles[] = {
      lane,       index,          cta.rank,           u32(volume(request.cluster)), request.dynamic_shared,
      1u << lane, low_bits(lane), low_bits(lane + 1), ~low_bits(lane + 1),          ~low_bits(lane)};
  return singles[which - 3 * std::size(triples)];
}

string Warp::name() const { return cat("warp ", index, " of ", cta.name()); }

void Warp::report(const char* kind, const Inst& inst, const string& what) const {
  cluster.launch.report(kind, cat(name(), ", ", cluster.program.where(inst), ": ", what));
}

u32 Warp::uniform(u32 slot, u32 lanes) const {
  u32 value = regs[slot][first_lane(lanes)];
  u32 differ = 0;
  for (u32 lane = 0; lane < WARP; lane++) differ |= regs[slot][lane] != value ? LANE_BIT[lane] : 0;
  if (differ & lanes)
    fault("divergence", "lanes ", first_lane(lanes), " and ", first_lane(differ & lanes), " disagree on an operand");
  return value;
}

void Warp::suspend(Wait wait) {
  if (!wait.over()) path.wait = std::make_shared<Wait>(std::move(wait));
}

u32 Warp::issue(Queue& queue, const Inst& inst, std::function<void(const Pending&)> happen) {
  if (queue.agent == NONE) queue.agent = cluster.new_agent();
  if (!queue.issued) cluster.queues.push_back(&queue);
  queue.issued++;
  u32 number = queue.issued;
  queue.pending.push_back({{&inst, number, u16(queue.agent), u16(id)}, clock, {}, std::move(happen)});
  Pending& operation = queue.pending.back();
  operation.clock.raise(queue.agent, number);
  if (cluster.launch.request.strict) {
    operation.strict_clock = strict_clock;
    operation.strict_clock.raise(queue.agent, number);
  }
  tick();
  cluster.steps += STEPS_PER_ISSUE;
  if (cluster.timing == Timing::Early)
    cluster.finish(queue, number);
  else if (queue.pending.size() > MOST_OUTSTANDING)
    cluster.finish(queue, queue.done + 1);
  return number;
}

void Warp::issue_unordered(const Inst& inst, std::function<void(const Pending&)> happen) {
  Pending operation{now(inst), clock, {}, std::move(happen)};
  tick();
  cluster.steps += STEPS_PER_ISSUE;
  if (cluster.timing == Timing::Early) return cluster.happen(operation);
  cluster.unordered.push_back(std::move(operation));
  while (cluster.unordered.size() > MOST_OUTSTANDING) cluster.advance();
}

void Warp::await(Queue& queue, u32 number) {
  if (!number) return;
  cluster.finish(queue, number);
  clock.raise(queue.agent, number);
}

void Warp::await_results(u32 number) {
  // A strict run takes the value of a tcgen05.ld that is used, but no order from it.
  if (cluster.launch.request.strict && !cluster.program.has_wgmma)
    cluster.finish(results, number);
  else
    await(results, number);
  results_seen = std::max(results_seen, number);
}

bool Warp::can_run() {
  auto ready = [](Path& path) {
    if (path.wait && path.wait->over()) path.wait.reset();
    return path.lanes && !path.wait && !path.gathering;
  };
  bool any = ready(path);
  for (Path& other : parked) any |= ready(other);
  return any;
}

// Paths that have met become one, and the one at the lowest instruction goes next.
bool Warp::choose_path() {
  if (path.lanes) parked.push_back(std::move(path));
  path = {};
  for (size_t a = 0; a < parked.size(); a++) {
    for (size_t b = parked.size() - 1; b > a; b--) {
      if (parked[a].pc != parked[b].pc || parked[a].wait || parked[b].wait) continue;
      parked[a].lanes |= parked[b].lanes;
      parked[a].gathering = false;
      parked.erase(parked.begin() + b);
    }
  }
  auto best = parked.end();
  for (auto other = parked.begin(); other != parked.end(); ++other)
    if (!other->wait && !other->gathering && (best == parked.end() || other->pc < best->pc)) best = other;
  if (best == parked.end()) return false;
  path = std::move(*best);
  parked.erase(best);
  return true;
}

// Whether all the lanes that an instruction needs have come to it.
bool Warp::gathered(const Inst& inst, u32 lanes) {
  u32 wanted = alive;
  if (inst.members != NONE) {
    u32 named = 0;
    for (u32 lane = 0; lane < WARP; lane++) named |= lanes & LANE_BIT[lane] ? regs[inst.members][lane] : 0;
    if (lanes & ~named) fault("divergence", "lane ", first_lane(lanes & ~named), " is not in its own member mask");
    wanted &= named;
  }
  if (!(wanted & ~path.lanes)) {
    if (wanted & ~lanes) fault("divergence", "only lanes ", Hex{lanes}, " execute what the whole warp must");
    return true;
  }
  // Lanes may meet at different bar.warp.sync instructions.
  auto at_warp_barrier = [&](const Path& other) {
    return other.gathering && other.lanes & wanted && cluster.program.code[other.pc].opcode == inst.opcode;
  };
  if (inst.opcode != "bar.warp.sync") return false;
  u32 met = path.lanes;
  for (const Path& other : parked) met |= at_warp_barrier(other) ? other.lanes : 0;
  if (wanted & ~met) return false;
  for (Path& other : parked) {
    if (at_warp_barrier(other)) {
      other.pc++;
      other.gathering = false;
    }
  }
  return true;
}

// The compiler's moves vanish in ptxas. So a destination takes over its sources' duties, and nothing is reported.
void Warp::pass_on_marks(const Inst& inst) {
  bool one_each = inst.reads.size() == inst.writes.size();
  for (size_t n = 0; n < inst.writes.size(); n++) {
    Mark& to = marks[inst.writes[n]];
    Mark merged{to.undefined, 0, 0, 0};
    size_t first = one_each ? n : 0;
    size_t end = one_each ? n + 1 : inst.reads.size();
    for (size_t source = first; source < end; source++) {
      const Mark& from = marks[inst.reads[source]];
      merged.written_by = std::max(merged.written_by, from.written_by);
      merged.read_by = std::max(merged.read_by, from.read_by);
      merged.last_access = std::max(merged.last_access, from.last_access);
    }
    cluster.finish(results, std::max(merged.written_by, to.written_by));
    to = merged;
  }
}

// A tcgen05.ld is complete once its result is used. The registers of a wgmma must not be used until it is waited for.
void Warp::watch_registers(const Inst& inst) {
  if (!cluster.program.has_wgmma) {
    for (const vector<u32>* slots : {&inst.reads, &inst.writes}) {
      for (u32 slot : *slots)
        if (marks[slot].written_by > results_seen) await_results(marks[slot].written_by);
    }
    return;
  }
  if (inst.is_wgmma) return;
  if (inst.copies) return pass_on_marks(inst);
  u32 busy = 0;  // The latest wgmma that holds any of the registers.
  for (u32 slot : inst.reads) {
    busy = std::max(busy, marks[slot].written_by);
    marks[slot].last_access = wgmma_fences + 1;
  }
  for (u32 slot : inst.writes) {
    busy = std::max({busy, marks[slot].written_by, marks[slot].read_by});
    marks[slot].last_access = wgmma_fences + 1;
  }
  if (busy <= results_seen) return;
  if (cluster.launch.is_new(&cluster.program.code.back(), nullptr)) {
    report("race", inst, "uses a register of a wgmma.mma_async that no wgmma.wait_group has covered");
  }
}

// Runs the warp until it yields, can go no further, or has had a long slice of time.
void Warp::run_slice() {
  const Inst* code = cluster.program.code.data();
  const Inst* inst = code;
  bool has_wgmma = cluster.program.has_wgmma;
  try {
    for (u32 count = 0; count < LONGEST_SLICE; count++) {
      if ((!parked.empty() || path.gathering) && !choose_path()) return;
      inst = code + path.pc;
      u32 lanes = path.lanes;
      if (inst->guard != NONE) lanes &= ballot(regs[inst->guard]) ^ -u32(inst->guard_negated);
      if (inst->converges && lanes && !gathered(*inst, lanes)) {
        path.gathering = true;
        continue;
      }
      path.pc++;
      cluster.steps++;
      counts[Instructions]++;
      if (!lanes) continue;
      if (has_wgmma || results.issued > results_seen) watch_registers(*inst);
      if (inst->unit != UNITS) counts[inst->unit] += inst->unit == Moves ? 1 : std::popcount(lanes);
      inst->run(*this, *inst, lanes);
      if (inst->yields) return;
    }
  } catch (const BlamedFault&) {
    throw;
  } catch (const Fault& cause) {
    cluster.blame(cause, id, *inst);
  }
  // The warp may be spinning on memory: let everything else go first.
  priority = 0;
  for (Warp& other : cluster.warps)
    if (&other != this && other.priority != ~0ull) other.priority++;
  cluster.advance();
}
