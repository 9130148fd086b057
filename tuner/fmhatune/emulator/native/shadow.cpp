// Checks each access to shared or tensor memory against the history of its cells, and reports races.
#include "machine.h"

void Shadow::reset(u32 cell_count, bool tensor_memory) {
  tensor = tensor_memory;
  cells.assign(cell_count, 0);
  histories.assign(1, {cell_count + 1, {}});
  unused.clear();
}

// A change holds one use of each of its histories, so that neither's number is reused while it is remembered.
void Access::settle(Change& change) {
  if (change.from == NONE) return;
  shadow.drop(change.from, change.cells + 1);
  shadow.drop(change.to, shadow.size() + 1 - change.cells);
  change = {};
}

// Whether this access stores what another warp has stored, with nothing to order the two. That is no race, since the
// memory ends the same in either order. Both stores stay in the history, so that later accesses must follow both.
bool Access::repeats(const Shadow::Record& earlier) const {
  bool is_store = earlier.touch == Write && earlier.by.agent == earlier.by.warp;
  return unchanged && is_store && clock[earlier.by.agent] < earlier.by.time;
}

// Points `last` at the change that this access makes to a cell's history, and checks for races if the change is new.
void Access::work_out(u32 cell, u32 mask) {
  u32 from = shadow.cells[cell];
  for (u32 n = 0; n < remembered(); n++) {
    if (changes[n].from != from || changes[n].mask != mask) continue;
    last = &changes[n];
    return;
  }
  Change& change = changes[made % changes.size()];
  made++;
  last = &change;
  settle(change);
  if (shadow.unused.empty()) {
    shadow.unused.push_back(shadow.histories.size());
    shadow.histories.emplace_back();
  }
  u32 to = shadow.unused.back();
  shadow.unused.pop_back();
  Shadow::History& before = shadow.histories[from];
  Shadow::History& after = shadow.histories[to];
  after.records.clear();
  u32 covered = mask;
  for (Shadow::Record record : before.records) {
    if (repeats(record)) {
      after.records.push_back(record);
      continue;
    }
    if (record.mask & mask && (kind | record.touch) & Write) check(record, cell, record.mask & mask);
    bool same_agent = record.by.agent == by.agent && record.touch == kind;
    if (same_agent && record.by.time == by.time && record.by.inst == by.inst) {
      covered |= record.mask;
      continue;
    }
    if (kind & Write || same_agent) record.mask &= ~mask;
    if (record.mask) after.records.push_back(record);
  }
  after.records.push_back({by, covered, kind});
  before.users++;
  // Where nothing older is left, all cells get one history. Otherwise a buffer's would split further at each reuse.
  if (after.records.size() == 1) {
    if (alone != NONE && shadow.histories[alone].records[0].mask == covered) {
      shadow.unused.push_back(to);
      to = alone;
    } else if (alone == NONE) {
      alone = to;
      shadow.histories[alone].users++;
    }
  }
  shadow.histories[to].users += shadow.size() + 1;  // As if every cell took it, until `settle` knows how many did.
  change = {from, mask, to, 0};
}

void Access::check(const Shadow::Record& earlier, u32 cell, u32 mask) {
  const Cluster& cluster = owner.cluster;
  if (kind & earlier.touch & Atomic) return;
  if (clock[earlier.by.agent] < earlier.by.time) {
    // A CTA may exit with its own signals unobserved, though in a strict run not those that a commit has yet to send.
    bool own_signal = earlier.touch & Signal && &cluster.warps[earlier.by.warp].cta == &owner;
    if (kind & Release && own_signal && !(earlier.touch & Async && cluster.launch.request.strict)) return;
    return report(earlier, cell, mask, false);
  }
  bool crosses_proxies = !shadow.tensor && kind == (Async | Read) && earlier.touch == Write;
  if (earlier.by.agent != earlier.by.warp && !cluster.launch.request.strict) return;  // Kernels fence no cp.async.
  if (crosses_proxies && clock[cluster.fenced_agent(earlier.by.agent)] < earlier.by.time)
    report(earlier, cell, mask, true);
}

void Access::report(const Shadow::Record& earlier, u32 cell, u32 mask, bool only_fence) {
  Cluster& cluster = owner.cluster;
  if (!cluster.launch.is_new(by.inst, earlier.by.inst)) return;
  auto describe = [&](Epoch epoch, u8 touch) {
    const char* what = touch & Release  ? "release"
                       : touch & Write  ? "write"
                       : touch & Signal ? "barrier operation"
                                        : "read";
    return cat("the ", what, " by ", cluster.warps[epoch.warp].name(), ", ", cluster.program.where(*epoch.inst));
  };
  string place = shadow.tensor ? cat("tensor memory lane ", cell % 4 * WARP + first_lane(mask), ", column ", cell / 4)
                               : owner.describe_shared(cell * 16 + first_lane(mask));
  string first = describe(earlier.by, earlier.touch);
  string second = describe(by, kind);
  const char* hint =
      shadow.tensor && cluster.launch.request.strict ? " (a strict run needs the tcgen05 waits and fences too)" : "";
  if (only_fence)
    cluster.launch.report("race", cat(place, ": no fence.proxy.async lies between ", first, ", and ", second));
  else if (kind & Release && !shadow.tensor)
    cluster.launch.report("race", cat(place, ": ", owner.name(), " can exit before ", first, ", is complete"));
  else
    cluster.launch.report("race", cat(place, ": nothing orders ", first, ", and ", second, hint));
}
