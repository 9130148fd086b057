// Asynchronous writes into the shared memory of a CTA of the cluster: bulk copies and reductions from shared memory,
// and st.async and red.async from registers. Each counts its bytes on an mbarrier in the CTA that it writes.
#include "machine.h"
#include "reduction.h"

namespace {

enum RemoteAddress { RemoteTo, RemoteFrom, RemoteBarrier };
enum RemoteArg { RemoteReduces, RemoteReducer };

struct RemoteWrite {
  SharedPlace to, barrier;
  u32 bytes;

  RemoteWrite(Warp& warp, const Inst& inst, u32 lane, u32 bytes, u32 alignment)
      : to(warp.cta.locate(inst.space, warp.address(inst.address[RemoteTo], lane), bytes, alignment)),
        barrier(warp.cta.locate(inst.space, warp.address(inst.address[RemoteBarrier], lane), 8, 8)),
        bytes(bytes) {
    if (barrier.cta != to.cta)
      fault("invalid", "the mbarrier is in ", barrier.cta->name(), ", and the destination in ", to.cta->name());
    warp.counts[SharedBytes] += bytes;
  }

  // Writes bytes, or combines them with those that are there. Each has a flag that says whether it is undefined.
  void land(const Inst& inst, const Pending& operation, const u8* data, const u8* undefined) const {
    CtaMemory& memory = to.cta->memory;
    int kind = Async | Write | (inst.arg[RemoteReduces] ? Atomic : 0);
    Access access(*to.cta, memory.shared_shadow, operation.clock, landing_epoch(barrier, operation), kind);
    access.touch_bytes(to.offset, bytes);
    if (inst.arg[RemoteReduces]) {
      unpack_reducer(inst.arg[RemoteReducer]).apply_to_array(&memory.shared[to.offset], data, bytes);
      for (u32 n = 0; n < bytes; n++) memory.shared_undefined[to.offset + n] |= undefined[n];
    } else {
      memmove(&memory.shared[to.offset], data, bytes);
      memmove(&memory.shared_undefined[to.offset], undefined, bytes);
    }
  }
};

// The source is free again only for those who know that the destination's mbarrier has counted the bytes.
void copy_between_ctas(const Inst& inst, const RemoteWrite& write, SharedPlace from, const Pending& operation) {
  CtaMemory& source = from.cta->memory;
  Access(*from.cta, source.shared_shadow, operation.clock, landing_epoch(write.barrier, operation), Async | Read)
      .touch_bytes(from.offset, write.bytes);
  from.cta->cluster.steps += write.bytes / 64;
  write.land(inst, operation, &source.shared[from.offset], &source.shared_undefined[from.offset]);
}

void run_cluster_copy(Warp& warp, const Inst& inst, u32 lanes) {
  const Observer* observer = warp.cluster.launch.observer;
  bool moves_data = !observer || !observer->hollow_copies;
  for (u32 lane : Bits{lanes}) {
    u32 bytes = warp.regs[inst.in[0]][lane];
    if (bytes % 16) fault("misaligned", "a bulk copy of ", bytes, " bytes is not in units of 16");
    RemoteWrite write(warp, inst, lane, bytes, 16);
    SharedPlace from = warp.cta.locate(Space::Shared, warp.address(inst.address[RemoteFrom], lane), bytes, 16);
    warp.issue_unordered(inst, [=, &inst](const Pending& operation) {
      if (moves_data) copy_between_ctas(inst, write, from, operation);
      complete_bytes(write.barrier, operation, bytes);
    });
  }
}

void run_async_store(Warp& warp, const Inst& inst, u32 lanes) {
  u32 bytes = 4 * inst.in.size();
  for (u32 lane : Bits{lanes}) {
    RemoteWrite write(warp, inst, lane, bytes, bytes);
    std::array<u8, 16> data{}, undefined{};
    for (u32 n = 0; n < inst.in.size(); n++) {
      memcpy(&data[4 * n], &warp.regs[inst.in[n]][lane], 4);
      memset(&undefined[4 * n], warp.undefined(inst.in[n]) >> lane & 1, 4);
    }
    warp.issue_unordered(inst, [=, &inst](const Pending& operation) {
      write.land(inst, operation, data.data(), undefined.data());
      complete_bytes(write.barrier, operation, bytes);
    });
  }
}

// Gives the type of the elements.
Type decode_remote_reducer(Decoder& d) {
  Reducer reducer = Reducer::decode(d);
  d.require(reducer.is_reduction() && reducer.type.integer());
  d.inst.arg[RemoteReduces] = true;
  d.inst.arg[RemoteReducer] = pack_reducer(reducer);
  return reducer.type;
}

}  // namespace

void decode_cluster_copy(Decoder& d, bool reduces) {
  Inst& inst = d.inst;
  d.need("mbarrier::complete_tx::bytes");
  inst.space = Space::Cluster;
  if (reduces) decode_remote_reducer(d);
  inst.address[RemoteTo] = d.address();
  inst.address[RemoteFrom] = d.address();
  d.source(B32);
  inst.address[RemoteBarrier] = d.address();
  inst.run = run_cluster_copy;
}

void decode_async_store(Decoder& d) {
  Inst& inst = d.inst;
  d.require(inst.space == Space::Cluster || inst.space == Space::Generic, "this state space");
  d.take("cluster");
  u32 count = 1;
  Type type;
  if (d.mnemonic == "red") {
    d.need("relaxed");
    type = decode_remote_reducer(d);
  } else {
    d.take("weak");
    count = 1 << (d.pick({"v2", "v4"}) + 1);
    type = d.type();
  }
  d.require(type.bits >= 32 && count * type.bits <= 128, "this type");
  inst.address[RemoteTo] = d.address();
  d.require(d.sources(type) == count);
  inst.address[RemoteBarrier] = d.address();
  vector<u32> slots;
  for (u32 first : inst.in)
    for (u32 n = 0; n < type.slots(); n++) slots.push_back(first + n);
  inst.in = slots;
  inst.run = run_async_store;
  inst.yields = true;
}
