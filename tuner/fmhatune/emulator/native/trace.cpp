#include "trace.h"

namespace {

constexpr u32 LONGEST_RETRY = 32;  // Instructions between a poll that failed and the one that tries again.

struct CutShort {};

class Tracer : public Observer {
 public:
  Program program;

  Tracer(const Program& original, const TraceOrder& order) : program(original), order(order) {
    hollow_copies = order.visits;
    edit(original);
  }

  void run(Launch& launch) {
    buffers = launch.request.buffers;
    thread_local Storage storage;
    storage.fit(launch);
    if (order.alone) return run_alone(launch, storage);
    for (u64 steps = 0; started < order.cluster_count && steps <= order.all_steps;) {
      Cluster cluster(launch, storage, start_cluster());
      histories.assign(cluster.warps.size(), {});
      phases.clear();
      try {
        cluster.run();
      } catch (const CutShort&) {
        for (History& history : histories) history.records.push_back({RecordKind::Cut, 0, ALL});
      }
      steps += cluster.steps;
      deliver();
    }
  }

  void signalled(const void* barrier, u32 phase) override { note(RecordKind::Signal, barrier, phase); }
  void awaited(const void* barrier, u32 phase) override { note(RecordKind::Await, barrier, phase); }
  void touched(const Buffer& buffer, u64 address, u64 size) override {
    if (!measuring) return;
    measuring->lowest = measuring->buffer ? std::min(measuring->lowest, address) : address;
    measuring->highest = std::max(measuring->highest, address + size);
    measuring->buffer = &buffer - buffers + 1;
  }
  std::optional<u64> next_cluster() override {
    if (order.visits || started == order.cluster_count) return std::nullopt;
    return order.clusters[started++];
  }

 private:
  struct Origin {
    u32 place;  // In the original code; for a marker, the number of its block.
    Handler run;
  };
  struct History {
    vector<Record> records;
    size_t failed_poll = 0;  // The number of records up to one, if no event has come since.
    u64 failed_at = 0;
  };

  const TraceOrder& order;
  const Buffer* buffers = nullptr;
  vector<Origin> origins;  // For each instruction of the edited program.
  vector<History> histories;
  std::map<std::pair<const void*, u32>, u32> phases;
  Warp* in_event = nullptr;
  u32* visits = nullptr;
  vector<u32> since_failed_poll;  // The blocks that the surveyed warp has entered since then.
  u64 retry_until = 0;
  Totals* measuring = nullptr;
  u64 started = 0;

  static Tracer& of(Warp& warp) { return static_cast<Tracer&>(*warp.cluster.launch.observer); }
  const Origin& origin(const Inst& inst) const { return origins[&inst - program.code.data()]; }

  void edit(const Program& original) {
    vector<u32> moved(original.code.size());
    program.code.clear();
    for (u32 block = 0; block < order.block_count; block++) {
      u32 first = order.block_starts[block];
      moved[first] = program.code.size();
      Inst& marker = program.code.emplace_back();
      marker.run = run_marker;
      marker.line = original.code[first].line;
      origins.push_back({block, nullptr});
      for (u32 place = first; place < order.block_starts[block + 1]; place++) {
        if (place != first) moved[place] = program.code.size();
        if (order.treatments[place] == Treatment::Drop) continue;
        program.code.push_back(treated(original.code[place], order.treatments[place]));
        origins.push_back({place, original.code[place].run});
      }
    }
    for (Inst& inst : program.code)
      for (u32& target : inst.targets) target = moved[target];
    for (auto& [place, reason] : program.unsupported) place = moved[place];
  }

  Inst treated(Inst inst, Treatment treatment) const {
    if (treatment == Treatment::Jump) inst.guard = NONE;
    if (treatment == Treatment::Ones) inst.run = run_constant<1>;
    if (treatment == Treatment::Zeros) inst.run = run_constant<0>;
    if (treatment == Treatment::Ones || treatment == Treatment::Zeros) inst.yields = false;
    if (treatment == Treatment::Measure) inst.run = run_measured;
    if (treatment == Treatment::Event) inst.run = run_event;
    if (treatment == Treatment::Poll) inst.run = order.visits ? run_surveyed_poll : run_poll;
    return inst;
  }

  u64 start_cluster() {
    if (order.visits) visits = order.visits + started * order.block_count;
    return order.clusters[started++];
  }

  // Building a whole cluster takes longer than one warp's run, so only the warp is made anew.
  void run_alone(Launch& launch, Storage& storage) {
    Cluster cluster(launch, storage, 0);
    Cta& cta = cluster.ctas[0];
    program.has_wgmma = false;
    for (u64 steps = 0; started < order.cluster_count && steps <= order.all_steps; steps += cluster.steps) {
      cluster.steps = 0;
      cluster.index = unflatten(start_cluster(), launch.clusters);
      for (u32 axis = 0; axis < 3; axis++) cta.index[axis] = cluster.index[axis] * launch.request.cluster[axis];
      Warp warp(cta, order.warp, storage.regs.data(), storage.marks.data(), launch.request.counts);
      while (warp.alive) {
        if (launch.request.interrupted()) throw Interrupted{};
        if (!warp.can_run()) fault("deadlock", "the lanes of ", warp.name(), " wait for each other");
        warp.run_slice();
      }
      deliver();
    }
  }

  void deliver() const {
    if (visits) return order.deliver(visits, order.block_count * sizeof *visits);
    for (const History& history : histories)
      order.deliver(history.records.data(), history.records.size() * sizeof(Record));
  }

