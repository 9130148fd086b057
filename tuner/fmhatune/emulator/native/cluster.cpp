// Decides what happens next in a cluster: which warp runs, and when asynchronous operations finish.
#include "machine.h"

namespace {

constexpr u32 MOST_AGENTS = 8192;
constexpr u32 REGISTER_FILE = 65536;
constexpr u32 MOST_UNDEFINED_READS = 3;
constexpr u32 STEPS_PER_SLICE = 8;

// The registers that a thread starts with. ptxas gives a kernel that uses setmaxnreg all that its directives allow.
u32 registers_at_launch(const Launch& launch) {
  auto directive = [&](string_view name, u32 otherwise) {
    auto found = launch.program.module.directives.find(name);
    return found == launch.program.module.directives.end() || found->second.empty() ? otherwise : found->second[0];
  };
  u32 ctas_per_sm = std::clamp(directive(".minnctapersm", 1), 1u, 32u);
  u32 share = REGISTER_FILE / (ctas_per_sm * ((launch.warps_per_cta() + 3) / 4 * 4) * WARP) / 8 * 8;
  return std::min({share, (std::min(directive(".maxnreg", 256), 256u) + 7) / 8 * 8});
}

// Writes ascending numbers as ranges, such as "4-7, 9".
string ranges(const vector<u32>& numbers) {
  string text;
  size_t first = 0;
  while (first < numbers.size()) {
    size_t last = first;
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) last++;
    text += cat(first ? ", " : "", numbers[first]);
    if (last > first) text += cat("-", numbers[last]);
    first = last + 1;
  }
  return text;
}

}  // namespace

void Storage::fit(const Launch& launch) {
  memories.resize(volume(launch.request.cluster));
  size_t slots = size_t(launch.program.slots) * launch.warps_per_cta() * memories.size();
  regs.assign(slots, {});
  marks.resize(slots);
}

Cta::Cta(Cluster& cluster, CtaMemory& memory, u32 rank, Dim3 index)
    : cluster(cluster), memory(memory), rank(rank), index(index) {
  u32 size = cluster.program.dynamic_start + cluster.launch.request.dynamic_shared;
  memory.shared.assign(size, POISON);
  memory.shared_undefined.assign(size, 1);
  memory.shared_shadow.reset((size + 15) / 16, false);
  memory.tensor_shadow.reset(TMEM_COLUMNS * 4, true);
}

string Cta::describe_shared(u32 offset) const {
  u32 start = cluster.program.dynamic_start;
  string place =
      offset >= start ? cat("shared byte ", offset - start) : cat("static shared byte ", i64(offset) - SHARED_START);
  return cluster.ctas.size() > 1 ? cat(place, " of ", name()) : place;
}

void Cta::outside_shared(u64 offset, u32 size) const {
  fault("bounds", size, " bytes at shared byte ", i64(offset) - cluster.program.dynamic_start,
        " are outside the CTA's ", cluster.launch.request.dynamic_shared);
}

Cta& Cta::peer() {
  if ((rank ^ 1) >= cluster.ctas.size()) fault("invalid", ".cta_group::2 needs a pair of CTAs in the cluster");
  return cluster.ctas[rank ^ 1];
}

SharedPlace Cta::locate(Space space, u64 address, u32 size, u32 alignment) {
  if (space == Space::Generic && !in_window(address, Space::Shared))
    fault("bounds", "the generic address ", Hex{address}, " is not in shared memory");
  u32 owner = u32(address) >> RANK_SHIFT;
  u32 offset = field(address, 0, RANK_SHIFT);
  if (space == Space::Shared ? owner != rank : owner >= cluster.ctas.size()) {
    fault("bounds", "the shared address ", Hex{u32(address)}, " is outside this ",
          space == Space::Shared ? "CTA" : "cluster");
  }
  check_shared(offset, size);
  if (offset & (alignment - 1))
    fault("misaligned", describe_shared(offset), " is not aligned to ", alignment, " bytes");
  return {owner == rank ? this : &cluster.ctas[owner], offset};
}

