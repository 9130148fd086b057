// Asynchronous copies: TMA with and without a tensor map, and the older cp.async.
#include "decoder.h"
#include "machine.h"
#include "tensor_map.h"

namespace {

enum CopyArg { Rank, Multicasts, CopyCtaGroup, CopyBytes, SizeIsPredicate };
enum CopyAddress { SharedSide, GlobalSide, BarrierSide };
enum GroupArg { IsBulk, Recent };
enum GroupOperation { CommitGroup, WaitGroup, WaitAll };
enum ArriveArg { AddsOwnArrival };

// What a bulk copy moves between shared and global memory, as rows that are contiguous in the latter.
struct Transfer {
  u32 bytes, row_bytes, swizzle_bytes;
  struct Row {
    u64 address;     // Of byte `first`.
    u32 first, end;  // The part of the row that lies within the tensor.
    bool operator==(const Row&) const = default;
  };
  vector<Row> rows;
  bool operator==(const Transfer&) const = default;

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

TensorMap read_tensor_map(Warp& warp, u64 address) {
  Launch& launch = warp.cluster.launch;
  if (address % 64) fault("misaligned", "the tensor map at ", Hex{address}, " is not aligned to 64 bytes");
  u64 offset = address - window(Space::Param);
  bool in_params = offset < launch.params.size() && launch.params.size() - offset >= TensorMap::BYTES;
  return TensorMap(in_params ? &launch.params[offset] : launch.global(address, TensorMap::BYTES));
}

Transfer plan_transfer(Warp& warp, const Inst& inst, u32 lane) {
  u64 address = warp.address(inst.address[GlobalSide], lane);
  if (!inst.arg[Rank]) {
    u32 bytes = warp.regs[inst.in[0]][lane];
    if (address % 16 || bytes % 16)
      fault("misaligned", "a bulk copy of ", bytes, " bytes at ", Hex{address}, " is not in units of 16");
    return {bytes, bytes, 16, {{address, 0, bytes}}};
  }
  TensorMap map = read_tensor_map(warp, address);
  if (map.rank != inst.arg[Rank])
    fault("invalid", "the tensor map has ", map.rank, " dimensions, not ", inst.arg[Rank]);
  i64 corner[5] = {};
  for (u32 axis = 0; axis < map.rank; axis++) corner[axis] = i32(warp.regs[inst.in[axis]][lane]);
  if (corner[0] * map.element_bytes % 16)
    fault("misaligned", "the box starts at element ", corner[0], ", which is not on a 16-byte boundary");
  i64 first = std::clamp<i64>(-corner[0], 0, map.box[0]);
  i64 end = std::clamp<i64>(i64(map.sizes[0]) - corner[0], first, map.box[0]);
  Transfer transfer{map.box_bytes(), map.row_bytes(), map.swizzle_bytes, {}};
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
  Access access(*to.cta, memory.shared_shadow, operation.clock, landing_epoch(barrier, operation), Async | Write);
  transfer.for_each_piece(*to.cta, to.offset, [&](u32 offset, u32 skip, u32 size, const u8* global, u64) {
    access.touch(offset / 16, 0xffff);
    if (size == 16) return to.cta->write_shared(offset, global, 16);
    u8 piece[16] = {};
    if (size) memcpy(piece + skip, global, size);
    to.cta->write_shared(offset, piece, 16);
  });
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
void write_out(const Transfer& transfer, SharedPlace from, const Pending& operation) {
  CtaMemory& memory = from.cta->memory;
  Access access(*from.cta, memory.shared_shadow, operation.clock, operation.by, Async | Read);
  transfer.for_each_piece(*from.cta, from.offset, [&](u32 offset, u32 skip, u32 size, u8* global, u64 address) {
    if (!size) return;
    access.touch(offset / 16, low_bits(size) << skip);
    memcpy(global, &memory.shared[offset + skip], size);
    if (!memchr(&memory.shared_undefined[offset + skip], 1, size)) return;
    from.cta->cluster.note_undefined_read(operation.by);
    from.cta->cluster.report_undefined_output(operation.by, address);
  });
}

void run_bulk_store(Warp& warp, const Inst& inst, u32 lanes) {
  CopyGroups& copies = warp.bulk_copies;
  // When every lane issues the same store, it is made once.
  auto same_operands = [&](u32 a, u32 b) {
    auto same = [&](u32 slot) { return warp.regs[slot][a] == warp.regs[slot][b]; };
    return std::all_of(inst.reads.begin(), inst.reads.end(), same) &&
           warp.address(inst.address[GlobalSide], a) == warp.address(inst.address[GlobalSide], b);
  };
  for (u32 lane : Bits{lanes}) {
    if (lane != first_lane(lanes) && same_operands(lane, first_lane(lanes))) {
      copies.last[lane] = copies.last[first_lane(lanes)];
      continue;
    }
    Transfer transfer = plan_transfer(warp, inst, lane);
    SharedPlace from = shared_side(warp, inst, lane, transfer);
    warp.counts[GlobalBytes] += bytes_inside(transfer);
    warp.counts[SharedBytes] += transfer.bytes;
    auto store = [transfer = std::move(transfer), from](const Pending& operation) {
      write_out(transfer, from, operation);
    };
    copies.last[lane] = warp.issue(copies.queue, inst, std::move(store));
  }
}

void run_small_copy(Warp& warp, const Inst& inst, u32 lanes) {
  struct Piece {
    u32 offset, size;
    const u8* from;
  };
  vector<Piece> pieces;
  u32 bytes = inst.arg[CopyBytes];
  for (u32 lane : Bits{lanes}) {
    u32 size = warp.regs[inst.in[0]][lane];
    if (inst.arg[SizeIsPredicate]) size = size & 1 ? 0 : bytes;  // The predicate says to ignore the source.
    u64 address = warp.address(inst.address[GlobalSide], lane);
    if (size > bytes) fault("invalid", "lane ", lane, " copies ", size, " bytes into ", bytes);
    if (size && address % bytes)
      fault("misaligned", "lane ", lane, "'s address ", Hex{address}, " is not aligned to ", bytes, " bytes");
    u32 offset = warp.cta.locate(inst.space, warp.address(inst.address[SharedSide], lane), bytes, bytes).offset;
    pieces.push_back({offset, size, size ? warp.cluster.launch.global(address, size) : nullptr});
    warp.counts[GlobalBytes] += size;
    warp.counts[SharedBytes] += bytes;
  }
  auto copy = [pieces = std::move(pieces), bytes, &cta = warp.cta](const Pending& operation) {
    Access access(cta, cta.memory.shared_shadow, operation.clock, operation.by, Write);
    for (auto [offset, size, from] : pieces) {
      u8 piece[16] = {};
      if (size) memcpy(piece, from, size);
      access.touch_bytes(offset, bytes);
      cta.write_shared(offset, piece, bytes);
    }
  };
  u32 number = warp.issue(warp.small_copies.queue, inst, std::move(copy));
  for (u32 lane : Bits{lanes}) warp.small_copies.last[lane] = number;
}

void run_arrive_after_copies(Warp& warp, const Inst& inst, u32 lanes) {
  for (u32 lane : Bits{lanes}) {
    SharedPlace barrier = warp.cta.locate(inst.space, warp.address(inst.address[BarrierSide], lane), 8, 8);
    if (inst.arg[AddsOwnArrival]) expect_arrival(barrier);
    warp.issue(warp.small_copies.queue, inst,
               [barrier](const Pending& operation) { arrive_after(barrier, operation); });
  }
}

void run_commit_copies(Warp& warp, const Inst& inst, u32 lanes) {
  CopyGroups& copies = inst.arg[IsBulk] ? warp.bulk_copies : warp.small_copies;
  for (u32 lane : Bits{lanes}) copies.groups[lane].commit(copies.last[lane]);
}

void run_wait_for_copies(Warp& warp, const Inst& inst, u32 lanes) {
  CopyGroups& copies = inst.arg[IsBulk] ? warp.bulk_copies : warp.small_copies;
  bool all = inst.arg[Recent] == NONE;
  if (all) run_commit_copies(warp, inst, lanes);
  for (u32 lane : Bits{lanes}) warp.await(copies.queue, copies.groups[lane].all_but(all ? 0 : inst.arg[Recent]));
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

void decode_bulk_copy(Decoder& d) {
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
  bool loads = from == Space::Global;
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

void decode_small_copy(Decoder& d, bool hinted) {
  Inst& inst = d.inst;
  int cache_level = d.pick({"ca", "cg"});
  inst.space = d.space();
  Space from = d.space();
  d.require(cache_level >= 0 && inst.space == Space::Shared && from == Space::Global);
  d.pick({"L2::64B", "L2::128B", "L2::256B"});
  inst.address[SharedSide] = d.address();
  inst.address[GlobalSide] = d.address();
  i64 bytes = d.immediate();
  d.require(bytes == 4 || bytes == 8 || bytes == 16);
  inst.arg[CopyBytes] = bytes;
  if (d.operands_left() <= hinted) {
    d.constant(bytes);
  } else {
    inst.arg[SizeIsPredicate] = d.is_predicate(d.peek());
    d.source(inst.arg[SizeIsPredicate] ? PRED : B32);
  }
  inst.run = run_small_copy;
}

}  // namespace

bool decode_copy(Decoder& d) {
  if (d.mnemonic != "cp") return false;
  Inst& inst = d.inst;
  d.need("async");
  d.require(!d.take("reduce"), "the modifier .reduce");
  bool bulk = d.take("bulk");
  inst.yields = true;
  if (int kind = d.pick({"commit_group", "wait_group", "wait_all"}); kind >= 0) {
    i64 recent = 0;
    if (kind == WaitGroup) {
      if (bulk) d.take("read");
      recent = d.immediate();
    }
    d.require(recent >= 0 && recent < Groups::KEPT, "this many groups");
    inst.arg[IsBulk] = bulk;
    inst.arg[Recent] = kind == WaitAll ? NONE : recent;
    inst.run = kind == CommitGroup ? run_commit_copies : run_wait_for_copies;
    return true;
  }
  if (!bulk && d.take("mbarrier")) {
    d.need("arrive");
    d.need("b64");
    inst.arg[AddsOwnArrival] = !d.take("noinc");
    inst.space = d.pick({"shared", "shared::cta"}) < 0 ? Space::Generic : Space::Shared;
    inst.address[BarrierSide] = d.address();
    inst.run = run_arrive_after_copies;
    return true;
  }
  bool hinted = d.take("L2::cache_hint");
  if (bulk)
    decode_bulk_copy(d);
  else
    decode_small_copy(d, hinted);
  if (hinted) d.operand();
  return true;
}
