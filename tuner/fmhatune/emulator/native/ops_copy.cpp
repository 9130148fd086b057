// cp.async, and the commit groups of all asynchronous copies. Bulk copies are in ops_bulk_copy.cpp.
#include "decoder.h"
#include "machine.h"

namespace {

enum CopyArg { CopyBytes, SizeIsPredicate, CopyTouch };
enum GroupArg { IsBulk, Recent, OnlyReads };
enum GroupOperation { CommitGroup, WaitGroup, WaitAll };
enum ArriveArg { AddsOwnArrival };

void run_small_copy(Warp& warp, const Inst& inst, u32 lanes) {
  struct Piece {
    u32 offset, size;
    const u8* from;
    u64 address;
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
    pieces.push_back({offset, size, size ? warp.cluster.launch.global(address, size) : nullptr, address});
    warp.counts[GlobalBytes] += size;
    warp.counts[SharedBytes] += bytes;
  }
  auto copy = [pieces = std::move(pieces), bytes, &cta = warp.cta](const Pending& operation) {
    Access access(cta, cta.memory.shared_shadow, operation.clock, operation.by, Write);
    GlobalAccess source(cta.cluster, operation.clock, operation.by, operation.by.inst->arg[CopyTouch]);
    for (auto [offset, size, from, address] : pieces) {
      u8 piece[16] = {};
      if (size) source.touch(address, size);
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
  for (u32 lane : Bits{lanes}) {
    u32 last = copies.groups[lane].all_but(all ? 0 : inst.arg[Recent]);
    warp.await(copies.queue, last);
    if (copies.writing_agent != NONE && !inst.arg[OnlyReads]) warp.clock.raise(copies.writing_agent, last);
  }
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
  inst.arg[CopyTouch] = cache_level == 0 ? Loads | ThroughL1 : Loads;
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
  bool bulk = d.take("bulk");
  inst.yields = true;
  if (int kind = d.pick({"commit_group", "wait_group", "wait_all"}); kind >= 0) {
    i64 recent = 0;
    if (kind == WaitGroup) {
      inst.arg[OnlyReads] = bulk && d.take("read");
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
    decode_bulk_copy(d, d.take("reduce"));
  else
    decode_small_copy(d, hinted);
  if (hinted) d.operand();
  return true;
}
