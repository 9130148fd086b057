// Named barriers, the cluster's barrier, and fences.
#include "decoder.h"
#include "machine.h"

namespace {

enum BarrierArg { Waits, HasCount, Reduction };
enum ClusterArriveArg { Relaxed };
enum FenceArg { FenceAcquires, FenceReleases };
enum BarrierOperation { BarrierArrive, BarrierSync, BarrierReduce };
enum Reducing { NoReduction, CountTrue, AllTrue, AnyTrue };

void run_converge(Warp&, const Inst&, u32) {}  // All the work is in gathering the lanes.

void run_named_barrier(Warp& warp, const Inst& inst, u32 lanes) {
  Cta& cta = warp.cta;
  u32 id = warp.uniform(inst.in[0], lanes);
  u32 count = inst.arg[HasCount] ? warp.uniform(inst.in[1], lanes) : 0;
  if (id >= std::size(cta.named_barriers)) fault("barrier", "there is no named barrier ", id);
  if (inst.arg[HasCount] && (!count || count % WARP))
    fault("barrier", "a count of ", count, " threads is not whole warps");
  auto round = cta.named_barriers[id].round;
  auto threads = [&cta](u32 count) { return count ? count : cta.live_warps * WARP; };
  if (round->arrived && threads(round->expected) != threads(count)) {
    fault("barrier", "named barrier ", id, " is given ", threads(count), " threads while others wait on it for ",
          threads(round->expected));
  }
  // The run goes on, and counts both arrivals: a kernel that never waits on the barrier again still comes out right.
  if (!inst.arg[Waits] && round->passed >> warp.index & 1 && warp.cluster.launch.is_new(&inst, nullptr))
    warp.report("barrier", inst,
                cat("the warp arrives at named barrier ", id, " again before its last arrival has been met"));
  round->passed |= u32(!inst.arg[Waits]) << warp.index;
  round->expected = count;
  round->arrived += WARP;
  if (inst.arg[Reduction]) {
    round->votes += std::popcount(ballot(warp.regs[inst.in.back()]) & lanes);
    round->voters += std::popcount(lanes);
  }
  warp.publish(round->clock);
  if (Observer* observer = warp.cluster.launch.observer) {
    const WarpBarrier& barrier = cta.named_barriers[id];
    observer->signalled(&barrier, barrier.rounds_over);
    if (inst.arg[Waits]) observer->awaited(&barrier, barrier.rounds_over);
  }
  cta.named_barriers[id].finish_if_full(cta.live_warps * WARP);
  if (!inst.arg[Waits]) return;
  auto all_have_come = [&warp, &inst, round, lanes] {
    if (!round->over) return false;
    warp.clock.join(round->clock);
    u32 results[] = {0, round->votes, round->votes == round->voters, round->votes != 0};
    if (inst.arg[Reduction]) warp.fill(inst.out[0], results[inst.arg[Reduction]], 0, lanes);
    return true;
  };
  auto reason = [=] {
    return cat("named barrier ", id, " (", round->arrived, " of ", threads(round->expected), " threads have arrived)");
  };
  warp.suspend({"deadlock", &inst, all_have_come, reason});
}

void run_cluster_arrive(Warp& warp, const Inst& inst, u32) {
  if (warp.cluster_round) fault("barrier", "the warp arrives at the cluster's barrier twice with no wait between");
  Cluster& cluster = warp.cluster;
  warp.cluster_round = cluster.barrier.round;
  warp.cluster_round->arrived += WARP;
  if (inst.arg[Relaxed])
    warp.cluster_round->clock.join(warp.fenced);
  else
    warp.publish(warp.cluster_round->clock);
  if (Observer* observer = cluster.launch.observer) observer->signalled(&cluster.barrier, cluster.barrier.rounds_over);
  cluster.barrier.finish_if_full(cluster.live_warps * WARP);
}

void run_cluster_wait(Warp& warp, const Inst& inst, u32) {
  if (!warp.cluster_round) fault("deadlock", "the warp waits at the cluster's barrier without having arrived");
  if (Observer* observer = warp.cluster.launch.observer)
    observer->awaited(&warp.cluster.barrier, warp.cluster.barrier.rounds_over - warp.cluster_round->over);
  auto all_have_come = [&warp] {
    if (!warp.cluster_round) return true;  // Another path of the warp has seen the round end.
    if (!warp.cluster_round->over) return false;
    warp.clock.join(warp.cluster_round->clock);
    warp.cluster_round.reset();
    return true;
  };
  auto reason = [&warp] {
    u32 arrived = warp.cluster.barrier.round->arrived / WARP;
    return cat("the cluster's barrier (", arrived, " of ", warp.cluster.live_warps, " warps have arrived)");
  };
  warp.suspend({"deadlock", &inst, all_have_come, reason});
}

// fence.proxy.async covers every ordinary access that the warp can see, so it may stand on either side of a barrier.
void run_proxy_fence(Warp& warp, const Inst&, u32) {
  const Cluster& cluster = warp.cluster;
  for (u32 other = 0; other < cluster.generic_agents(); other++)
    warp.clock.raise(cluster.fenced_agent(other), warp.clock[other]);
  warp.tick();
}

void run_gpu_fence(Warp& warp, const Inst& inst, u32 lanes) {
  warp.fence_globally(inst.arg[FenceAcquires], inst.arg[FenceReleases]);
  run_fence(warp, inst, lanes);
}

void decode_fence(Decoder& d) {
  d.inst.run = run_fence;
  if (d.take("proxy")) {
    if (d.take("tensormap::generic")) return decode_tensor_map_fence(d);
    d.need("async");
    Space space = d.space();
    if (space != Space::Global) d.inst.run = run_proxy_fence;
    return;
  }
  d.take("mbarrier_init");
  d.pick({"sc", "acq_rel"});
  d.inst.arg[FenceReleases] = !d.take("acquire");
  d.inst.arg[FenceAcquires] = !d.take("release");
  d.pick({"sync_restrict::shared::cta", "sync_restrict::shared::cluster"});
  if (d.pick({"gpu", "gl", "sys"}) >= 0)
    d.inst.run = run_gpu_fence;
  else
    d.require(d.pick({"cta", "cluster"}) >= 0);
}

void decode_named_barrier(Decoder& d) {
  Inst& inst = d.inst;
  d.take("cta");
  int kind = d.pick({"arrive", "sync", "red"});
  d.require(kind >= 0);
  bool reduces = kind == BarrierReduce;
  if (reduces) {
    inst.arg[Reduction] = d.pick({"popc", "and", "or"}) + 1;
    d.require(inst.arg[Reduction] != NoReduction);
    bool counts = inst.arg[Reduction] == CountTrue;
    d.need(counts ? "u32" : "pred");
    d.dest(counts ? B32 : PRED);
  }
  d.source(B32);
  inst.arg[HasCount] = d.operands_left() > reduces;
  if (inst.arg[HasCount]) d.source(B32);
  if (reduces) d.source(PRED);
  inst.arg[Waits] = kind != BarrierArrive;
  inst.run = run_named_barrier;
}

}  // namespace

void run_fence(Warp& warp, const Inst&, u32) { warp.publish(warp.fenced); }

bool decode_barrier(Decoder& d) {
  Inst& inst = d.inst;
  if (d.mnemonic == "fence" || d.mnemonic == "membar") {
    decode_fence(d);
    return true;
  }
  if (d.mnemonic != "bar" && d.mnemonic != "barrier") return false;
  if (d.take("warp")) {
    d.need("sync");
    d.member_mask();
    inst.run = run_converge;
    return true;
  }
  d.take("aligned");
  inst.converges = true;
  inst.yields = true;
  if (!d.take("cluster")) {
    decode_named_barrier(d);
  } else if (d.take("arrive")) {
    inst.arg[Relaxed] = d.pick({"release", "relaxed"}) == 1;
    inst.run = run_cluster_arrive;
  } else {
    d.need("wait");
    d.take("acquire");
    inst.run = run_cluster_wait;
  }
  return true;
}