  void note(RecordKind kind, const void* barrier, u32 phase) {
    if (!in_event) return;
    u32 number = phases.try_emplace({barrier, phase}, phases.size()).first->second;
    vector<Record>& records = histories[in_event->id].records;
    if (records.back().kind != kind || records.back().subject != number)
      records.push_back({kind, number, in_event->path.lanes});
  }

  static void run_marker(Warp& warp, const Inst& inst, u32 lanes) {
    Tracer& tracer = of(warp);
    if (warp.cluster.steps > tracer.order.cluster_steps) {
      if (tracer.visits) fault("step_limit", "no end within the limit of ", tracer.order.cluster_steps, " steps");
      throw CutShort{};
    }
    u32 block = tracer.origin(inst).place;
    if (!tracer.visits) tracer.histories[warp.id].records.push_back({RecordKind::Block, block, lanes});
    else if (warp.id == tracer.order.warp && (lanes & 1)) tracer.count_visit(warp, block);
  }

  void count_visit(const Warp& warp, u32 block) {
    visits[block]++;
    if (warp.counts[Instructions] < retry_until) since_failed_poll.push_back(block);
  }

  template <u32 VALUE>
  static void run_constant(Warp& warp, const Inst& inst, u32 lanes) {
    for (u32 slot : inst.writes) warp.fill(slot, VALUE, 0, lanes);
  }

  static void run_measured(Warp& warp, const Inst& inst, u32 lanes) {
    Tracer& tracer = of(warp);
    Totals& totals = tracer.order.totals[tracer.origin(inst).place];
    for (u32 unit = 0; unit < UNITS; unit++) totals.counts[unit] -= warp.counts[unit];
    for (size_t n = 0; n < std::min(inst.in.size(), std::size(totals.operands)); n++)
      totals.operands[n] = warp.regs[inst.in[n]][first_lane(lanes)];
    tracer.measuring = &totals;
    tracer.origin(inst).run(warp, inst, lanes);
    tracer.measuring = nullptr;
    for (u32 unit = 0; unit < UNITS; unit++) totals.counts[unit] += warp.counts[unit];
    totals.runs++;
  }

  // Asynchronous work happens as it is issued, so the signals that it sends come while its instruction runs.
  void follow_barriers(Warp& warp, const Inst& inst, u32 lanes) {
    in_event = &warp;
    run_measured(warp, inst, lanes);
    in_event = nullptr;
  }

  static void run_event(Warp& warp, const Inst& inst, u32 lanes) {
    Tracer& tracer = of(warp);
    History& history = tracer.histories[warp.id];
    history.failed_poll = 0;
    history.records.push_back({RecordKind::Event, tracer.origin(inst).place, warp.path.lanes});
    tracer.follow_barriers(warp, inst, lanes);
  }

  // How often a wait spins is an accident of this run's order. It is recorded as one poll that passes.
  static void run_poll(Warp& warp, const Inst& inst, u32 lanes) {
    Tracer& tracer = of(warp);
    History& history = tracer.histories[warp.id];
    u64 now = warp.counts[Instructions];
    if (history.failed_poll && now <= history.failed_at + LONGEST_RETRY) history.records.resize(history.failed_poll);
    else history.records.push_back({RecordKind::Event, tracer.origin(inst).place, warp.path.lanes});
    size_t before = history.records.size();
    tracer.follow_barriers(warp, inst, lanes);
    history.failed_poll = history.records.size() == before ? before : 0;
    history.failed_at = now;
  }

  // A survey leaves the spinning out too.
  static void run_surveyed_poll(Warp& warp, const Inst& inst, u32 lanes) {
    Tracer& tracer = of(warp);
    tracer.origin(inst).run(warp, inst, lanes);
    if (warp.id != tracer.order.warp) return;
    u64 now = warp.counts[Instructions];
    if (now < tracer.retry_until)
      for (u32 block : tracer.since_failed_poll) tracer.visits[block]--;
    tracer.since_failed_poll.clear();
    tracer.retry_until = warp.regs[inst.writes[0]][first_lane(lanes)] ? 0 : now + LONGEST_RETRY;
  }
};

void append_numbers(string& text, const vector<u32>& some, const vector<u32>& more = {}) {
  text += ";";
  for (const vector<u32>* numbers : {&some, &more})
    for (u32 number : *numbers) text += std::to_string(number) + " ";
}

}  // namespace

void deliver_listing(const Program& program, Deliver deliver) {
  string text;
  for (const Inst& inst : program.code) {
    text += inst.opcode;
    append_numbers(text, {inst.line});
    append_numbers(text, inst.guard == NONE ? vector<u32>{} : vector{inst.guard});
    append_numbers(text, inst.targets);
    append_numbers(text, inst.reads, inst.opcode.empty() ? inst.in : vector<u32>{});
    append_numbers(text, inst.writes, inst.opcode.empty() ? inst.out : vector<u32>{});
    text += "\n";
  }
  deliver(text.data(), text.size());
}

void run_traced(Launch& original, const TraceOrder& order) {
  Tracer tracer(original.program, order);
  Request request = original.request;
  request.seed = u64(Timing::Early);
  Launch launch(request, tracer.program);
  launch.observer = &tracer;
  try {
    tracer.run(launch);
  } catch (const Fault& fatal) {
    original.findings.push_back(fatal);  // Lesser findings are for an ordinary run to give: edits can cause them.
  }
}
