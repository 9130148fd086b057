// What becomes of an instruction once it is issued: in the load and store unit, the tensor cores, the copy engine and
// the barriers.
#include "sm.h"

void Simulator::note_wait(const Warp& warp, const Step& step, Time start, Time end, const Issued& cause) {
  if (end <= start || !cause.warp) return;
  spans.push_back({start, end, cause.at, cause.warp->number, cause.step->event, warp.number, step.event, step.action,
                   cause.step->action, UNITS});
}

void Simulator::note_work(const Issued& issued, Unit unit, Time start, Time end) {
  const Step& step = *issued.step;
  u32 warp = issued.warp->number;
  spans.push_back({start, end, issued.at, warp, step.event, warp, step.event, step.action, step.action, unit});
}

void Simulator::signal(const Issued& issued, Time time) {
  for (const Record* record = issued.records; record < issued.records_end; record++) {
    if (record->kind != RecordKind::Signal) continue;
    Phase& phase = issued.warp->cluster->phases[record->subject];
    if (time >= phase.ends) phase.ends = time, phase.last = issued;
    if (--phase.missing) continue;
    for (const Issued& waiter : phase.waiting) end_wait(waiter, phase);
    phase.waiting = {};
  }
}

// A poll holds its scoreboard until the phase ends, and a barrier holds the whole warp.
void Simulator::await(const Issued& issued) {
  Warp& warp = *issued.warp;
  for (const Record* record = issued.records; record < issued.records_end; record++) {
    if (record->kind != RecordKind::Await) continue;
    if (issued.step->action == Action::Poll && issued.step->result_scoreboard != NO_SCOREBOARD)
      hold(warp, issued.step->result_scoreboard);
    else warp.barriers_open++;
    Phase& phase = warp.cluster->phases[record->subject];
    if (phase.missing) phase.waiting.push_back(issued);
    else end_wait(issued, phase);
  }
}

void Simulator::end_wait(const Issued& waiter, const Phase& phase) {
  Warp& warp = *waiter.warp;
  const Step& step = *waiter.step;
  Time seen = phase.ends;
  if (phase.last.warp && phase.last.warp->sm != warp.sm && phase.last.step->action == Action::Signal)
    seen += k.remote_signal;
  if (step.action == Action::Poll) seen += k.wake_up;
  note_wait(warp, step, waiter.at, seen, phase.last);
  if (step.action == Action::Poll && step.result_scoreboard != NO_SCOREBOARD) {
    release(warp, step.result_scoreboard, seen);
  } else {
    warp.barriers_open--;
    warp.stalled_until = std::max(warp.stalled_until, seen);
  }
  reconsider(warp);
}

// Warpgroups do not interleave their MMAs: one that is waiting for room in the queue keeps it from the others.
bool Simulator::queue_has_room(Warp& warp) {
  Sm& sm = *warp.sm;
  Warp& leader = *warp.leader;
  if (warp.step->action == Action::WarpgroupMma && warp.mmas_issued < leader.mmas_admitted) return true;
  bool has_turn = !sm.queue_owner || sm.queue_owner == &leader;
  if (has_turn && sm.mmas.size() < warp.step->queue_depth) return true;
  if (has_turn) sm.queue_owner = &leader;
  if (warp.queueing_since == NEVER) warp.queueing_since = now, sm.queueing.push_back(&warp);
  return false;
}

void Simulator::admit_mma(const Issued& issued) {
  Warp& warp = *issued.warp;
  Sm& sm = *warp.sm;
  if (warp.queueing_since != NEVER) {
    note_wait(warp, *issued.step, warp.queueing_since, now, {&warp, issued.step, warp.queueing_since});
    warp.queueing_since = NEVER;
    std::erase(sm.queueing, &warp);
  }
  bool by_warpgroup = issued.step->action == Action::WarpgroupMma;
  if (by_warpgroup && warp.mmas_issued < warp.leader->mmas_admitted) {
    for (Mma& mma : sm.mmas)
      if (mma.issued.warp->leader == warp.leader && mma.number == warp.mmas_issued) mma.warps_missing--, mma.issued = issued;
  } else {
    sm.mmas.push_back({issued, warp.mmas_issued, by_warpgroup ? WARPGROUP - 1 : 0});
    warp.leader->mmas_admitted += by_warpgroup;
    sm.queue_owner = nullptr;
    for (Warp* other : sm.queueing) reconsider(*other);
  }
  warp.mmas_issued += by_warpgroup;
  warp.mma_groups_issued += issued.step->closes_group;
  run_next_mma(sm);
}

void Simulator::run_next_mma(Sm& sm) {
  if (sm.mma_running || sm.mmas.empty() || sm.mmas.front().warps_missing) return;
  const Issued& issued = sm.mmas.front().issued;
  const Step& step = *issued.step;
  Time cycles = std::ceil(std::max(step.busy, step.passes));
  sm.mma_running = true;
  at(now + cycles, [this, &sm] { finish_mma(sm); });
  if (!cycles) return;
  note_work(issued, Tensor, now, now + cycles);
  Sm& peer = sms[std::min<size_t>((&sm - sms.data()) ^ step.paired, sms.size() - 1)];
  for (Sm* each : {&sm, &peer}) {
    each->operands_until = now + cycles;
    each->operand_share = step.passes / cycles;
  }
  sm.busy[Tensor] += step.busy;
  sm.busy[SharedMemory] += step.passes;
  if (step.action != Action::WarpgroupMma) return;
  sm.registers_until = now + cycles;
  sm.busy[Issue] += k.mma_issue_share * cycles;
}

