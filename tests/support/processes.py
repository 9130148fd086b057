import os
import sys
from pathlib import Path


def environment(cache):
    """For a program under test. Its cache marks it and all that it starts."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "FMHATUNE_CACHE": str(cache), "TUNER": str(cache)}


def started_with(env):
    def marked(process):
        try:
            return f"TUNER={env['TUNER']}\0".encode() in (process / "environ").read_bytes()
        except OSError:
            return False

    return [process for process in Path("/proc").glob("[0-9]*") if marked(process)]
