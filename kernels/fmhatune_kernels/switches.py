"""The environment variables that change the generated code."""

import os


def unbounded_waits() -> bool:
    """Whether a wait goes on for ever, so that a kernel which stands at a breakpoint does not trap."""
    return os.environ.get("FMHATUNE_UNBOUNDED_WAITS", "0") not in ("", "0")
