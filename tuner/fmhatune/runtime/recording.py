"""Records the problems that a program's attention calls pose, as a workload file."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fmhatune.host.paths import require_writable
from fmhatune.runtime.backend import counting
from fmhatune.workload.writing import write_workload
from fmhatune_kernels.problem import Problem


@contextmanager
def recording(path: str | os.PathLike[str]) -> Iterator[Counter[Problem]]:
    """Counts the calls that our kernels run inside this block, in any thread, and then writes them as a workload.

    The file is CSV, or JSON or JSON Lines if its name says so. It is also written if the block raises.
    """
    require_writable(target := Path(path).absolute())
    with counting() as counts:
        try:
            yield counts
        finally:
            if counts:
                write_workload(target, Counter(counts))
            else:
                advice = "for torch's own attention, activate fmhatune first: see register_torch"
                logging.getLogger("fmhatune").warning(
                    "no call ran our kernels, so %s is not written (%s)", path, advice
                )
