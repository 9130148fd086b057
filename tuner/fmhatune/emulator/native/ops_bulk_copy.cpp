// TMA's copies and reductions between global and shared memory, with and without a tensor map.
#include "machine.h"
#include "reduction.h"
#include "tensor_map.h"

namespace {

enum BulkCopyArg { Rank, Multicasts, CopyCtaGroup, Reduces, CopyReducer };

// What a bulk copy moves between shared and global memory, as rows that are contiguous in the latter.
struct Transfer {
  u32 bytes, row_bytes, swizzle_bytes;
  struct Row {
    u64 address;     // Of byte `first`.
    u32 first, end;  // The part of the row that lies within the tensor.
  };
  vector<Row> rows;
  Type element = B32;  // As the tensor map has it, if there is one.

  // Calls `act` for each 16 bytes of shared memory, with the part of it that global memory has, and where.
  template <class F>
  void for_each_piece(Cta& cta, u32 start, F act) const {
    if (const Observer* observer = cta.cluster.launch.observer; observer && observer->hollow_copies) return;
    cta.cluster.steps += bytes / 64;
    for (const Row& row : rows) {
      u8* global = row.first < row.end ? cta.cluster.launch.global(row.address, row.end - row.first) : nullptr;
      for (u32 at = 0; at < row_bytes; at += 16) {
        u32 offset = swizzled(start + at, swizzle_bytes);
        u32 first = std::max(at, row.first);
        u32 end = std::min(at + 16, row.end);
        cta.check_shared(offset, 16);
        if (first < end)
          act(offset, first - at, end - first, global + (first - row.first), row.address + (first - row.first));
        else
          act(offset, 0, 0, nullptr, 0);
      }
      start += row_bytes;
    }
  }
};

// The type of a tensor map's elements, for a reduction.
Type element_type(const TensorMap& map) {
  constexpr Type TYPES[] = {{Type::Unsigned, 8},
                            {Type::Unsigned, 16},
                            {Type::Unsigned, 32},
                            {Type::Signed, 32},
                            {Type::Unsigned, 64},
                            {Type::Signed, 64},
                            {Type::Half, 16},
                            F32,
                            F32,
                            {Type::Float, 64},
                            {Type::BFloat, 16}};
  return TYPES[map.element_type];
}

Transfer plan_transfer(Warp& warp, const Inst& inst, u32 lane) {
  u64 address = warp.address(inst.address[GlobalSide], lane);
  if (!inst.arg[Rank]) {
    u32 bytes = warp.regs[inst.in[0]][lane];
    if (address % 16 || bytes % 16)
      fault("misaligned", "a bulk copy of ", bytes, " bytes at ", Hex{address}, " is not in units of 16");
    return {bytes, bytes, 16, {{address, 0, bytes}}};
  }
  TensorMap map = read_tensor_map(warp, inst, address);
  if (map.rank != inst.arg[Rank])
    fault("invalid", "the tensor map has ", map.rank, " dimensions, not ", inst.arg[Rank]);
  i64 corner[5] = {};
  for (u32 axis = 0; axis < map.rank; axis++) corner[axis] = i32(warp.regs[inst.in[axis]][lane]);
  if (corner[0] * map.element_bytes % 16)
    fault("misaligned", "the box starts at element ", corner[0], ", which is not on a 16-byte boundary");
  i64 first = std::clamp<i64>(-corner[0], 0, map.box[0]);
  i64 end = std::clamp<i64>(i64(map.sizes[0]) - corner[0], first, map.box[0]);
  Transfer transfer{map.box_bytes(), map.row_bytes(), map.swizzle_bytes, {}, element_type(map)};
  transfer.rows.reserve(map.rows());
  u32 at[5] = {};
  for (u32 n = 0; n < map.rows(); n++) {
    u64 start = map.address + (corner[0] + first) * map.element_bytes;
    bool inside = true;
    for (u32 axis = 1; axis < map.rank; axis++) {
      u64 index = corner[axis] + at[axis];
      inside &= index < map.sizes[axis];
      start += index * map.strides[axis];
    }
    transfer.rows.push_back({start, u32(first * map.element_bytes), u32((inside ? end : first) * map.element_bytes)});
    for (u32 axis = 1; axis < 5; axis++) {
      at[axis]++;
      if (at[axis] < map.box[axis]) break;
      at[axis] = 0;
    }
  }
  return transfer;
}

SharedPlace shared_side(Warp& warp, const Inst& inst, u32 lane, const Transfer& transfer) {
  return warp.cta.locate(inst.space, warp.address(inst.address[SharedSide], lane), transfer.bytes,
                         inst.arg[Rank] ? 128 : 16);
}

// Completes a bulk load in one CTA: writes its shared memory, and counts the bytes on the mbarrier.
void land(const Transfer& transfer, SharedPlace to, SharedPlace barrier, const Pending& operation) {
  CtaMemory& memory = to.cta->memory;
  Epoch landing = landing_epoch(barrier, operation);
  Access access(*to.cta, memory.shared_shadow, operation.clock, landing, Async | Write);
  transfer.for_each_piece(*to.cta, to.offset, [&](u32 offset, u32 skip, u32 size, const u8* global, u64) {
    access.touch(offset / 16, 0xffff);
    if (size == 16) return to.cta->write_shared(offset, global, 16);
    u8 piece[16] = {};
    if (size) memcpy(piece + skip, global, size);
    to.cta->write_shared(offset, piece, 16);
  });
  GlobalAccess source(to.cta->cluster, operation.clock, landing, Loads);
  for (const Transfer::Row& row : transfer.rows)
    if (row.first < row.end) source.touch(row.address, row.end - row.first);
  complete_bytes(barrier, operation, transfer.bytes);
}

u32 bytes_inside(const Transfer& transfer) {
  u32 bytes = 0;
  for (const Transfer::Row& row : transfer.rows) bytes += row.end - row.first;
  return bytes;
}

void run_bulk_load(Warp& warp, const Inst& inst, u32 lanes) {
  auto& ctas = warp.cluster.ctas;
  for (u32 lane : Bits{lanes}) {
    auto transfer = std::make_shared<Transfer>(plan_transfer(warp, inst, lane));
    SharedPlace to = shared_side(warp, inst, lane, *transfer);
    SharedPlace barrier = warp.cta.locate(Space::Cluster, warp.address(inst.address[BarrierSide], lane), 8, 8);
    u32 targets = inst.arg[Multicasts] ? warp.regs[inst.in.back()][lane] & 0xffff : 1u << to.cta->rank;
    if (!targets || targets >> ctas.size())
      fault("bounds", "the multicast mask ", Hex{targets}, " does not fit the cluster");
    bool paired = inst.arg[CopyCtaGroup] == 2;
    if (!inst.arg[Multicasts] && (barrier.cta->rank ^ to.cta->rank) > paired)
      fault("invalid", "the mbarrier is in ", barrier.cta->name(), ", and the destination in ", to.cta->name());
    warp.counts[GlobalBytes] += bytes_inside(*transfer);
    for (u32 rank : Bits{targets}) {
      // In a pair, the signal goes to whichever of the two has the parity of the CTA that the address names.
      Cta* signalled = paired && (rank ^ barrier.cta->rank) & 1 ? &ctas[rank].peer() : &ctas[rank];
      warp.counts[SharedBytes] += transfer->bytes;
      warp.issue_unordered(inst, [=, target = &ctas[rank]](const Pending& operation) {
        land(*transfer, {target, to.offset}, {signalled, barrier.offset}, operation);
      });
    }
  }
}

// Completes a bulk store: reads shared memory, and writes the part of the box that lies within the tensor.
// With a reducer, it combines the elements with those in global memory.
void write_out(const Transfer& transfer, SharedPlace from, std::optional<Reducer> reducer, const Pending& operation) {
  CtaMemory& memory = from.cta->memory;
  Access access(*from.cta, memory.shared_shadow, operation.clock, operation.by, Async | Read);
  Cluster& cluster = from.cta->cluster;
  Epoch writing = operation.by;
  writing.agent = cluster.warps[writing.warp].bulk_copies.writing_agent;
  Clock clock = operation.clock;
  // By the manual, a store's writes may pass those of the warp's earlier stores.
  if (!cluster.launch.request.strict) clock.raise(writing.agent, writing.time);
  GlobalAccess target(cluster, clock, writing, BulkStore | (reducer ? reducer->touch() : Stores));
  transfer.for_each_piece(*from.cta, from.offset, [&](u32 offset, u32 skip, u32 size, u8* global, u64 address) {
    if (!size) return;
    access.touch(offset / 16, low_bits(size) << skip);
    target.touch(address, size, global, &memory.shared[offset + skip]);
    if (reducer)
      reducer->apply_to_array(global, &memory.shared[offset + skip], size);
    else
      memcpy(global, &memory.shared[offset + skip], size);
    if (!memchr(&memory.shared_undefined[offset + skip], 1, size)) return;
    cluster.note_undefined_read(operation.by);
    cluster.report_undefined_output(operation.by, address);
  });
}

std::optional<Reducer> reducer_of(const Inst& inst, const Transfer& transfer) {
  if (!inst.arg[Reduces]) return std::nullopt;
  Reducer reducer = unpack_reducer(inst.arg[CopyReducer]);
  if (inst.arg[Rank]) reducer.type = transfer.element;
  if (!reducer.is_defined() || !reducer.is_reduction())
    fault("invalid", "elements of this type have no such reduction");
  return reducer;
}

void run_bulk_store(Warp& warp, const Inst& inst, u32 lanes) {
  CopyGroups& copies = warp.bulk_copies;
  if (copies.writing_agent == NONE) copies.writing_agent = warp.cluster.new_agent();
  // When every lane issues the same store, it is made once. A reduction counts each time.
  auto same_operands = [&](u32 a, u32 b) {
    auto same = [&](u32 slot) { return warp.regs[slot][a] == warp.regs[slot][b]; };
    return std::all_of(inst.reads.begin(), inst.reads.end(), same) &&
           warp.address(inst.address[GlobalSide], a) == warp.address(inst.address[GlobalSide], b);
  };
  for (u32 lane : Bits{lanes}) {
    if (!inst.arg[Reduces] && lane != first_lane(lanes) && same_operands(lane, first_lane(lanes))) {
      copies.last[lane] = copies.last[first_lane(lanes)];
      continue;
    }
    Transfer transfer = plan_transfer(warp, inst, lane);
    SharedPlace from = shared_side(warp, inst, lane, transfer);
    warp.counts[GlobalBytes] += bytes_inside(transfer);
    warp.counts[SharedBytes] += transfer.bytes;
    std::optional<Reducer> reducer = reducer_of(inst, transfer);
    auto store = [transfer = std::move(transfer), from, reducer](const Pending& operation) {
      write_out(transfer, from, reducer, operation);
    };
    copies.last[lane] = warp.issue(copies.queue, inst, std::move(store));
  }
}

void decode_global_side(Decoder& d) {
  Inst& inst = d.inst;
  if (!inst.arg[Rank]) {
    inst.address[GlobalSide] = d.address();
    return;
  }
  const Operand& box = d.operand();
  d.require(box.kind == Operand::Address && box.items.size() >= 2);
  inst.address[GlobalSide] = d.address(box.items[0]);
  if (box.items[1].kind == Operand::List)
    for (const Operand& item : box.items[1].items) d.source(item, B32);
  else
    for (size_t n = 1; n < box.items.size(); n++) d.source(box.items[n], B32);
  d.require(inst.in.size() == inst.arg[Rank], "this number of coordinates");
}

}  // namespace

