"""The forward pass over a KV cache: pages, lengths on the device, appending in place, and e4m3 with scales."""

from dataclasses import replace

from fmhatune.operations.forward import FORWARD
from fmhatune.operations.operation import Checks


def _checks() -> Checks:
    from fmhatune.operations.cached import checks

    return checks


CACHED = replace(FORWARD, checks=_checks)
