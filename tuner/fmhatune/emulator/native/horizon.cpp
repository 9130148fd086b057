#include "horizon.h"

Horizon::Horizon(u32 cluster, const Clock& clock)
    : entries(std::make_shared<vector<Entry>>(1, Entry{cluster, std::make_shared<Clock>(clock)})) {}

const Clock* Horizon::of(u32 cluster) const {
  if (empty()) return nullptr;
  auto found = std::ranges::lower_bound(*entries, cluster, {}, &Entry::first);
  return found != entries->end() && found->first == cluster ? found->second.get() : nullptr;
}

void Horizon::join(const Horizon& other) {
  if (empty()) entries = other.entries;
  if (other.empty() || entries == other.entries) return;
  auto joined = std::make_shared<vector<Entry>>();
  auto mine = entries->begin();
  for (const Entry& theirs : *other.entries) {
    while (mine != entries->end() && mine->first < theirs.first) joined->push_back(*mine++);
    joined->push_back(theirs);
    if (mine == entries->end() || mine->first != theirs.first) continue;
    if (mine->second != theirs.second) {
      auto clock = std::make_shared<Clock>(*mine->second);
      clock->join(*theirs.second);
      joined->back().second = clock;
    }
    mine++;
  }
  joined->insert(joined->end(), mine, entries->end());
  entries = joined;
}

void Milestones::add(u32 warp, u32 time, Horizon horizon) {
  if (horizon.empty()) return;
  Trail& trail = trails[warp];
  if (!trail.empty()) horizon.join(trail.back().second);
  if (!trail.empty() && trail.back().first == time) trail.pop_back();
  trail.emplace_back(time, horizon);
}

const Horizon* Milestones::last_by(const Trail& trail, u32 time) {
  auto later = std::ranges::upper_bound(trail, time, {}, &Trail::value_type::first);
  return later == trail.begin() ? nullptr : &std::prev(later)->second;
}

Horizon Milestones::before(const Clock& clock) const {
  Horizon all;
  for (const auto& [warp, trail] : trails)
    if (const Horizon* reached = last_by(trail, clock[warp])) all.join(*reached);
  return all;
}

bool Milestones::cover(const Clock& clock, u32 cluster, Epoch epoch) const {
  for (const auto& [warp, trail] : trails) {
    const Horizon* reached = last_by(trail, clock[warp]);
    const Clock* theirs = reached ? reached->of(cluster) : nullptr;
    if (theirs && (*theirs)[epoch.agent] >= epoch.time) return true;
  }
  return false;
}
