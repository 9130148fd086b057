// What Python calls.
#include <cfenv>

#include "machine.h"

namespace {

// The caller may have set another rounding mode, or flushing of subnormals.
struct DefaultArithmetic {
  fenv_t saved;
  DefaultArithmetic() { fegetenv(&saved), fesetenv(FE_DFL_ENV); }
  ~DefaultArithmetic() { fesetenv(&saved); }
};

// A kernel is usually run several times in a row, and decoding it takes as long as a small run.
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

}  // namespace

// Calls `report` for each finding. The kind "malformed" means that nothing was run.
extern "C" [[gnu::visibility("default")]] void emulate(const Request* request,
                                                       void (*report)(const char*, const char*)) {
  DefaultArithmetic arithmetic;
  try {
    Launch launch(*request, decoded({request->ptx, request->ptx_size}));
    if (request->counts) launch.run();
    for (const Fault& finding : launch.findings) report(finding.kind.c_str(), finding.message.c_str());
  } catch (const Malformed& error) {
    report("malformed", error.message.c_str());
  } catch (const Interrupted&) {
  } catch (const std::bad_alloc&) {
    report("malformed", "there is not enough memory to emulate this launch");
  }
}
