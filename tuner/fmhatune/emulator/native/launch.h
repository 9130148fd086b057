// One launch: its shape, its global memory and what has been found so far.
#pragma once

#include "global_shadow.h"
#include "horizon.h"

using Dim3 = std::array<u32, 3>;
inline u64 volume(const Dim3& size) { return u64(size[0]) * size[1] * size[2]; }
inline string describe_cta(const Dim3& at) { return cat("CTA (", at[0], ", ", at[1], ", ", at[2], ")"); }
inline Dim3 unflatten(u64 index, const Dim3& size) {
  return {u32(index % size[0]), u32(index / size[0] % size[1]), u32(index / size[0] / size[1])};
}

// A tensor in global memory. core.py fills it in.
struct Buffer {
  const char* name;
  u64 address;
  u8* data;
  u64 span;
  // A strided view owns only runs of `run` bytes, placed by `rank` sizes and byte strides, largest stride first.
  u64 run, rank, sizes[8], strides[8];

  bool holds(u64 offset, u64 size) const;
};

// A launch and how to run it. core.py fills it in.
struct Request {
  const char* ptx;
  u64 ptx_size;
  Dim3 grid, cta, cluster;  // In CTAs, threads and CTAs.
  u32 dynamic_shared;
  const u8* params;  // One after another, with no padding.
  const u32* param_sizes;
  u64 param_count;
  const Buffer* buffers;
  u64 buffer_count, seed, step_limit;
  u64* counts;  // CTAs x warps x UNITS.
  u64 strict;   // Whether the fences and waits are needed that the manual asks for and the hardware seems not to.
  u64 fuses;    // Whether multiplications are fused with additions wherever PTX allows it.
  bool (*interrupted)();
  u64 sm_count;      // It limits how many CTAs can wait for each other.
  u64 ordered_sums;  // Whether floating-point additions to one global address race unless they are ordered.
  // What was touched by the launches that may be running until griddepcontrol.wait, in rising order.
  const Range *earlier_reads, *earlier_writes;
  u64 earlier_read_count, earlier_write_count;
};

// Watches a run for the timing model (trace.cpp). A barrier is known by its address, and its phases by rising numbers.
struct Observer {
  bool hollow_copies = false;  // Whether bulk copies only signal, and move nothing.

  virtual void signalled(const void* barrier, u32 phase) = 0;  // The phase cannot end before the running instruction.
  virtual void awaited(const void* barrier, u32 phase) = 0;    // The running instruction cannot end before the phase.
  virtual void touched(const Buffer& buffer, u64 address, u64 size) = 0;
  virtual std::optional<u64> next_cluster() = 0;
};

struct Launch {
  const Request& request;
  const Program& program;
  vector<u8> params;
  Random random;
  Dim3 clusters;
  u64 next_cluster = 0, slices = 0;
  vector<Fault> findings;
  Observer* observer = nullptr;
  GlobalShadow* shadow = nullptr;          // There is none under an observer.
  std::unordered_map<u64, Horizon> flags;  // What has been released at gpu scope through each global address.
  u64 wakings = 0;                         // How often the warps that sleep on flags have been woken to look again.
  bool has_sleepers = false;               // Whether any has gone to sleep since.
  bool outlasts_earlier = false;           // Whether the next launch can start only after the earlier ones have ended.

  Launch(const Request& request, const Program& program);
  void run(GlobalShadow& accesses);
  u32 threads() const { return volume(request.cta); }
  u32 warps_per_cta() const { return (threads() + WARP - 1) / WARP; }
  u64 cluster_bytes() const;  // Of the registers and local memory that the emulator keeps for one cluster.
  Dim3 cta_index(u64 cluster, u32 rank) const;
  u8* global(u64 address, u64 size);
  const Buffer& buffer_at(u64 address) const;  // The address must be in one.
  string describe_global(u64 address) const;
  string describe_warp(u64 cluster, u32 warp) const;
  std::optional<u64> cancel_cluster();  // Takes a cluster that has not started off the grid, and gives its number.

  // Whether this pair of instructions has yet to be reported, while there is room for findings.
  bool is_new(const Inst* first, const Inst* second);
  void report(const string& kind, const string& message) { findings.push_back({kind, message}); }

 private:
  std::set<std::pair<const Inst*, const Inst*>> reported;
  void validate() const;
  void run_clusters();
};
