// The entry points that core.py and trace.py call.
#include <cfenv>

#include "trace.h"

namespace {

// Puts IEEE's default arithmetic in force while it lives. The caller may have another rounding mode, or flush
// subnormals.
struct DefaultArithmetic {
  fenv_t saved;
  DefaultArithmetic() {
    fegetenv(&saved);
    fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { fesetenv(&saved); }
};

// The program for a PTX text. The last one is kept: a kernel is usually run several times in a row, and decoding it
// takes as long as a small run.
const Program& decoded(string_view text) {
  thread_local string last_text;
  thread_local std::unique_ptr<Program> program;
  if (!program || text != last_text) {
    program.reset();
    last_text = text;
    program = std::make_unique<Program>(decode(last_text));
  }
  return *program;
}

using Report = void (*)(const char* kind, const char* message);

// Calls `report` for each finding of `work`. The kind "malformed" means that nothing was run.
void with_launch(const Request& request, Report report, const std::function<void(Launch&)>& work) {
  DefaultArithmetic arithmetic;
  try {
    Launch launch(request, decoded({request.ptx, request.ptx_size}));
    work(launch);
    for (const Fault& finding : launch.findings) report(finding.kind.c_str(), finding.message.c_str());
  } catch (const Malformed& error) {
    report("malformed", error.message.c_str());
  } catch (const Interrupted&) {
  } catch (const std::bad_alloc&) {
    report("malformed", "there is not enough memory to emulate this launch");
  }
}

}  // namespace

extern "C" [[gnu::visibility("default")]] void validate(const Request* request, Report report) {
  with_launch(*request, report, [](Launch&) {});
}

// Delivers the ranges that the launch read, and then those that it wrote.
extern "C" [[gnu::visibility("default")]] void emulate(const Request* request, Report report, Deliver deliver,
                                                       bool* outlasts_earlier) {
  vector<Range> watched;
  for (bool again = true; std::exchange(again, false);) {
    with_launch(*request, report, [&](Launch& launch) {
      GlobalShadow shadow(watched);
      try {
        launch.run(shadow);
      } catch (const Unwatched& write) {
        const Buffer& buffer = launch.buffer_at(write.address);
        watched.push_back({buffer.address, buffer.address + buffer.span});
        shadow.undo_writes();
        std::fill_n(request->counts, volume(request->grid) * launch.warps_per_cta() * UNITS, 0);
        launch.findings.clear();
        again = true;
        return;
      }
      for (GlobalTouch touch : {Loads, Stores}) {
        vector<Range> ranges = shadow.footprint(touch);
        deliver(ranges.data(), ranges.size() * sizeof(Range));
      }
      *outlasts_earlier = launch.outlasts_earlier;
    });
  }
}

extern "C" [[gnu::visibility("default")]] void list_code(const Request* request, Report report, Deliver deliver) {
  with_launch(*request, report, [=](Launch& launch) { deliver_listing(launch.program, deliver); });
}

extern "C" [[gnu::visibility("default")]] void trace(const Request* request, Report report, const TraceOrder* order) {
  with_launch(*request, report, [=](Launch& launch) { run_traced(launch, *order); });
}
