// Checks each access to global memory against the history of its bytes, and reports races.
#include "machine.h"

namespace {

constexpr u32 MOST_RECORDS_MERGED = 16;  // How far back an access looks for one of its own agent to replace.

u64 byte_mask(u32 first, u32 count) { return (count == 64 ? ~0ull : (1ull << count) - 1) << first; }

bool is_plain_store(u8 touch) { return (touch & (Stores | Coherent)) == Stores; }

// The first address that lies in `wanted` and in one of some rising ranges.
std::optional<u64> first_overlap(std::span<const Range> ranges, Range wanted) {
  auto found = std::ranges::upper_bound(ranges, wanted.first, {}, &Range::end);
  if (found == ranges.end() || found->first >= wanted.end) return std::nullopt;
  return std::max(found->first, wanted.first);
}

}  // namespace

void GlobalShadow::Page::start_recording() {
  lines.resize(PAGE_LINES);
  for (u32 n = 0; n < PAGE_LINES; n++) lines[n].unrecorded = loaded[n];
}

GlobalShadow::Page& GlobalShadow::page(u64 number) {
  auto [found, is_new] = pages.try_emplace(number);
  auto holds_page = [&](Range range) { return range.first / PAGE_BYTES <= number && number * PAGE_BYTES < range.end; };
  if (is_new && std::ranges::any_of(watched, holds_page)) found->second.start_recording();
  return found->second;
}

void GlobalShadow::undo_writes() const {
  size_t end = old_bytes.size();
  for (auto place = overwritten.rbegin(); place != overwritten.rend(); ++place) {
    end -= place->second;
    memcpy(place->first, &old_bytes[end], place->second);
  }
}

vector<Range> GlobalShadow::footprint(GlobalTouch touch) const {
  std::map<u64, const Page*> in_order;
  for (const auto& [number, page] : pages)
    if (touch == Loads || !page.lines.empty()) in_order[number] = &page;
  vector<Range> ranges;
  for (auto [number, page] : in_order) {
    for (u32 n = 0; n < PAGE_LINES; n++) {
      u64 mask = touch == Loads ? page->loaded[n] : page->lines[n].stored;
      while (mask) {
        u32 offset = std::countr_zero(mask);
        u32 count = std::countr_one(mask >> offset);
        u64 first = number * PAGE_BYTES + n * LINE_BYTES + offset;
        if (ranges.empty() || ranges.back().end != first) ranges.push_back({first, first});
        ranges.back().end += count;
        mask &= ~byte_mask(offset, count);
      }
    }
  }
  return ranges;
}

GlobalAccess::GlobalAccess(Cluster& cluster, const Clock& clock, Epoch by, int touch)
    : cluster(cluster),
      shadow(cluster.launch.shadow),
      clock(clock),
      by(by),
      kind(touch),
      overlaps_earlier(!clock[cluster.earlier_launches]) {}

void GlobalAccess::touch(u64 address, u32 size, u8* data, const u8* stored) {
  constexpr u32 LINE_BYTES = GlobalShadow::LINE_BYTES;
  if (!shadow) return;
  if (overlaps_earlier) check_earlier_launches(address, size);
  for (u32 done = 0, count; done < size; done += count) {
    u64 at = address + done;
    u32 offset = at % LINE_BYTES;
    count = std::min(LINE_BYTES - offset, size - done);
    u64 mask = byte_mask(offset, count);
    if (at / GlobalShadow::PAGE_BYTES != page_number) {
      page_number = at / GlobalShadow::PAGE_BYTES;
      page = &shadow->page(page_number);
      if (kind & (Stores | Coherent) && page->lines.empty()) page->start_recording();
    }
    u32 index = at / LINE_BYTES % GlobalShadow::PAGE_LINES;
    if (kind & Loads) page->loaded[index] |= mask;
    if (page->lines.empty()) continue;
    Line& line = page->lines[index];
    u64 same_bytes = 0;
    if (kind & Stores) {
      if (line.unrecorded & mask) throw Unwatched{at};
      if (mask & ~line.stored) {
        shadow->overwritten.emplace_back(data + done, count);
        shadow->old_bytes.insert(shadow->old_bytes.end(), data + done, data + done + count);
      }
      if (is_plain_store(kind) && mask & line.stored)
        for (u32 n = 0; n < count; n++) same_bytes |= u64(stored[done + n] == data[done + n]) << (offset + n);
      line.stored |= mask;
    }
    // Storing the bytes that another plain store has left changes nothing, whichever comes first.
    u64 left_by_stores = 0;
    if (same_bytes)
      for (const Record& earlier : line.records) left_by_stores |= is_plain_store(earlier.touch) ? earlier.mask : 0;
    same_bytes &= left_by_stores;
    line.has_weak |= !(kind & Coherent);
    bool all_commute = !line.has_weak && !(kind & FloatSum && cluster.launch.request.ordered_sums);
    if (line.stored & mask && !all_commute) check(line, at - offset, mask, same_bytes);
    record(line, mask, is_plain_store(kind) ? mask & ~same_bytes : 0);
  }
}

