// Runs the warps: each scheduler issues at most one instruction a cycle, from a warp whose turn ptxas's stall counts,
// the scoreboards and the pipes allow.
#include "sm.h"

namespace {

constexpr u32 MMA_PERIOD = 4;       // A warpgroup MMA takes its share of the issue slots out of every so many.
constexpr Time OPERAND_WINDOW = 2;  // The cycles in which an instruction's registers must be read from their banks.

bool is_access(Action action) { return action >= Action::Shared && action <= Action::CopyIn; }

// These go the same way as the warp's loads and stores, and cannot overtake them.
bool follows_accesses(Action action) {
  return action == Action::Fence || action == Action::Signal || action == Action::Barrier ||
         action == Action::CommitCopies || action == Action::SignalAfterCopies;
}

}  // namespace

Simulator::Simulator(const Job& job) : job(job), k(job.constants), sms(job.ctas_per_cluster) {
  u64 lines = job.code_size / u64(k.instruction_line) + 2;
  for (Sm& sm : sms) {
    // Code that fits is still cached from the launch before.
    sm.line_used.assign(lines, job.code_size <= k.cached_instructions ? 0 : -1);
    sm.line_arrives.assign(lines, 0);
  }
}

void Simulator::start_cluster() {
  Cluster& cluster = clusters.emplace_back(Cluster{u32(clusters.size())});
  job.cluster_starts[cluster.number] = now;
  size_t first = warps.size();
  for (Sm& sm : sms) {
    for (u32 index = 0; index < job.warps_per_cta; index++) {
      Warp& warp = warps.emplace_back(Warp{u32(warps.size()), &sm, &cluster, &job.warps[warps.size()]});
      warp.scheduler = &sm.schedulers[sm.next_scheduler++ % SCHEDULERS];
      warp.leader = &warps[warp.number - index % WARPGROUP];
      warp.record = warp.script->records;
      warp.stalled_until = now;
      for (const Record* record = warp.record; record < warp.record + warp.script->record_count; record++) {
        if (record->kind == RecordKind::Event) continue;
        if (record->subject >= cluster.phases.size()) cluster.phases.resize(record->subject + 1);
        cluster.phases[record->subject].missing += record->kind == RecordKind::Signal;
      }
    }
  }
  cluster.live_warps = warps.size() - first;
  for (size_t n = first; n < warps.size(); n++) {
    warps[n].scheduler->warps.push_back(&warps[n]);
    if (next_step(warps[n])) reconsider(warps[n]);
  }
}

void Simulator::finish_warp(Warp& warp) {
  warp.step = nullptr;
  warp.ready = NEVER;
  std::erase(warp.scheduler->warps, &warp);
  if (--warp.cluster->live_warps) return;
  job.cluster_ends[warp.cluster->number] = now;
  if (clusters_started == job.clusters) return;
  clusters_started++;
  at(now + k.cta_turnover, [this] { start_cluster(); });
}

// Gives false if the warp has no more.
bool Simulator::next_step(Warp& warp) {
  if (warp.step) warp.step++;
  while (warp.step == warp.route_end) {
    if (warp.routes_begun) warp.script->route_ends[warp.routes_begun - 1] = now;
    if (warp.routes_begun == warp.script->route_count) return finish_warp(warp), false;
    u32 route = warp.script->routes[warp.routes_begun++];
    warp.step = job.steps + job.route_starts[route];
    warp.route_end = job.steps + job.route_starts[route + 1];
  }
  return true;
}

// Something that the warp may be waiting for has changed.
void Simulator::reconsider(Warp& warp) {
  if (!warp.step) return;
  warp.ready = std::max(now, warp.stalled_until);
  warp.scheduler->wake = std::min(warp.scheduler->wake, warp.ready);
}

void Simulator::hold(Warp& warp, u8 scoreboard) {
  if (scoreboard != NO_SCOREBOARD) warp.scoreboard_open[scoreboard]++;
}

void Simulator::release(Warp& warp, u8 scoreboard, Time time) {
  if (scoreboard == NO_SCOREBOARD) return;
  warp.scoreboard_open[scoreboard]--;
  warp.scoreboard_free[scoreboard] = std::max(warp.scoreboard_free[scoreboard], time);
}

// When the line with the warp's next instruction is in the SM's cache, which drops the line used longest ago.
Time Simulator::fetch(Warp& warp) {
  Sm& sm = *warp.sm;
  u32 line = warp.step->place / u32(k.instruction_line);
  if (warp.step->place == NONE || line == warp.fetched_line) return 0;
  warp.fetched_line = line;
  for (u32 wanted : {line, line + 1}) {
    if (sm.line_used[wanted] < 0) {
      if (++sm.lines_cached > k.cached_instructions / k.instruction_line) {
        auto is_older = [](Time one, Time other) { return u64(one) < u64(other); };
        *std::min_element(sm.line_used.begin(), sm.line_used.end(), is_older) = -1;
        sm.lines_cached--;
      }
      sm.fetch_free = std::max<double>(sm.fetch_free, now) + k.line_fetch;
      sm.line_arrives[wanted] = sm.fetch_free;
    }
    sm.line_used[wanted] = now;
  }
  return sm.line_arrives[line];
}

