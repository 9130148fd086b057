// Cluster launch control: a running cluster takes over the work of one that has not started.
#include "decoder.h"
#include "machine.h"

namespace {

enum TryCancelArg { TellsEveryCta };
enum QueryCancelArg { FirstQuery };

enum Query { FirstCtaX, FirstCtaY, FirstCtaZ, IsCancelled };

// The manual calls the response opaque, but NVIDIA's own kernels read it as {x, y | z << 16, valid}, where x, y and z
// are the index of the cancelled cluster's first CTA.
struct ResponseBits {
  u32 word, first, count;
};
constexpr ResponseBits RESPONSE_FIELDS[] = {{0, 0, 32}, {1, 0, 16}, {1, 16, 16}, {2, 0, 1}};  // By Query.

void run_try_cancel(Warp& warp, const Inst& inst, u32 lanes) {
  Cluster& cluster = warp.cluster;
  Launch& launch = cluster.launch;
  for (u32 lane : Bits{lanes}) {
    u32 offset = warp.cta.locate(inst.space, warp.address(inst.address[0], lane), 16, 16).offset;
    u32 barrier = warp.cta.locate(inst.space, warp.address(inst.address[1], lane), 8, 8).offset;
    std::array<u32, 4> response{};
    std::optional<u64> cancelled;
    if (!cluster.cancel_failed) cancelled = launch.cancel_cluster();
    cluster.cancel_failed = !cancelled;
    if (cancelled) {
      Dim3 index = unflatten(*cancelled, launch.clusters);
      for (u32 axis = 0; axis < 3; axis++) {
        u32 first_cta = index[axis] * launch.request.cluster[axis];
        response[RESPONSE_FIELDS[axis].word] |= first_cta << RESPONSE_FIELDS[axis].first;
      }
      response[RESPONSE_FIELDS[IsCancelled].word] = 1;
      cluster.steps_allowed = cluster.steps + launch.request.step_limit;
    }
    for (Cta& cta : cluster.ctas) {
      if (!inst.arg[TellsEveryCta] && &cta != &warp.cta) continue;
      warp.issue_unordered(inst, [=, &cta](const Pending& operation) {
        Epoch by = landing_epoch({&cta, barrier}, operation);
        Access(cta, cta.memory.shared_shadow, operation.clock, by, Async | Write).touch_bytes(offset, 16);
        cta.write_shared(offset, response.data(), 16);
        complete_bytes({&cta, barrier}, operation, 16);
      });
    }
  }
}

void run_query_cancel(Warp& warp, const Inst& inst, u32 lanes) {
  for (u32 n = 0; n < inst.out.size(); n++) {
    auto [word, first, count] = RESPONSE_FIELDS[inst.arg[FirstQuery] + n];
    u32 slot = inst.in[0] + word;
    Lanes result;
    for (u32 lane = 0; lane < WARP; lane++) result[lane] = field(warp.regs[slot][lane], first, count);
    warp.put(inst.out[n], result, warp.undefined(slot), lanes);
  }
}

}  // namespace

bool decode_launch_control(Decoder& d) {
  if (d.mnemonic != "clusterlaunchcontrol") return false;
  Inst& inst = d.inst;
  d.need("b128");
  if (d.take("try_cancel")) {
    d.need("async");
    d.need("mbarrier::complete_tx::bytes");
    inst.space = d.take("shared::cta") ? Space::Shared : Space::Generic;
    inst.arg[TellsEveryCta] = d.take("multicast::cluster::all");
    inst.address[0] = d.address();
    inst.address[1] = d.address();
    inst.run = run_try_cancel;
    inst.yields = true;
    return true;
  }
  d.need("query_cancel");
  int query = d.pick({"get_first_ctaid::x", "get_first_ctaid::y", "get_first_ctaid::z", "is_canceled"});
  if (query == IsCancelled) {
    d.need("pred");
    d.dest(PRED);
  } else {
    if (query < 0) {
      d.need("get_first_ctaid");
      d.need("v4");
    }
    d.need("b32");
    d.require(d.dests(B32) == (query < 0 ? 4 : 1));
  }
  d.source(B128);
  inst.arg[FirstQuery] = std::max(query, 0);
  inst.run = run_query_cancel;
  return true;
}
