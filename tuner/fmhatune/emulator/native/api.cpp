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

}  // namespace

// Calls `report` for each finding. The kind "malformed" means that nothing was run.
extern "C" [[gnu::visibility("default")]] void emulate(const Request* request, void (*report)(const char*, const char*)) {
  DefaultArithmetic arithmetic;
  try {
    Program program = decode({request->ptx, request->ptx_size});
    Launch launch(*request, program);
    if (request->counts) launch.run();
    for (const Fault& finding : launch.findings) report(finding.kind.c_str(), finding.message.c_str());
  } catch (const Malformed& error) {
    report("malformed", error.message.c_str());
  } catch (const std::bad_alloc&) {
    report("malformed", "there is not enough memory to emulate this launch");
  }
}