void Simulator::finish_mma(Sm& sm) {
  Issued issued = sm.mmas.front().issued;
  const Step& step = *issued.step;
  sm.mmas.pop_front();
  sm.mma_running = false;
  if (step.action == Action::Commit) signal(issued, std::max(now, sm.results_done) + step.latency);
  else sm.results_done = std::max(sm.results_done, now + step.latency);
  if (step.closes_group) {
    Warp& leader = *issued.warp->leader;
    leader.mma_groups.push_back(issued);
    leader.mma_groups_done.push_back(now + step.latency);
    for (u32 n = 0; n < WARPGROUP; n++) reconsider(warps[leader.number + n]);
  }
  for (Warp* warp : sm.queueing) reconsider(*warp);
  run_next_mma(sm);
}

// Gives the time at which the last byte has gone through. The other SMs do the same at about the same moment, so L2
// and DRAM give this one only its share of their bandwidth.
double Simulator::transfer(Sm& sm, const Step& step, bool stores) {
  auto take = [&](double& free, Unit unit, double cycles) {
    sm.busy[unit] += cycles;
    return free = std::max<double>(free, now) + cycles;
  };
  double port = stores ? take(sm.store_port_free, Copies, step.port_bytes / k.store_bytes)
                       : take(sm.load_port_free, Copies, step.port_bytes / k.load_bytes);
  double l2 = take(sm.l2_free, L2, step.l2_bytes / (stores ? k.l2_store_bytes : k.l2_load_bytes));
  double dram = step.dram_bytes ? take(sm.dram_free, Dram, step.dram_bytes / k.dram_bytes) : 0;
  if (stores) return sm.stores_free = std::max(port, l2);  // L2 writes them back later.
  return std::max({port, l2, dram});
}

// Loads, stores and shuffles get the passes of shared memory that the tensor cores leave.
void Simulator::serve_accesses(Sm& sm) {
  double passes = now < sm.operands_until ? std::max(1 - sm.operand_share, k.least_shared_share) : 1;
  while (!sm.accesses.empty() && passes > 0) {
    Access& access = sm.accesses.front();
    double served = std::min(passes, access.passes_left);
    passes -= served;
    access.passes_left -= served;
    if (access.passes_left > 0) return;
    finish_access(access.issued);
    sm.accesses.pop_front();
  }
}

void Simulator::finish_access(const Issued& issued) {
  Warp& warp = *issued.warp;
  const Step& step = *issued.step;
  Time done = now + step.latency;
  warp.accesses_done = done;
  if (step.l2_bytes) done = transfer(*warp.sm, step, step.action == Action::Store) + step.latency;
  if (step.action == Action::CopyIn) warp.copies_done = std::max(warp.copies_done, done);
  release(warp, step.result_scoreboard, done);
  release(warp, step.operand_scoreboard, now + k.operand_release);
  warp.accesses_queued--;
  warp.scheduler->accesses_queued--;
  for (Warp* other : warp.scheduler->warps)
    if (other->ready == NEVER) reconsider(*other);
}

void Simulator::perform(const Issued& issued, Time pipe_start) {
  Warp& warp = *issued.warp;
  Sm& sm = *warp.sm;
  const Step& step = *issued.step;
  Time result = pipe_start + step.latency, operands = pipe_start + k.operand_release;
  switch (step.action) {
    case Action::Compute:
      if (step.pipe == TensorMemory) operands += step.busy;
      break;
    case Action::Shared:
    case Action::Load:
    case Action::Store:
    case Action::CopyIn:
      hold(warp, step.result_scoreboard);
      hold(warp, step.operand_scoreboard);
      warp.accesses_queued++;
      warp.scheduler->accesses_queued++;
      sm.accesses.push_back({issued, step.passes});
      sm.busy[SharedMemory] += step.passes;
      return;
    case Action::CommitCopies:
      result = operands = std::max(result, warp.copies_done);
      warp.copy_groups.push_back(result);
      break;
    case Action::AwaitCopies:
      if (step.passes < warp.copy_groups.size()) note_wait(warp, step, warp.stalled_until, now, warp.last_copy);
      break;
    case Action::Fence: warp.stalled_until = std::max(now, warp.accesses_done) + step.latency; break;
    case Action::Poll: await(issued); break;
    case Action::Signal: signal(issued, result); break;
    case Action::SignalAfterCopies: signal(issued, std::max(result, warp.copies_done)); break;
    case Action::Barrier: signal(issued, result), await(issued); break;
    case Action::AwaitMmas:
      if (step.passes < warp.mma_groups_issued)
        note_wait(warp, step, warp.stalled_until, now, warp.leader->mma_groups[warp.mma_groups_issued - 1 - step.passes]);
      break;
    case Action::WarpgroupMma:
    case Action::TensorMma:
    case Action::Commit:
      admit_mma(issued);
      result = operands;
      break;
    case Action::BulkLoad:
    case Action::BulkStore: {
      bool stores = step.action == Action::BulkStore;
      if (!sm.has_copied) sm.l2_free = sm.dram_free = sm.load_port_free = now + k.first_copy;
      sm.has_copied = true;
      Time done = transfer(sm, step, stores) + step.latency;
      note_work(issued, Copies, now, done);
      signal(issued, done);
      if (stores) warp.copies_done = std::max(warp.copies_done, done), warp.last_copy = issued;
      result = operands;
    }
  }
  hold_until(warp, step.result_scoreboard, result);
  hold_until(warp, step.operand_scoreboard, operands);
}
