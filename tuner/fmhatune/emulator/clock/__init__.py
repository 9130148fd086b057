"""The timing model: how many cycles a launch takes on a Hopper or Blackwell GPU, and why. See docs/explaining.md."""

from fmhatune.emulator.clock.chain import Link, critical_chain
from fmhatune.emulator.clock.cubin import cubin_in
from fmhatune.emulator.clock.machines import Machine, machine_for
from fmhatune.emulator.clock.timeline import trace_events
from fmhatune.emulator.clock.timing import Timing, time_launch

__all__ = ["Link", "Machine", "Timing", "critical_chain", "cubin_in", "machine_for", "time_launch", "trace_events"]