bool GlobalAccess::follows(const Record& earlier) const {
  if (earlier.cluster == cluster.number) return clock[earlier.by.agent] >= earlier.by.time;
  // What bypasses the L1 cache sees a release once its flag has been read, though the manual asks for an acquire.
  bool needs_acquire = kind & ThroughL1 || cluster.launch.request.strict;
  return (needs_acquire ? cluster.acquired : cluster.seen).cover(clock, earlier.cluster, earlier.by);
}

bool GlobalAccess::conflicts(const Record& earlier) const {
  if (!((kind | earlier.touch) & Stores)) return false;
  return !(kind & earlier.touch & Coherent) || (kind & earlier.touch & FloatSum && cluster.launch.request.ordered_sums);
}

void GlobalAccess::check(const Line& line, u64 line_address, u64 mask, u64 same_bytes) {
  // The plain stores on record for a byte all stored one value, so a read need follow only one of them.
  u64 settled = 0;
  if (!(kind & Stores)) {
    for (const Record& earlier : line.records)
      if (earlier.mask & mask & ~settled && is_plain_store(earlier.touch) && follows(earlier)) settled |= earlier.mask;
  }
  // To follow a coherent read is to follow the coherent writes before it, as when the last to arrive resets a counter.
  u64 observed = 0;
  for (auto earlier = line.records.rbegin(); earlier != line.records.rend(); ++earlier) {
    u64 racing = earlier->mask & mask;
    if (!racing) continue;
    bool coherent = earlier->touch & Coherent;
    bool never_ordered = (kind | earlier->touch) & NonCoherent;
    if (!never_ordered) {
      if (!coherent) racing &= ~(same_bytes | settled);
      if (coherent && earlier->touch & Stores) racing &= ~observed;
      if (coherent && earlier->touch & Loads && !(kind & Coherent) && follows(*earlier)) observed |= earlier->mask;
    }
    if (!racing || !conflicts(*earlier) || (!never_ordered && follows(*earlier))) continue;
    Launch& launch = cluster.launch;
    if (!launch.is_new(by.inst, earlier->by.inst)) continue;
    launch.report("race", cat(launch.describe_global(line_address + std::countr_zero(racing)), ": nothing orders ",
                              describe(earlier->cluster, earlier->by, earlier->touch), ", and ",
                              describe(cluster.number, by, kind), advice(*earlier)));
  }
}

// Adds this access to a line's history. It takes the place of all others in the bytes that it has `replaced`.
void GlobalAccess::record(Line& line, u64 mask, u64 replaced) {
  vector<Record>& records = line.records;
  size_t first = replaced || records.size() < MOST_RECORDS_MERGED ? 0 : records.size() - MOST_RECORDS_MERGED;
  size_t kept = first;
  u64 covered = mask;
  for (size_t n = first; n < records.size(); n++) {
    Record earlier = records[n];
    bool same_agent = earlier.cluster == cluster.number && earlier.by.agent == by.agent && earlier.touch == kind;
    if (same_agent && earlier.by.time == by.time && earlier.by.inst == by.inst) {
      covered |= earlier.mask;
      continue;
    }
    // A warp that stores the same bytes again keeps its first store too: a reader may follow only that one.
    earlier.mask &= ~(same_agent && !is_plain_store(kind) ? mask : replaced);
    if (earlier.mask) records[kept++] = earlier;
  }
  records.resize(kept);
  records.push_back({by, covered, cluster.number, kind});
}

void GlobalAccess::check_earlier_launches(u64 address, u32 size) {
  Launch& launch = cluster.launch;
  const Request& request = launch.request;
  Range wanted{address, address + size};
  std::optional<u64> written = first_overlap({request.earlier_writes, request.earlier_write_count}, wanted);
  std::optional<u64> at = written;
  if (!at && kind & Stores) at = first_overlap({request.earlier_reads, request.earlier_read_count}, wanted);
  if (!at || !launch.is_new(by.inst, by.inst)) return;
  launch.report("race", cat(launch.describe_global(*at), ": an earlier launch ", written ? "writes" : "reads",
                            " it and may still be running, since no griddepcontrol.wait comes before ",
                            describe(cluster.number, by, kind)));
}

string GlobalAccess::describe(u32 cluster_number, Epoch epoch, u8 touch) const {
  const char* what = touch & FloatSum ? "addition" : touch & Stores ? "write" : "read";
  return cat("the ", what, " by ", cluster.launch.describe_warp(cluster_number, epoch.warp), ", ",
             cluster.program.where(*epoch.inst));
}

// What would give the missing order.
string GlobalAccess::advice(const Record& earlier) const {
  if ((kind | earlier.touch) & NonCoherent) return ". ld.global.nc is only for memory that the launch does not write";
  bool same_cluster = earlier.cluster == cluster.number;
  if (!same_cluster && cluster.seen.cover(clock, earlier.cluster, earlier.by))
    return ". The first was released, but no acquire at gpu scope follows the read of the flag";
  string text = kind & earlier.touch & FloatSum ? ". So the sum can differ from run to run" : "";
  if (earlier.touch & BulkStore)
    text += ". A bulk store is complete only after a cp.async.bulk.wait_group without .read";
  if (same_cluster) return text;
  return cat(text, ". Between CTAs, order takes a release and an acquire at gpu scope, and a barrier between each of ",
             "those and another warp's access");
}