void decode_bulk_copy(Decoder& d, bool reduces) {
  Inst& inst = d.inst;
  if (d.take("tensor")) {
    inst.arg[Rank] = d.pick({"1d", "2d", "3d", "4d", "5d"}) + 1;
    d.require(inst.arg[Rank]);
    d.take("tile");
  }
  if (d.take("prefetch")) {  // It only warms the cache.
    d.need("L2");
    d.need("global");
    decode_global_side(d);
    if (!inst.arg[Rank]) d.source(B32);
    inst.run = [](Warp&, const Inst&, u32) {};
    return;
  }
  Space to = d.space();
  Space from = d.space();
  if (to == Space::Cluster && from == Space::Shared && !inst.arg[Rank]) return decode_cluster_copy(d, reduces);
  bool loads = from == Space::Global;
  if (reduces) {
    d.require(!loads, "this direction");
    inst.arg[Reduces] = true;
    d.program.communicates = true;
    if (inst.arg[Rank])
      inst.arg[CopyReducer] = pack_reducer({Reducer::decode_operation(d), B32});
    else
      inst.arg[CopyReducer] = pack_reducer(Reducer::decode(d));
  }
  inst.space = loads ? to : from;
  d.require(loads ? to == Space::Shared || to == Space::Cluster : to == Space::Global && from == Space::Shared,
            "this direction");
  if (loads) inst.address[SharedSide] = d.address();
  decode_global_side(d);
  if (!loads) inst.address[SharedSide] = d.address();
  if (!inst.arg[Rank]) d.source(B32);
  d.need(loads ? "mbarrier::complete_tx::bytes" : "bulk_group");
  inst.run = loads ? run_bulk_load : run_bulk_store;
  if (!loads) return;
  inst.address[BarrierSide] = d.address();
  inst.arg[CopyCtaGroup] = d.cta_group();
  inst.arg[Multicasts] = d.take("multicast::cluster");
  if (inst.arg[Multicasts]) d.source(B16);
}
