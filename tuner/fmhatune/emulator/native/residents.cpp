// Decides which clusters of a launch are resident, and which of them runs next.
//
// Clusters start in the order of the grid. Those of a kernel with no atomics, flags or reductions in global memory run
// one at a time. Otherwise a few take turns, and more start, up to what the GPU holds, when all of those are waiting.
#include "machine.h"

namespace {

constexpr u32 CLUSTERS_TAKING_TURNS = 3;
constexpr u32 LONGEST_TURN_BITS = 12;
constexpr u32 MOST_STALLS_LISTED = 3;
constexpr u64 MOST_RESIDENT_BYTES = 4ull << 30;
constexpr u32 SM_SHARED_BYTES = 233472, SM_WARPS = 64, SM_CTAS = 32;

// The clusters that the GPU holds at once. Registers may allow fewer, but only ptxas knows how many a thread takes.
u64 resident_limit(const Launch& launch) {
  const Request& request = launch.request;
  u32 by_shared = SM_SHARED_BYTES / (launch.program.dynamic_start + request.dynamic_shared);
  u64 per_sm = std::min({by_shared, SM_WARPS / launch.warps_per_cta(), SM_CTAS});
  return std::max<u64>(request.sm_count * per_sm / volume(request.cluster), 1);
}

class Residents {
 public:
  explicit Residents(Launch& launch) : launch(launch), limit(resident_limit(launch)) {}
  ~Residents() { spare.resize(std::min<size_t>(spare.size(), CLUSTERS_TAKING_TURNS)); }

  void run() {
    u64 usual = launch.program.communicates ? CLUSTERS_TAKING_TURNS : 1;
    while (true) {
      while (running.size() < usual && can_start()) start();
      if (running.empty()) return;
      if (take_turn()) continue;
      if (can_start())
        start();
      else if (std::exchange(launch.has_sleepers, false))
        launch.wakings++;
      else
        report_stall();
    }
  }

 private:
  struct Resident {
    std::unique_ptr<Storage> storage;
    std::unique_ptr<Cluster> cluster;
  };
  static inline thread_local vector<std::unique_ptr<Storage>> spare;

  Launch& launch;
  u64 limit;
  vector<Resident> running;
  size_t fitted = 0;  // How many of the last spares this launch has used, and so has fitted.

  bool remain() const { return launch.next_cluster < volume(launch.clusters); }
  bool can_start() const { return remain() && running.size() < limit; }

  void start() {
    if ((running.size() + 1) * launch.cluster_bytes() > MOST_RESIDENT_BYTES)
      fault("unsupported", "more than ", running.size(), " clusters that wait for each other are too large to emulate");
    if (spare.empty()) spare.push_back(std::make_unique<Storage>());
    std::unique_ptr<Storage> storage = std::move(spare.back());
    spare.pop_back();
    if (fitted)
      fitted--;
    else
      storage->fit(launch);
    auto cluster = std::make_unique<Cluster>(launch, *storage, launch.next_cluster);
    launch.next_cluster++;
    running.push_back({std::move(storage), std::move(cluster)});
  }

  // Runs some cluster for a while. Gives false if none can go on.
  bool take_turn() {
    bool alone = !launch.program.communicates;
    size_t first = alone ? 0 : launch.random.below(running.size());
    u64 slices = alone ? ~0ull : 1ull << launch.random.below(LONGEST_TURN_BITS);
    for (size_t n = 0; n < running.size(); n++) {
      auto resident = running.begin() + (first + n) % running.size();
      Cluster& cluster = *resident->cluster;
      bool went_on = cluster.run_for(slices);
      if (!cluster.live_warps) {
        spare.push_back(std::move(resident->storage));
        fitted++;
        running.erase(resident);
        return true;
      }
      if (went_on) return true;
      if (!cluster.waits_for_flag()) cluster.report_stall();
    }
    return false;
  }

  [[noreturn]] void report_stall() const {
    string text;
    for (size_t n = 0; n < std::min<size_t>(running.size(), MOST_STALLS_LISTED); n++)
      text += cat(n ? ". And " : "", running[n].cluster->positions());
    if (running.size() > MOST_STALLS_LISTED) text += cat(". ", running.size() - MOST_STALLS_LISTED, " more wait too");
    if (remain()) {
      text += cat(". The rest of the grid cannot start, since ", launch.request.sm_count, " SMs hold no more than ",
                  limit * volume(launch.request.cluster), " of these CTAs");
    }
    fault("deadlock", "no warp can go on: ", text);
  }
};

}  // namespace

void Launch::run_clusters() { Residents(*this).run(); }
