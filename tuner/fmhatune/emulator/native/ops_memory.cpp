// Loads, stores and atomics, and ldmatrix and stmatrix.
#include "machine.h"
#include "reduction.h"

namespace {

constexpr u32 STEPS_PER_ACCESS = 16;

enum MemoryArg { ElementBytes, SignExtends, SlotsEach, Ordering, AtomicReducer, TouchOfGlobal };
enum MatrixArg { Transposed };
enum OrderingBit { Strong = 1, Acquires = 2, Releases = 4, GpuScope = 8 };

// Counts the passes beyond the fewest that shared memory's 32 banks need for one instruction.
class BankCounter {
 public:
  // Accesses of 8 or 16 bytes are served a half or a quarter of a warp at a time.
  explicit BankCounter(u32 size) : size(std::max(size, 4u)) {}

  void add(u32 lane, u32 offset) {
    units[lane] = offset >> std::countr_zero(size);
    used |= 1u << lane;
  }

  u32 conflicts() const {
    u32 together = std::max(128 / size, 1u);
    u32 extra = 0;
    for (u32 first = 0; first < WARP; first += together) {
      u32 in_bank[WARP] = {};  // The lanes that want distinct words of each bank.
      u32 passes = 1;
      for (u32 lane : Bits{used & low_bits(together) << first}) {
        u32& rivals = in_bank[units[lane] & (together - 1)];
        bool shared = false;
        for (u32 rival : Bits{rivals}) shared |= units[rival] == units[lane];
        if (shared) continue;
        rivals |= 1u << lane;
        passes = std::max<u32>(passes, std::popcount(rivals));
      }
      extra += passes - 1;
    }
    return extra;
  }

 private:
  u32 size, used = 0, units[WARP];
};

// One instruction's accesses, lane by lane, in whichever space each address lies.
class LaneAccess {
 public:
  struct Place {
    u8 *data, *undefined;  // Global memory and parameters are always defined, and have no second pointer.
    u64 address;
    bool is_global = false;
  };

  LaneAccess(Warp& warp, const Inst& inst, u32 size, int touch)
      : warp(warp), inst(inst), size(size), touch(touch), banks(size) {}
  ~LaneAccess() {
    warp.cluster.steps += STEPS_PER_ACCESS;
    if (owner) warp.counts[BankConflicts] += banks.conflicts();
  }

  // Finds a lane's memory, and records the access. A store gives the bytes that it is about to write.
  Place at(u32 lane, const u8* stored = nullptr) {
    u64 address = warp.address(inst.address[0], lane);
    if (warp.undefined(inst.address[0].slot) >> lane & 1)
      fault("uninitialized", "lane ", lane, "'s address comes from nothing that was written");
    Space space = inst.space;
    if (space == Space::Generic) {
      space = Space::Global;
      for (Space other : {Space::Cluster, Space::Param, Space::Local})
        if (in_window(address, other)) space = other;
      address -= window(space);
    }
    if (space == Space::Shared || space == Space::Cluster)
      return shared(lane, warp.cta.locate(space, address, size, size), stored);
    if (address & (size - 1))
      fault("misaligned", "lane ", lane, "'s address ", Hex{address}, " is not aligned to ", size, " bytes");
    Launch& launch = warp.cluster.launch;
    if (space == Space::Global) {
      warp.counts[GlobalBytes] += size;
      u8* data = launch.global(address, size);
      if (!global) global.emplace(warp.cluster, warp.clock, warp.now(inst), inst.arg[TouchOfGlobal]);
      global->touch(address, size, data, stored);
      return {data, nullptr, address, true};
    }
    u64 limit = space == Space::Param ? launch.params.size() : warp.local.size() / WARP;
    if (address >= limit || size > limit - address || (space == Space::Param && touch & Write)) {
      fault("bounds", "lane ", lane, " cannot access byte ", address, " of ",
            space == Space::Param ? "the parameters" : "local memory");
    }
    if (space == Space::Param) return {&launch.params[address], nullptr, address};
    return {&warp.local[lane * limit + address], &warp.local_undefined[lane * limit + address], address};
  }