Cluster::Cluster(Launch& launch, Storage& storage, u64 number)
    : launch(launch),
      program(launch.program),
      number(number),
      index(unflatten(number, launch.clusters)),
      timing(Timing(launch.request.seed % 3)) {
  const Request& request = launch.request;
  starting_registers = registers_at_launch(launch);
  steps_allowed = request.step_limit;
  u32 per_cta = launch.warps_per_cta();
  for (u32 rank = 0; rank < storage.memories.size(); rank++) {
    Dim3 at = launch.cta_index(number, rank);
    Cta& cta = ctas.emplace_back(*this, storage.memories[rank], rank, at);
    u64 cta_number = at[0] + u64(request.grid[0]) * (at[1] + u64(request.grid[1]) * at[2]);
    for (u32 n = 0; n < per_cta; n++) {
      size_t slot = size_t(rank * per_cta + n) * program.slots;
      warps.emplace_back(cta, n, &storage.regs[slot], &storage.marks[slot],
                         request.counts + (cta_number * per_cta + n) * UNITS);
    }
    cta.live_warps = per_cta;
  }
  live_warps = warps.size();
  agents = 2 * generic_agents();
  for (Warp& warp : warps) warp.small_copies.queue.agent = warps.size() + warp.id;
  earlier_launches = new_agent();
  patience = 16 << launch.random.below(3) * 3;
}

u32 Cluster::new_agent() {
  if (agents == MOST_AGENTS)
    fault("unsupported", "a cluster with this many mbarriers and issuing threads is not emulated");
  u32 agent = agents;
  agents++;
  return agent;
}

void Cluster::blame(const Fault& cause, u32 warp, const Inst& inst) const {
  throw BlamedFault{{cause.kind, cat(warps[warp].name(), ", ", program.where(inst), ": ", cause.message)}};
}

void Cluster::happen(const Pending& operation) {
  try {
    operation.happen(operation);
  } catch (const BlamedFault&) {
    throw;
  } catch (const Fault& cause) {
    blame(cause, operation.by.warp, *operation.by.inst);
  }
}

void Cluster::finish(Queue& queue, u32 number) {
  for (; queue.done < number; queue.done++) {
    happen(queue.pending.front());
    queue.pending.pop_front();
  }
}

// Lets one outstanding operation happen, if there is any.
bool Cluster::advance() {
  u32 choices = unordered.size();
  for (Queue* queue : queues) choices += queue->done < queue->issued;
  if (!choices) return false;
  u32 choice = launch.random.below(choices);
  for (Queue* queue : queues) {
    if (queue->done == queue->issued) continue;
    if (choice == 0) {
      finish(*queue, queue->done + 1);
      return true;
    }
    choice--;
  }
  std::swap(unordered[choice], unordered.back());
  happen(unordered.back());
  unordered.pop_back();
  return true;
}

// Gives the warp of highest priority that can run, so that some warps get as far ahead as their barriers let them.
Warp* Cluster::choose_warp() {
  Warp* best = nullptr;
  for (Warp& warp : warps)
    if (warp.alive && (!best || warp.priority > best->priority) && warp.can_run()) best = &warp;
  return best;
}

void Cluster::run() {
  run_for(~0ull);
  if (live_warps) report_stall();
}

bool Cluster::run_for(u64 slices) {
  Random& random = launch.random;
  for (u64 slice = 0; live_warps; slice++) {
    if (slice == slices) return true;
    if (launch.slices++ % 1024 == 0 && launch.request.interrupted()) throw Interrupted{};
    if (timing == Timing::Random) {
      while (!random.below(3))
        if (!advance()) break;
    } else if (!random.below(4096)) {
      advance();  // Or a warp that polls in a long loop would hold the operation off for ever.
    }
    if (Warp* warp = choose_warp()) {
      warp->run_slice();
      if (!random.below(patience)) warp->priority = random.next();
    } else if (!advance()) {
      return slice > 0;
    }
    if (steps > steps_allowed)
      fault("step_limit", "no end within the limit of ", launch.request.step_limit, " steps: ", positions());
    steps += STEPS_PER_SLICE;
  }
  while (advance()) {
  }
  check_exits();
  return true;
}