// NEVER if that depends on something that has yet to happen, which must then have the warp reconsidered.
Time Simulator::earliest_issue(Warp& warp, Scheduler& scheduler) {
  const Step& step = *warp.step;
  if (warp.barriers_open) return NEVER;
  Time time = warp.stalled_until = std::max(warp.stalled_until, fetch(warp));
  for (u32 mask = step.awaits; mask; mask &= mask - 1) {
    u32 scoreboard = __builtin_ctz(mask);
    if (warp.scoreboard_open[scoreboard]) return NEVER;
    time = std::max(time, warp.scoreboard_free[scoreboard]);
  }
  if (step.pipe != UNITS) {
    double queued = step.pipe == Special || step.pipe == TensorMemory ? k.special_queue * step.busy : 0;
    time = std::max(time, Time(std::ceil(scheduler.pipe_free[step.pipe] - queued)));
  }
  // A special function takes two cycles to hand over, so it cannot go in the last slot before an MMA's.
  if (step.pipe == Special && now < warp.sm->registers_until && (now + 1) % MMA_PERIOD == 0)
    time = std::max(time, now + 1);
  if (step.action == Action::Compute) return time;
  if (is_access(step.action) && scheduler.accesses_queued >= k.load_store_queue) return NEVER;
  if (follows_accesses(step.action) && warp.accesses_queued) return NEVER;
  if (step.action == Action::Store) return std::max(time, Time(warp.sm->stores_free - k.store_backlog));
  if (step.action == Action::AwaitCopies && step.passes < warp.copy_groups.size())
    return std::max(time, warp.copy_groups[warp.copy_groups.size() - 1 - step.passes]);
  if (step.action == Action::AwaitMmas && step.passes < warp.mma_groups_issued) {
    u32 group = warp.mma_groups_issued - 1 - step.passes;
    return group < warp.leader->mma_groups.size() ? std::max(time, warp.leader->mma_groups_done[group]) : NEVER;
  }
  if (step.queue_depth && time <= now && !queue_has_room(warp)) return NEVER;
  return time;
}

// A warp keeps the scheduler for as long as it can issue and does not yield. Then the one that issued longest ago
// has it.
void Simulator::schedule(Sm& sm, Scheduler& scheduler) {
  u32 mma_slots = k.mma_issue_share * MMA_PERIOD;
  if (now < sm.registers_until && now % MMA_PERIOD < mma_slots) {
    scheduler.wake = now - now % MMA_PERIOD + mma_slots;
    for (Time& free : scheduler.bank_free)
      if (scheduler.blocked_until <= now && free > now) free += scheduler.wake - now;
    scheduler.blocked_until = scheduler.wake;
    return;
  }
  scheduler.wake = std::max(scheduler.bank_free[0], scheduler.bank_free[1]) + 1 - OPERAND_WINDOW;
  if (scheduler.wake > now) return;
  auto can_issue = [&](Warp& warp) { return warp.ready <= now && (warp.ready = earliest_issue(warp, scheduler)) <= now; };
  Warp* chosen = scheduler.greedy && can_issue(*scheduler.greedy) ? scheduler.greedy : nullptr;
  if (!chosen) {
    scheduler.wake = NEVER;
    for (Warp* warp : scheduler.warps) {
      if ((!chosen || warp->last_issue < chosen->last_issue) && can_issue(*warp)) chosen = warp;
      scheduler.wake = std::min(scheduler.wake, warp->ready);
    }
  }
  if (!chosen) return;
  issue(*chosen, scheduler);
  scheduler.wake = now + 1;
}

void Simulator::issue(Warp& warp, Scheduler& scheduler) {
  const Step& step = *warp.step;
  Sm& sm = *warp.sm;
  Issued issued{&warp, &step, now};
  if (step.event != NONE) {
    const Record* end = warp.script->records + warp.script->record_count;
    issued.records = ++warp.record;
    while (warp.record < end && warp.record->kind != RecordKind::Event) warp.record++;
    issued.records_end = warp.record;
  }
  Time pipe_start = now;
  if (step.pipe != UNITS) {
    double start = std::max<double>(now, scheduler.pipe_free[step.pipe]);
    double busy = step.pipe == Special && now < sm.registers_until ? step.busy * k.special_beside_mma : step.busy;
    scheduler.pipe_free[step.pipe] = start + busy;
    sm.busy[step.pipe] += busy / SCHEDULERS;
    pipe_start = start + busy - step.busy;
  }
  for (u32 bank = 0; bank < 2; bank++)
    scheduler.bank_free[bank] = std::max(scheduler.bank_free[bank], now) + step.bank_reads[bank];
  sm.busy[Issue] += 1.0 / SCHEDULERS;
  perform(issued, pipe_start);
  scheduler.greedy = step.yields ? nullptr : &warp;
  warp.last_issue = now;
  warp.ready = warp.stalled_until = std::max(warp.stalled_until, now + step.stall);
  next_step(warp);
}

void Simulator::run() {
  while (clusters_started < std::min(job.resident, job.clusters)) clusters_started++, start_cluster();
  while (now < NEVER) {
    while (!alarms.empty() && alarms.top().at <= now) {
      auto ring = alarms.top().ring;
      alarms.pop();
      ring();
    }
    for (Sm& sm : sms) {
      for (Scheduler& scheduler : sm.schedulers)
        if (scheduler.wake <= now) schedule(sm, scheduler);
      if (!sm.accesses.empty()) serve_accesses(sm);
    }
    Time next = alarms.empty() ? NEVER : alarms.top().at;
    for (Sm& sm : sms) {
      for (Scheduler& scheduler : sm.schedulers) next = std::min(next, scheduler.wake);
      if (!sm.accesses.empty()) next = now;
    }
    now = std::max(next, now + 1);
  }
  Time& end = job.cluster_ends[clusters.size() - 1];
  if (end >= 0) end = std::max<Time>(end, sms[0].stores_free);
  std::copy_n(sms[0].busy, UNITS, job.busy);
  job.deliver_spans(spans.data(), spans.size());
}

extern "C" [[gnu::visibility("default")]] void simulate(const Job* job) { Simulator(*job).run(); }
