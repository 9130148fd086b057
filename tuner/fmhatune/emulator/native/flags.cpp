// Flags in global memory: what their writers release, what their readers acquire, and warps that spin on them.
#include "machine.h"

namespace {

constexpr u32 LONGEST_FLAG_LOOP = 1024;  // Instructions between two reads of a flag that count as a spin.
constexpr u32 MOST_IDLE_SPINS = 10000;   // While nothing else can run. After these, a spin is taken to be endless.
constexpr u32 MOST_FLAGS_WATCHED = 1024;

// All that a release by the warp publishes: its own cluster's history, and what it has acquired from others.
Horizon horizon_of(const Warp& warp) {
  Horizon horizon = warp.cluster.acquired.before(warp.clock);
  horizon.join({warp.cluster.number, warp.clock});
  return horizon;
}

}  // namespace

// A fence covers all that its warp can see. So a barrier may lie between it and the access to the flag.
void Warp::fence_globally(bool acquires, bool releases) {
  if (acquires) cluster.acquired.add(id, clock[id], cluster.seen.before(clock));
  if (releases) cluster.released.add(id, clock[id], horizon_of(*this));
}

void Warp::read_flag(u64 address, bool acquires) {
  auto found = cluster.launch.flags.find(address);
  if (found == cluster.launch.flags.end()) return;
  const Horizon& horizon = found->second;
  if (const Clock* own = horizon.of(cluster.number)) clock.join(*own);
  cluster.seen.add(id, clock[id], horizon);
  if (acquires) cluster.acquired.add(id, clock[id], horizon);
}

void Warp::write_flag(u64 address, bool releases, bool updates) {
  Horizon horizon = releases ? horizon_of(*this) : cluster.released.before(clock);
  auto& flags = cluster.launch.flags;
  if (!updates) flags.erase(address);
  if (!horizon.empty()) flags[address].join(horizon);
}

// Lanes that read the same values from the same flags again sleep until one changes. They may only be repeating a read,
// so the launch also wakes them whenever nothing else can run.
void Warp::sleep_if_spinning(const Inst& inst, const vector<FlagRead>& reads) {
  if (reads.empty() || cluster.launch.observer) return;
  if (spins.size() > MOST_FLAGS_WATCHED) spins.clear();
  Spin& spin = spins[{&inst, reads[0].address}];
  u64 now = counts[Instructions];
  spin.repeats = spin.reads == reads && now <= spin.at + LONGEST_FLAG_LOOP ? spin.repeats + 1 : 0;
  spin.reads = reads;
  spin.at = now;
  if (!spin.repeats) return;
  Launch& launch = cluster.launch;
  bool may_wake = spin.repeats < MOST_IDLE_SPINS;
  launch.has_sleepers |= may_wake;
  auto over = [&launch, reads, may_wake, wakings = launch.wakings] {
    auto changed = [](const FlagRead& read) { return memcmp(read.data, &read.value, read.size); };
    return (may_wake && launch.wakings != wakings) || std::ranges::any_of(reads, changed);
  };
  auto reason = [&launch, read = reads[0]] {
    return cat("the flag at ", launch.describe_global(read.address), " to change from ", read.value);
  };
  suspend({"deadlock", &inst, over, reason, true});
}
