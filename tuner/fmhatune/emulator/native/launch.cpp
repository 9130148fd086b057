// Checks a launch against its kernel, finds global addresses in its buffers, and names places for findings.
#include "machine.h"

namespace {

constexpr u32 MOST_FINDINGS = 20;
constexpr u32 MOST_SHARED_BYTES = 232448;
constexpr u32 MOST_CLUSTER_CTAS = 16;
constexpr u32 MOST_THREADS = 1024;
constexpr u64 MOST_STATE_BYTES = 1ull << 30;

string shape_text(const Dim3& size) { return cat(size[0], " x ", size[1], " x ", size[2]); }

Dim3 as_dim3(const vector<u32>& numbers) {
  Dim3 size{1, 1, 1};
  std::copy_n(numbers.begin(), std::min<size_t>(numbers.size(), 3), size.begin());
  return size;
}

}  // namespace

bool Buffer::holds(u64 offset, u64 size) const {
  if (offset >= span || size > span - offset) return false;
  for (u64 axis = 0; axis < rank; axis++) {
    if (offset / strides[axis] >= sizes[axis]) return false;
    offset %= strides[axis];
  }
  return offset + size <= run;
}

Launch::Launch(const Request& request, const Program& program)
    : request(request), program(program), random{request.seed} {
  validate();
  params.resize(program.module.param_bytes);
  const u8* next = request.params;
  for (const Variable& param : program.module.params) {
    memcpy(params.data() + param.offset, next, param.size);
    next += param.size;
  }
  for (u32 axis = 0; axis < 3; axis++) clusters[axis] = request.grid[axis] / request.cluster[axis];
}

void Launch::validate() const {
  const Module& module = program.module;
  if (request.param_count != module.params.size()) {
    throw Malformed{
        cat("the kernel takes ", module.params.size(), " parameters, and the launch has ", request.param_count)};
  }
  for (u32 n = 0; n < request.param_count; n++) {
    if (request.param_sizes[n] != module.params[n].size) {
      throw Malformed{cat("parameter ", n, " takes ", module.params[n].size, " bytes, and the launch has ",
                          request.param_sizes[n])};
    }
  }
  for (u32 axis = 0; axis < 3; axis++) {
    if (!request.cta[axis] || request.cta[axis] > MOST_THREADS || volume(request.cta) > MOST_THREADS)
      throw Malformed{cat("a CTA of ", shape_text(request.cta), " threads cannot be launched")};
    u32 size = request.cluster[axis];
    if (!size || size > MOST_CLUSTER_CTAS || volume(request.cluster) > MOST_CLUSTER_CTAS || request.grid[axis] % size) {
      throw Malformed{
          cat("a grid of ", shape_text(request.grid), " cannot have clusters of ", shape_text(request.cluster))};
    }
  }
  for (const auto& [name, numbers] : module.directives) {
    Dim3 wanted = as_dim3(numbers);
    if ((name == ".reqntid" && wanted != request.cta) || (name == ".maxntid" && volume(wanted) < threads()) ||
        (name == ".reqnctapercluster" && wanted != request.cluster)) {
      throw Malformed{cat("the launch does not meet the kernel's ", name, " of ", shape_text(wanted))};
    }
  }
  u64 shared = u64(program.dynamic_start) - SHARED_START + request.dynamic_shared;
  if (shared > MOST_SHARED_BYTES)
    throw Malformed{cat("a CTA cannot have ", shared, " bytes of shared memory; the most is ", MOST_SHARED_BYTES)};
  if (cluster_bytes() > MOST_STATE_BYTES)
    throw Malformed{"the kernel's registers and local memory are too large to emulate"};
}

u64 Launch::cluster_bytes() const {
  u64 per_warp = u64(program.slots) * sizeof(Lanes) + u64(program.module.local_bytes) * WARP * 2;
  return per_warp * warps_per_cta() * volume(request.cluster);
}

Dim3 Launch::cta_index(u64 cluster, u32 rank) const {
  Dim3 at = unflatten(rank, request.cluster);
  Dim3 cluster_index = unflatten(cluster, clusters);
  for (u32 axis = 0; axis < 3; axis++) at[axis] += cluster_index[axis] * request.cluster[axis];
  return at;
}

string Launch::describe_warp(u64 cluster, u32 warp) const {
  return cat("warp ", warp % warps_per_cta(), " of ", describe_cta(cta_index(cluster, warp / warps_per_cta())));
}

const Buffer& Launch::buffer_at(u64 address) const {
  auto holds = [&](const Buffer& buffer) { return buffer.holds(address - buffer.address, 1); };
  return *std::find_if(request.buffers, request.buffers + request.buffer_count, holds);
}

string Launch::describe_global(u64 address) const {
  const Buffer& buffer = buffer_at(address);
  return cat("byte ", address - buffer.address, " of ", buffer.name);
}

u8* Launch::global(u64 address, u64 size) {
  const Buffer* nearest = nullptr;
  for (u64 n = 0; n < request.buffer_count; n++) {
    const Buffer& buffer = request.buffers[n];
    if (address < buffer.address) continue;
    if (buffer.holds(address - buffer.address, size)) {
      if (observer) observer->touched(buffer, address, size);
      return buffer.data + (address - buffer.address);
    }
    if (!nearest || buffer.address > nearest->address) nearest = &buffer;
  }
  string place = cat(size, " bytes at global address ", Hex{address});
  if (!nearest) fault("bounds", place, " are in no buffer");
  u64 offset = address - nearest->address;
  fault("bounds", place, " are in no buffer: that is byte ", offset, " from the start of ", nearest->name,
        offset + size > nearest->span ? cat(", which ends at ", nearest->span) : ", between its rows");
}

std::optional<u64> Launch::cancel_cluster() {
  if (observer) return observer->next_cluster();
  // A request may fail while clusters remain, as it does when the GPU has more urgent work.
  if (next_cluster == volume(clusters) || !random.below(8)) return std::nullopt;
  u64 cancelled = next_cluster;
  next_cluster++;
  return cancelled;
}

bool Launch::is_new(const Inst* first, const Inst* second) {
  if (findings.size() >= MOST_FINDINGS) return false;
  return reported.emplace(std::min(first, second), std::max(first, second)).second;
}

void Launch::run(GlobalShadow& accesses) {
  shadow = &accesses;
  try {
    run_clusters();
  } catch (const Fault& fatal) {
    findings.push_back(fatal);
  }
  // A read that came too early is the cause of what it read, and is found only when the write lands.
  std::stable_partition(findings.begin(), findings.end(), [](const Fault& finding) { return finding.kind == "race"; });
}