 private:
  Warp& warp;
  const Inst& inst;
  u32 size;
  int touch;
  BankCounter banks;
  Cta* owner = nullptr;
  int current_touch = 0;
  std::optional<Access> access;
  std::optional<GlobalAccess> global;

  Place shared(u32 lane, SharedPlace place, const u8* stored) {
    CtaMemory& memory = place.cta->memory;
    int lane_touch = inst.arg[Ordering] ? touch | Atomic : touch;
    if (stored && !memory.shared_undefined[place.offset] && !memcmp(stored, &memory.shared[place.offset], size))
      lane_touch |= Unchanged;
    if (owner != place.cta || lane_touch != current_touch) {
      owner = place.cta;
      current_touch = lane_touch;
      access.emplace(*owner, memory.shared_shadow, warp.clock, warp.now(inst), lane_touch);
    }
    access->touch_bytes(place.offset, size);
    banks.add(lane, place.offset);
    warp.counts[SharedBytes] += size;
    return {&memory.shared[place.offset], &memory.shared_undefined[place.offset], place.offset};
  }
};

bool any_set(const u8* flags, u32 size) {
  if (!flags) return false;
  return size == 4 ? load<u32>(flags) : std::any_of(flags, flags + size, [](u8 flag) { return flag; });
}

// A flag in memory passes on what its writers had released. Within a cluster, reading it acquires that at once, without
// waiting for a fence.
void synchronise(Warp& warp, const Inst& inst, const LaneAccess::Place& flag) {
  u32 ordering = inst.arg[Ordering];
  u32 touch = inst.arg[TouchOfGlobal];
  if (touch & FloatSum && !(touch & Loads) && !(ordering & Releases)) return;  // These are many, and are not flags.
  auto& flags = warp.cluster.flags;
  if (auto found = flags.find(flag.data); touch & Loads && found != flags.end()) warp.clock.join(found->second);
  if (touch & Stores) flags[flag.data].join(ordering & Releases ? warp.clock : warp.fenced);
  if (!flag.is_global || !(ordering & GpuScope)) return;
  if (touch & Loads) warp.read_flag(flag.address, ordering & Acquires);
  if (touch & Stores) warp.write_flag(flag.address, ordering & Releases, inst.arg[AtomicReducer]);
}

void note_flag(vector<FlagRead>& reads, const LaneAccess::Place& flag, u32 size) {
  if (!flag.is_global) return;
  FlagRead& read = reads.emplace_back(FlagRead{flag.address, 0, flag.data, std::min(size, 8u)});
  memcpy(&read.value, read.data, read.size);
}

void run_load(Warp& warp, const Inst& inst, u32 lanes) {
  u32 bytes = inst.arg[ElementBytes];
  u32 slots = inst.arg[SlotsEach];
  u32 count = inst.out.size();
  Lanes result[8];
  u32 undefined[8] = {};
  bool any_undefined = false;
  LaneAccess access(warp, inst, bytes * count, Read);
  // A parameter named outright is the same for every lane.
  bool same = inst.space == Space::Param && inst.reads.empty();
  vector<FlagRead> flag_reads;
  for (u32 lane : Bits{same ? 1 : lanes}) {
    LaneAccess::Place place = access.at(lane);
    auto [data, flags, address, is_global] = place;
    if (inst.arg[Ordering]) {
      synchronise(warp, inst, place);
      note_flag(flag_reads, place, bytes * count);
    }
    for (u32 n = 0; n < count; n++) {
      u32 words[4] = {};
      if (bytes == 4)
        words[0] = load<u32>(data + n * bytes);
      else
        memcpy(words, data + n * bytes, bytes);
      if (inst.arg[SignExtends] && bytes < 8) {
        words[0] = i32(words[0] << (32 - 8 * bytes)) >> (32 - 8 * bytes);
        words[1] = i32(words[0]) >> 31;
      }
      for (u32 slot = 0; slot < slots; slot++) result[n * slots + slot][lane] = words[slot];
      if (flags && any_set(flags + n * bytes, bytes)) {
        undefined[n] |= 1u << lane;
        any_undefined = true;
      }
    }
  }
  for (u32 n = 0; n < count * slots; n++)
    if (same)
      warp.fill(inst.writes[n], result[n][0], 0, lanes);
    else
      warp.put(inst.writes[n], result[n], undefined[n / slots], lanes);
  if (any_undefined) warp.cluster.note_undefined_read(warp.now(inst));
  warp.sleep_if_spinning(inst, flag_reads);
}

// The bytes that one lane stores, each with a flag that says whether it comes from nothing that was written.
struct StoredBytes {
  u8 data[32 + 4], undefined[32 + 4];  // With room for a whole word after the last narrow element.

