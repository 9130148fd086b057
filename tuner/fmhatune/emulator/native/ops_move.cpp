// Instructions that move bits between registers, or between address spaces.
#include "lanewise.h"

namespace {

enum PackArg { PartBits };
enum TimerArg { TimerShift };

// Copies slot in[n] to slot writes[n], for each n.
void run_move(Warp& warp, const Inst& inst, u32 lanes) {
  for (size_t n = 0; n < inst.writes.size(); n++)
    warp.put(inst.writes[n], warp.regs[inst.in[n]], warp.undefined(inst.in[n]), lanes);
}

// Joins parts of under 32 bits into one register, and `run_unpack` splits them again.
void run_pack(Warp& warp, const Inst& inst, u32 lanes) {
  Lanes result[2] = {};
  u32 bits = inst.arg[PartBits];
  for (u32 n = 0; n < inst.in.size(); n++)
    for (u32 lane = 0; lane < WARP; lane++)
      result[n * bits / 32][lane] |= (warp.regs[inst.in[n]][lane] & low_bits(bits)) << n * bits % 32;
  put_result(warp, inst, result, lanes);
}

void run_unpack(Warp& warp, const Inst& inst, u32 lanes) {
  Lanes result[4];
  u32 bits = inst.arg[PartBits];
  for (u32 n = 0; n < inst.out.size(); n++)
    for (u32 lane = 0; lane < WARP; lane++)
      result[n][lane] = warp.regs[inst.in[0] + n * bits / 32][lane] >> n * bits % 32;
  put_result(warp, inst, result, lanes);
}

// Time passes only as instructions run, so a wait with a time limit never reaches it by being blocked.
void run_read_timer(Warp& warp, const Inst& inst, u32 lanes) {
  u64 time = warp.cluster.steps >> inst.arg[TimerShift];
  for (u32 slot : inst.writes) {
    warp.fill(slot, u32(time), 0, lanes);
    time >>= 32;
  }
}

void run_select(Warp& warp, const Inst& inst, u32 lanes) {
  const Lanes& condition = warp.regs[inst.in[2]];
  u32 first = ballot(condition);
  for (u32 n = 0; n < inst.writes.size(); n++) {
    u32 a = inst.in[0] + n;
    u32 b = inst.in[1] + n;
    Lanes result;
    for (u32 lane = 0; lane < WARP; lane++)
      result[lane] = condition[lane] & 1 ? warp.regs[a][lane] : warp.regs[b][lane];
    warp.put(inst.writes[n], result,
             warp.undefined(inst.in[2]) | (warp.undefined(a) & first) | (warp.undefined(b) & ~first), lanes);
  }
}

void decode_mov(Decoder& d) {
  static const std::set<string_view> TIMERS = {"%globaltimer", "%globaltimer_lo", "%globaltimer_hi",
                                               "%clock",       "%clock_hi",       "%clock64"};
  Inst& inst = d.inst;
  Type type = d.type();
  const Operand& to = d.operand();
  const Operand& from = d.operand();
  inst.unit = Moves;
  if (TIMERS.contains(from.text)) {
    d.dest(to, type);
    inst.arg[TimerShift] = from.text.ends_with("_hi") ? 32 : 0;
    inst.run = run_read_timer;
    return;
  }
  bool unpacks = to.kind == Operand::List;
  bool packs = from.kind == Operand::List;
  size_t parts = unpacks ? to.items.size() : packs ? from.items.size() : 1;
  d.require(!(packs && unpacks) && (parts == 1 || ((parts == 2 || parts == 4) && type.bits / parts >= 8)));
  Type part = parts == 1 ? type : Type{Type::Untyped, u32(type.bits / parts)};
  if (unpacks)
    for (const Operand& item : to.items) d.dest(item, part);
  else
    d.dest(to, type);
  if (packs)
    for (const Operand& item : from.items) d.source(item, part);
  else
    d.source(from, type);
  inst.copies = true;
  if (parts > 1 && part.bits < 32) {
    inst.arg[PartBits] = part.bits;
    inst.run = packs ? run_pack : run_unpack;
    return;
  }
  vector<u32> slots;
  for (u32 first : inst.in)
    for (u32 n = 0; n < (packs ? part : type).slots(); n++) slots.push_back(first + n);
  inst.in = slots;
  inst.reads = slots;
  inst.fusion.role = Fusion::Move;
  inst.run = run_move;
}

bool decode_cvta(Decoder& d) {
  bool from_generic = d.take("to");
  Space space = d.space();
  d.require(space != Space::Generic);
  d.need("u64");
  u32 high = window(space) >> 32;
  if (from_generic)
    lanewise(d, [](u64 address, Mode high) -> u64 { return address - (u64(high) << 32); }, high);
  else
    lanewise(d, [](u64 address, Mode high) -> u64 { return address + (u64(high) << 32); }, high);
  d.inst.unit = Moves;
  return true;
}

template <class T>
bool decode_rank_mapping(Decoder& d) {
  if (d.mnemonic == "getctarank") return lanewise(d, [](T address) -> u32 { return u32(address) >> RANK_SHIFT; });
  return lanewise(d, [](T address, u32 rank) -> T {
    return (address & ~(T(0xff) << RANK_SHIFT)) | std::min(rank, 0xffu) << RANK_SHIFT;
  });
}

}  // namespace

bool decode_move(Decoder& d) {
  if (d.mnemonic == "mov") {
    decode_mov(d);
    return true;
  }
  if (d.mnemonic == "cvta") return decode_cvta(d);
  if (d.mnemonic == "mapa" || d.mnemonic == "getctarank") {
    d.take("shared::cluster");
    if (d.take("u64")) return decode_rank_mapping<u64>(d);
    d.need("u32");
    return decode_rank_mapping<u32>(d);
  }
  if (d.mnemonic != "selp") return false;
  Type type = d.type();
  d.dest(type);
  d.source(type);
  d.source(type);
  d.source(PRED);
  d.inst.run = run_select;
  d.inst.unit = Arithmetic;
  return true;
}
