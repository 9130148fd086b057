// Happens-before between clusters, which only releases and acquires at gpu scope give.
//
// A Clock counts the agents of one cluster. What a warp learns of other clusters is kept beside it, under the time at
// which it learned it. So a barrier passes that knowledge on with no work of its own.
#pragma once

#include "shadow.h"

// How far its holder can see into the history of each cluster. Copies share their contents.
class Horizon {
 public:
  Horizon() = default;
  Horizon(u32 cluster, const Clock& clock);

  bool empty() const { return !entries; }
  const Clock* of(u32 cluster) const;
  void join(const Horizon& other);

 private:
  using Entry = std::pair<u32, std::shared_ptr<const Clock>>;
  std::shared_ptr<const vector<Entry>> entries;  // By rising cluster.
};

// The horizons that the warps of one cluster have reached, each with the time at which its warp reached it.
class Milestones {
 public:
  void add(u32 warp, u32 time, Horizon horizon);
  Horizon before(const Clock& clock) const;                        // All that was reached before that clock.
  bool cover(const Clock& clock, u32 cluster, Epoch epoch) const;  // Whether that includes an access of a cluster.

 private:
  using Trail = vector<std::pair<u32, Horizon>>;  // Each horizon includes the one before it.
  std::map<u32, Trail> trails;                    // By warp.

  static const Horizon* last_by(const Trail& trail, u32 time);
};
