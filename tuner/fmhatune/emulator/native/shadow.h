// Happens-before on shared and tensor memory. Global memory is in global_shadow.h.
//
// An agent is something whose accesses are in order: a warp, a queue of asynchronous operations, or the copies that
// complete on one mbarrier. A clock says how far into each agent's history its holder can see.
#pragma once

#include "program.h"

struct Cta;

class Clock {
 public:
  u32 operator[](u32 agent) const { return agent < times.size() ? times[agent] : 0; }

  void raise(u32 agent, u32 time) {
    if (agent >= times.size()) times.resize(agent + 1);
    times[agent] = std::max(times[agent], time);
  }

  void join(const Clock& other) {
    size_t size = other.times.size();
    if (size > times.size()) times.resize(size);
    u32* mine = times.data();
    const u32* theirs = other.times.data();
    for (size_t n = 0; n < size; n++) mine[n] = std::max(mine[n], theirs[n]);
  }

  void clear() { times.clear(); }

 private:
  vector<u32> times;
};

enum Touch : u8 {
  Read = 0,
  Write = 1,
  Async = 2,       // Through the async proxy.
  Signal = 4,      // An operation on an mbarrier.
  Release = 8,     // The memory is given up: a CTA exits, or frees tensor memory.
  Atomic = 16,     // An atomic or otherwise strong access. Two of them do not race.
  Unchanged = 32,  // A store of the very bytes that the memory holds.
};

// Who makes an access, and when.
struct Epoch {
  const Inst* inst;
  u32 time;
  u16 agent, warp;  // The warp is the one that issued it.
};

// The accesses to each cell that a later one could conflict with. A cell is 16 bytes of shared memory, or 32 lanes of a
// column of tensor memory. Cells with the same history share one copy of it, so a tile is checked once, not cell by
// cell.
class Shadow {
 public:
  void reset(u32 cell_count, bool tensor_memory);
  u32 size() const { return cells.size(); }

 private:
  friend class Access;
  struct Record {
    Epoch by;
    u32 mask;
    u8 touch;
  };
  struct History {
    u32 users = 0;
    vector<Record> records;
  };
  vector<u32> cells, unused;
  vector<History> histories;
  bool tensor = false;

  void drop(u32 history, u32 users) {
    histories[history].users -= users;
    if (!histories[history].users) unused.push_back(history);
  }
};

// One instruction's access to one CTA's memory, cell by cell.
class Access {
 public:
  Access(Cta& owner, Shadow& shadow, const Clock& clock, Epoch by, int touch)
      : owner(owner), shadow(shadow), clock(clock), by(by), kind(touch & ~Unchanged), unchanged(touch & Unchanged) {}
  Access(const Access&) = delete;
  ~Access() {
    for (u32 n = 0; n < remembered(); n++) settle(changes[n]);
    if (alone != NONE) shadow.drop(alone, 1);
  }

  void touch(u32 cell, u32 mask) {
    u32& history = shadow.cells[cell];
    if (last->from != history || last->mask != mask) work_out(cell, mask);
    history = last->to;
    last->cells++;
  }

  void touch_bytes(u32 offset, u32 size) {
    u32 end = offset + size;
    while (offset < end) {
      u32 part = std::min(16 - offset % 16, end - offset);
      touch(offset / 16, low_bits(part) << offset % 16);
      offset += part;
    }
  }

 private:
  // What this access makes of one history, and for how many cells it has done so.
  struct Change {
    u32 from = NONE, mask = 0, to = 0, cells = 0;
  };
  Cta& owner;
  Shadow& shadow;
  const Clock& clock;
  Epoch by;
  u8 kind;
  bool unchanged;
  std::array<Change, 16> changes;  // The latest ones.
  Change* last = changes.data();
  u32 made = 0;
  u32 alone = NONE;  // A history of nothing but this access.

  u32 remembered() const { return std::min<u32>(made, changes.size()); }
  bool repeats(const Shadow::Record& earlier) const;
  void work_out(u32 cell, u32 mask);
  void settle(Change& change);
  void check(const Shadow::Record& earlier, u32 cell, u32 mask);
  void report(const Shadow::Record& earlier, u32 cell, u32 mask, bool only_fence);
};
