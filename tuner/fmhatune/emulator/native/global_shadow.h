// Happens-before on global memory, within one launch and against the launches that may still be running before it.
//
// Most reads are of memory that the launch never writes, so a read only sets bits until its page is written. If a write
// then meets such a read, the launch is undone and run again with every read of that buffer recorded.
#pragma once

#include "shadow.h"

struct Cluster;

enum GlobalTouch : u8 {
  Loads = 1,
  Stores = 2,
  Coherent = 4,      // An atomic, a reduction, or a volatile, relaxed, acquiring or releasing access.
  ThroughL1 = 8,     // A load that may hit a stale line unless an acquire comes before it.
  NonCoherent = 16,  // ld.global.nc.
  FloatSum = 32,     // An addition whose rounding depends on its place in the order.
  BulkStore = 64,
};

// The addresses from `first` up to `end`.
struct Range {
  u64 first, end;
};

// Thrown at a write to an address whose reads were not recorded.
struct Unwatched {
  u64 address;
};

class GlobalShadow {
 public:
  explicit GlobalShadow(vector<Range> watched) : watched(std::move(watched)) {}
  void undo_writes() const;
  vector<Range> footprint(GlobalTouch touch) const;  // All that was loaded, or all that was stored, in rising order.

 private:
  friend class GlobalAccess;
  static constexpr u32 LINE_BYTES = 64, PAGE_LINES = 64, PAGE_BYTES = LINE_BYTES * PAGE_LINES;

  // A mask has a bit for each byte of a line.
  struct Record {
    Epoch by;
    u64 mask;
    u32 cluster;
    u8 touch;
  };
  struct Line {
    vector<Record> records;  // The oldest first.
    u64 stored = 0, unrecorded = 0;
    bool has_weak = false;  // Whether any access has not been Coherent.
  };
  struct Page {
    u64 loaded[PAGE_LINES] = {};
    vector<Line> lines;  // Empty while reads go unrecorded.

    void start_recording();
  };

  vector<Range> watched;
  std::unordered_map<u64, Page> pages;
  vector<std::pair<u8*, u32>> overwritten;  // Each place that was written for the first time, and its size.
  vector<u8> old_bytes;                     // What those places held, one after another.

  Page& page(u64 number);
};

// One instruction's access to global memory, piece by piece. Under an Observer it does nothing.
class GlobalAccess {
 public:
  GlobalAccess(Cluster& cluster, const Clock& clock, Epoch by, int touch);

  // Comes before the memory at `data` changes. A plain store gives the bytes that it is about to write.
  void touch(u64 address, u32 size, u8* data = nullptr, const u8* stored = nullptr);

 private:
  using Record = GlobalShadow::Record;
  using Line = GlobalShadow::Line;

  Cluster& cluster;
  GlobalShadow* shadow;
  const Clock& clock;
  Epoch by;
  u8 kind;
  bool overlaps_earlier;  // Whether earlier launches may still be running.
  u64 page_number = ~0ull;
  GlobalShadow::Page* page = nullptr;

  bool follows(const Record& earlier) const;
  bool conflicts(const Record& earlier) const;
  void check(const Line& line, u64 line_address, u64 mask, u64 same_bytes);
  void record(Line& line, u64 mask, u64 replaced);
  void check_earlier_launches(u64 address, u32 size);
  string describe(u32 cluster_number, Epoch epoch, u8 touch) const;
  string advice(const Record& earlier) const;
};
