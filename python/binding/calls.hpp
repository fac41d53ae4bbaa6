// How a call leaves Python for the engine.
#pragma once

#include <nanobind/nanobind.h>

namespace zerort::python {

/// Held around every call that takes the engine's lock or waits for a peer. No thread then waits
/// for that lock with the GIL, so the engine's callbacks may safely wait for the GIL.
class EngineCall {
 public:
  EngineCall();
  ~EngineCall();
  EngineCall(const EngineCall&) = delete;
  EngineCall& operator=(const EngineCall&) = delete;

 private:
  nanobind::gil_scoped_release released_;
};

/// Python raises KeyboardInterrupt only once a call has returned. After this, a Ctrl-C whose call
/// has not returned within two seconds ends the process. Python's own handler must be in place.
void end_waits_on_interrupt();

}  // namespace zerort::python