  void set_word(u32 offset, u32 value, bool is_undefined) {
    u32 flags = is_undefined ? 0x01010101 : 0;
    memcpy(data + offset, &value, 4);
    memcpy(undefined + offset, &flags, 4);
  }
};

void run_store(Warp& warp, const Inst& inst, u32 lanes) {
  u32 bytes = inst.arg[ElementBytes];
  u32 size = bytes * inst.arg[SlotsEach];
  LaneAccess access(warp, inst, size, Write);
  for (u32 lane : Bits{lanes}) {
    StoredBytes stored;
    for (u32 n = 0; n < inst.arg[SlotsEach]; n++) {
      for (u32 word = 0; 4 * word < bytes; word++) {
        u32 slot = inst.in[n] + word;
        stored.set_word(n * bytes + 4 * word, warp.regs[slot][lane], warp.undefined(slot) >> lane & 1);
      }
    }
    LaneAccess::Place place = access.at(lane, stored.data);
    auto [data, flags, address, is_global] = place;
    if (inst.arg[Ordering]) synchronise(warp, inst, place);
    memcpy(data, stored.data, size);
    if (flags) {
      memcpy(flags, stored.undefined, size);
    } else if (any_set(stored.undefined, size)) {
      u32 first = std::find(stored.undefined, stored.undefined + size, 1) - stored.undefined;
      warp.cluster.report_undefined_output(warp.now(inst), address + first);
    }
  }
  if (inst.arg[Ordering]) warp.tick();
}

// Runs atom or red. In a vector form, each element is an atomic operation of its own.
void run_atomic(Warp& warp, const Inst& inst, u32 lanes) {
  Reducer reducer = unpack_reducer(inst.arg[AtomicReducer]);
  u32 bytes = reducer.bytes();
  u32 count = inst.arg[SlotsEach];
  u32 undefined = 0;
  Lanes result[8] = {};
  LaneAccess access(warp, inst, bytes * count, Write);
  vector<FlagRead> flag_reads;
  for (u32 lane : Bits{lanes}) {
    LaneAccess::Place place = access.at(lane);
    auto [data, flags, address, is_global] = place;
    auto operand = [&](u32 slot) { return bytes == 8 ? warp.wide(slot, lane) : warp.regs[slot][lane]; };
    synchronise(warp, inst, place);
    if (!inst.out.empty()) note_flag(flag_reads, place, bytes * count);
    for (u32 n = 0; n < count; n++) {
      u64 old = reducer.apply(data + n * bytes, operand(inst.in[n]), operand(inst.in.back()));
      result[n][lane] = u32(old);
      if (bytes == 8) result[1][lane] = old >> 32;
      bool given_undefined = warp.undefined(inst.in[n]) >> lane & 1;
      if (flags) {
        bool was_undefined = any_set(flags + n * bytes, bytes);
        undefined |= was_undefined << lane;
        memset(flags + n * bytes, given_undefined || (was_undefined && reducer.operation != Reducer::Exchange), bytes);
      } else if (given_undefined) {
        warp.cluster.report_undefined_output(warp.now(inst), address + n * bytes);
      }
    }
  }
  if (undefined) warp.cluster.note_undefined_read(warp.now(inst));
  for (u32 n = 0; n < inst.writes.size(); n++) warp.put(inst.writes[n], result[n], undefined, lanes);
  warp.tick();
  warp.sleep_if_spinning(inst, flag_reads);
}

// In ldmatrix and stmatrix, lane 8n + r gives the address of row r of matrix n. Lane t holds elements 2 (t % 4) and the
// next of row t / 4. This gives the row and the first byte of a register's 16-bit element, counted through the lanes.
std::pair<u32, u32> matrix_element(const Inst& inst, u32 element) {
  u32 row = element / 8;
  u32 column = element % 8;
  return inst.arg[Transposed] ? std::pair(column, 2 * row) : std::pair(row, 2 * column);
}

LaneAccess::Place matrix_row(LaneAccess& access, u32 lane, const u8* stored = nullptr) {
  LaneAccess::Place place = access.at(lane, stored);
  if (!place.undefined) fault("bounds", "lane ", lane, "'s address is not in shared memory");
  return place;
}

void run_load_matrices(Warp& warp, const Inst& inst, u32 lanes) {
  if (lanes != ALL) fault("divergence", "it needs all 32 lanes");
  LaneAccess access(warp, inst, 16, Read);
  LaneAccess::Place rows[WARP];
  for (u32 lane = 0; lane < 8 * inst.out.size(); lane++) rows[lane] = matrix_row(access, lane);
  for (u32 n = 0; n < inst.out.size(); n++) {
    u16 halves[2 * WARP];
    u32 undefined = 0;
    for (u32 element = 0; element < 2 * WARP; element++) {
      auto [row, byte] = matrix_element(inst, element);
      const LaneAccess::Place& from = rows[8 * n + row];
      halves[element] = load<u16>(from.data + byte);
      undefined |= u32(load<u16>(from.undefined + byte) != 0) << element / 2;
    }
    warp.put(inst.out[n], load<Lanes>(halves), undefined, ALL);
    if (undefined) warp.cluster.note_undefined_read(warp.now(inst));
  }
}

void run_store_matrices(Warp& warp, const Inst& inst, u32 lanes) {
  if (lanes != ALL) fault("divergence", "it needs all 32 lanes");
  LaneAccess access(warp, inst, 16, Write);
  for (u32 n = 0; n < inst.in.size(); n++) {
    StoredBytes rows[8];
    for (u32 element = 0; element < 2 * WARP; element++) {
      auto [row, byte] = matrix_element(inst, element);
      u32 lane = element / 2;
      u16 half = warp.regs[inst.in[n]][lane] >> 16 * (element % 2);
      memcpy(rows[row].data + byte, &half, 2);
      memset(rows[row].undefined + byte, warp.undefined(inst.in[n]) >> lane & 1, 2);
    }
    for (u32 row = 0; row < 8; row++) {
      LaneAccess::Place to = matrix_row(access, 8 * n + row, rows[row].data);
      memcpy(to.data, rows[row].data, 16);
      memcpy(to.undefined, rows[row].undefined, 16);
    }
  }
}

void decode_ordering(Decoder& d, bool is_atomic) {
  constexpr u32 ORDERINGS[] = {
      0, 0, Strong, Strong, Strong | Acquires, Strong | Releases, Strong | Acquires | Releases};
  Inst& inst = d.inst;
  bool within_cluster = d.pick({"cta", "cluster"}) >= 0;
  d.pick({"gpu", "sys"});
  int semantics = d.pick({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel"});
  inst.arg[Ordering] = ORDERINGS[semantics + 1] | (is_atomic ? Strong : 0);
  if (!inst.arg[Ordering]) return;
  if (!within_cluster) inst.arg[Ordering] |= GpuScope;
  inst.yields = true;
  d.program.communicates |= inst.space == Space::Global || inst.space == Space::Generic;
}

// Takes the modifiers that concern caches, and gives how a weak load with them touches global memory.
u32 take_cache_hints(Decoder& d) {
  u32 touch = d.take("nc") ? Loads | NonCoherent : Loads;
  if (d.pick({"cg", "cv"}) < 0) touch |= ThroughL1;
  d.pick({"ca", "cs", "lu", "wb", "wt"});
  d.pick({"L1::evict_normal", "L1::evict_unchanged", "L1::evict_first", "L1::evict_last", "L1::no_allocate"});
  d.pick({"L2::evict_normal", "L2::evict_first", "L2::evict_last"});
  d.pick({"L2::64B", "L2::128B", "L2::256B"});
  return touch;
}

void decode_load_or_store(Decoder& d) {
  Inst& inst = d.inst;
  u32 weak_load = take_cache_hints(d);
  decode_ordering(d, false);
  if (d.mnemonic == "st")
    inst.arg[TouchOfGlobal] = inst.arg[Ordering] ? Stores | Coherent : Stores;
  else
    inst.arg[TouchOfGlobal] = inst.arg[Ordering] ? Loads | Coherent : weak_load;
  u32 count = 1 << (d.pick({"v2", "v4", "v8"}) + 1);
  Type type = d.type();
  d.require(type != PRED && count * type.bits <= 256, "this type");
  inst.arg[ElementBytes] = type.bits / 8;
  if (d.mnemonic == "st") {
    inst.address[0] = d.address();
    d.require(d.sources(type) == count);
    inst.arg[SlotsEach] = count;
    inst.run = run_store;
    return;
  }
  const Operand& to = d.peek();
  if (type.bits < 64 && d.slots_of(to.items.empty() ? to : to.items[0]) == 2) type.bits = 64;  // Filled by extension.
  d.require(d.dests(type) == count && count * type.slots() <= 8);
  inst.address[0] = d.address();
  inst.arg[SignExtends] = type.kind == Type::Signed;
  inst.arg[SlotsEach] = type.slots();
  inst.run = run_load;
  if (inst.space == Space::Param) inst.unit = Moves;
}

void decode_atomic(Decoder& d) {
  Inst& inst = d.inst;
  Reducer reducer = Reducer::decode(d);
  Type type = reducer.type;
  u32 count = 1 << (d.pick({"v2", "v4", "v8"}) + 1);
  d.require(count == 1 || (!type.integer() && type.bits <= 32 && count * type.bits <= 128), "this type");
  d.require(count == 1 || inst.space == Space::Global || inst.space == Space::Generic, "this state space");
  decode_ordering(d, true);
  inst.arg[TouchOfGlobal] = reducer.touch() | (d.mnemonic == "atom" ? Loads : 0);
  inst.arg[AtomicReducer] = pack_reducer(reducer);
  inst.arg[SlotsEach] = count;
  if (d.mnemonic == "atom") d.require(d.dests(type) == count);
  inst.address[0] = d.address();
  d.require(d.sources(type) == count);
  if (reducer.operation == Reducer::CompareAndSwap) d.source(type);
  inst.run = run_atomic;
}

void decode_matrix(Decoder& d) {
  Inst& inst = d.inst;
  d.aligned();
  d.need("m8n8");
  d.need("b16");
  int size = d.pick({"x1", "x2", "x4"});
  inst.arg[Transposed] = d.take("trans");
  bool stores = d.mnemonic == "stmatrix";
  u32 registers;
  if (stores) {
    inst.address[0] = d.address();
    registers = d.sources(B32);
  } else {
    registers = d.dests(B32);
    inst.address[0] = d.address();
  }
  d.require(size >= 0 && registers == 1u << size);
  inst.run = stores ? run_store_matrices : run_load_matrices;
}

}  // namespace

bool decode_memory(Decoder& d) {
  string_view name = d.mnemonic;
  auto family = name == "ld" || name == "st"               ? decode_load_or_store
                : name == "atom" || name == "red"          ? decode_atomic
                : name == "ldmatrix" || name == "stmatrix" ? decode_matrix
                                                           : nullptr;
  if (!family) return false;
  d.inst.space = d.space();
  if ((name == "st" || name == "red") && d.take("async")) {
    // A form that signals no mbarrier writes global memory at some time before the CTA ends. Here that is at once.
    if (d.take("mbarrier::complete_tx::bytes"))
      family = decode_async_store;
    else
      d.require(d.inst.space == Space::Global || d.inst.space == Space::Generic, "this state space");
  }
  family(d);
  if (d.take("L2::cache_hint")) d.operand();
  return true;
}
