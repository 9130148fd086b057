// Tensor maps that a kernel edits: tensormap.replace, tensormap.cp_fenceproxy and the fences of the tensormap proxy.
//
// TMA caches tensor maps. So it is sure to see an edit only after a release fence, and then an acquire fence.
#include "decoder.h"
#include "machine.h"
#include "tensor_map.h"

namespace {

enum ReplaceArg { ReplacedField, ReplacedAxis };

constexpr u32 MAP_ALIGNMENT = 64;

u8* global_map(Warp& warp, u64 address) {
  if (address % MAP_ALIGNMENT)
    fault("misaligned", "the tensor map at ", Hex{address}, " is not aligned to ", MAP_ALIGNMENT, " bytes");
  return warp.cluster.launch.global(address, TensorMap::BYTES);
}

// Finds a tensor map in the CTA's shared memory, and records an access to all of it.
u32 shared_map(Warp& warp, const Inst& inst, Space space, u64 address, Touch touch) {
  u32 offset = warp.cta.locate(space, address, TensorMap::BYTES, MAP_ALIGNMENT).offset;
  Access access(warp.cta, warp.cta.memory.shared_shadow, warp.clock, warp.now(inst), touch);
  access.touch_bytes(offset, TensorMap::BYTES);
  return offset;
}

void run_replace_field(Warp& warp, const Inst& inst, u32 lanes) {
  auto which = TensorMap::Field(inst.arg[ReplacedField]);
  for (u32 lane : Bits{lanes}) {
    if (warp.undefined(inst.in[0]) >> lane & 1)
      fault("uninitialized", "lane ", lane, "'s value for the tensor map comes from nothing that was written");
    u64 value = TensorMap::is_wide(which) ? warp.wide(inst.in[0], lane) : warp.regs[inst.in[0]][lane];
    u64 address = warp.address(inst.address[0], lane);
    u8* packed;
    if (inst.space == Space::Shared || (inst.space == Space::Generic && in_window(address, Space::Shared))) {
      packed = &warp.cta.memory.shared[shared_map(warp, inst, Space::Shared, u32(address), Write)];
    } else {
      packed = global_map(warp, address);
      warp.cluster.edited_maps[address] = {warp.now(inst), false};
    }
    TensorMap::replace(packed, which, inst.arg[ReplacedAxis], value);
  }
}

void run_copy_and_release_map(Warp& warp, const Inst& inst, u32 lanes) {
  u32 lane = first_lane(lanes);
  u64 to = warp.address(inst.address[0], lane);
  u32 from = shared_map(warp, inst, Space::Shared, warp.address(inst.address[1], lane), Read);
  const CtaMemory& memory = warp.cta.memory;
  memcpy(global_map(warp, to), &memory.shared[from], TensorMap::BYTES);
  if (memchr(&memory.shared_undefined[from], 1, TensorMap::BYTES)) {
    warp.cluster.note_undefined_read(warp.now(inst));
    warp.cluster.report_undefined_output(warp.now(inst), to);
  }
  warp.cluster.edited_maps[to] = {warp.now(inst), true};
  warp.counts[SharedBytes] += TensorMap::BYTES;
  warp.counts[GlobalBytes] += TensorMap::BYTES;
}

void run_release_maps(Warp& warp, const Inst&, u32) {
  for (auto& [address, edit] : warp.cluster.edited_maps)
    if (warp.clock[edit.by.agent] >= edit.by.time) edit.released = true;
}

void run_acquire_map(Warp& warp, const Inst& inst, u32 lanes) {
  auto& edited = warp.cluster.edited_maps;
  for (u32 lane : Bits{lanes}) {
    auto found = edited.find(warp.address(inst.address[0], lane));
    if (found != edited.end() && found->second.released) edited.erase(found);
  }
}

void decode_map_size(Decoder& d) {
  i64 bytes = d.immediate();
  d.require(bytes == TensorMap::BYTES, "this size");
}

void decode_replace(Decoder& d) {
  Inst& inst = d.inst;
  d.need("tile");
  d.need("b1024");
  // In the order of TensorMap::Field.
  int which = d.pick({"global_address", "global_stride", "box_dim", "global_dim", "element_stride", "rank", "elemtype",
                      "interleave_layout", "swizzle_mode", "swizzle_atomicity", "fill_mode"});
  d.require(which >= 0, "this field");
  inst.arg[ReplacedField] = which;
  inst.space = d.space();
  d.require(inst.space == Space::Generic || inst.space == Space::Global || inst.space == Space::Shared);
  inst.address[0] = d.address();
  if (which >= TensorMap::Stride && which <= TensorMap::ElementStride) {
    i64 axis = d.immediate();
    d.require(axis >= 0 && axis < (which == TensorMap::Stride ? 4 : 5), "this dimension");
    inst.arg[ReplacedAxis] = axis;
  }
  bool wide = TensorMap::is_wide(TensorMap::Field(which));
  d.need(wide ? "b64" : "b32");
  d.source(wide ? B64 : B32);
  inst.run = run_replace_field;
}

}  // namespace

TensorMap read_tensor_map(Warp& warp, const Inst& inst, u64 address) {
  Cluster& cluster = warp.cluster;
  Launch& launch = cluster.launch;
  u64 offset = address - window(Space::Param);
  bool in_params = offset < launch.params.size() && launch.params.size() - offset >= TensorMap::BYTES;
  if (in_params && offset % MAP_ALIGNMENT == 0) return TensorMap(&launch.params[offset]);
  auto found = cluster.edited_maps.find(address);
  if (found != cluster.edited_maps.end() && launch.is_new(&inst, nullptr)) {
    const Cluster::MapEdit& edit = found->second;
    warp.report("race", inst,
                cat("no ", edit.released ? "acquire" : "release",
                    " fence of the tensormap proxy follows the tensor map's edit by ",
                    cluster.warps[edit.by.warp].name(), ", ", cluster.program.where(*edit.by.inst)));
  }
  return TensorMap(global_map(warp, address));
}

void decode_tensor_map_fence(Decoder& d) {
  d.require(d.pick({"cta", "cluster", "gpu", "sys"}) >= 0);
  if (d.take("release")) {
    d.inst.run = run_release_maps;
    return;
  }
  d.need("acquire");
  d.inst.address[0] = d.address();
  decode_map_size(d);
  d.inst.run = run_acquire_map;
}

bool decode_tensor_map(Decoder& d) {
  if (d.mnemonic != "tensormap") return false;
  if (d.take("replace")) {
    decode_replace(d);
    return true;
  }
  for (string_view modifier : {"cp_fenceproxy", "global", "shared::cta", "tensormap::generic", "release"})
    d.need(modifier);
  d.require(d.pick({"cta", "cluster", "gpu", "sys"}) >= 0);
  d.aligned();
  d.inst.address[0] = d.address();
  d.inst.address[1] = d.address();
  decode_map_size(d);
  d.inst.run = run_copy_and_release_map;
  return true;
}