bool Cluster::waits_for_flag() const {
  auto waits = [](const Path& path) { return path.wait && path.wait->on_flag; };
  return std::ranges::any_of(
      warps, [&](const Warp& warp) { return waits(warp.path) || std::ranges::any_of(warp.parked, waits); });
}

// Says where each warp is and what it waits for, with warps that are alike in one phrase.
string Cluster::positions() const {
  string text;
  for (const Cta& cta : ctas) {
    vector<std::pair<string, vector<u32>>> alike;
    for (const Warp& warp : warps) {
      if (&warp.cta != &cta) continue;
      vector<Path> paths = warp.parked;
      if (warp.path.lanes) paths.push_back(warp.path);
      string state = warp.alive ? "" : "exited";
      for (const Path& path : paths) {
        state += cat(state.empty() ? "" : " and ", paths.size() > 1 ? cat("lanes ", Hex{path.lanes}, " ") : "");
        if (path.wait)
          state += cat("in ", program.where(*path.wait->inst), " waiting for ", path.wait->reason());
        else
          state += cat("at ", program.where(program.code[path.pc]), path.gathering ? " waiting for other lanes" : "");
      }
      auto same = std::find_if(alike.begin(), alike.end(), [&](const auto& entry) { return entry.first == state; });
      if (same == alike.end())
        alike.push_back({state, {warp.index}});
      else
        same->second.push_back(warp.index);
    }
    text += cat(text.empty() ? "in " : ". In ", cta.name(), ": ");
    for (const auto& [state, indices] : alike) {
      text += cat(&state == &alike[0].first ? "" : "; ", indices.size() > 1 ? "warps " : "warp ", ranges(indices), " ",
                  state);
    }
  }
  return text;
}

void Cluster::report_stall() const {
  string kind = "deadlock";
  for (const Warp& warp : warps)
    if (warp.alive && warp.path.wait && warp.path.wait->kind != string_view("deadlock")) kind = warp.path.wait->kind;
  fault(kind.c_str(), "no warp can go on: ", positions());
}

// A CTA's memory goes to another when it exits, so every access to it must be complete by then.
void Cluster::check_exits() {
  for (Cta& cta : ctas) {
    launch.outlasts_earlier |= cta.at_exit[earlier_launches] && !cta.lets_next_start_early;
    Epoch exit{&program.code.back(), 0, 0, u16(cta.rank * launch.warps_per_cta())};
    Access release(cta, cta.memory.shared_shadow, cta.at_exit, exit, Write | Release);
    for (u32 cell = 0; cell < cta.memory.shared_shadow.size(); cell++) release.touch(cell, 0xffff);
    for (auto [column, allocation] : cta.allocations) {
      if (launch.is_new(allocation.by, exit.inst)) {
        launch.report("leak", cat(cta.name(), " never frees the ", allocation.columns,
                                  " columns of tensor memory from ", program.where(*allocation.by)));
      }
    }
  }
}

void Cluster::note_undefined_read(Epoch by) {
  if (undefined_reads.size() == MOST_UNDEFINED_READS) return;
  for (Epoch known : undefined_reads)
    if (known.inst == by.inst) return;
  undefined_reads.push_back(by);
}

void Cluster::report_undefined_output(Epoch by, u64 address) {
  if (!launch.is_new(by.inst, nullptr)) return;
  string origins;
  for (Epoch read : undefined_reads)
    origins += cat(origins.empty() ? "" : "; ", warps[read.warp].name(), ", ", program.where(*read.inst));
  launch.report(
      "uninitialized",
      cat(warps[by.warp].name(), ", ", program.where(*by.inst), ": the value for global address ", Hex{address},
          origins.empty() ? " comes from a register that nothing wrote"
                          : " comes from memory or a register that nothing wrote. The first reads of such memory: ",
          origins));
}
