"""The switch that takes the bound off every wait, for debuggers."""

import json
import subprocess
import sys

import pytest

from fmhatune_kernels.sm100 import FAMILY

BUILD = """
import json
from contextlib import closing
from fmhatune.build.compiler import Compiler
from fmhatune.records import Variant
from fmhatune_kernels.problem import Spec
from fmhatune_kernels.sm100 import FAMILY

spec = Spec(64, "bf16", False)
config = {**FAMILY.default(spec), "tile_m": 128, "tile_n": 64, "thread_layout": "1wg", "rescale": "lazy"}
with closing(Compiler(1)) as compiler:
    ptx = (compiler.fetch(Variant("sm100", spec, config)).folder / "kernel.ptx").read_text()
print(json.dumps([FAMILY.source_hash, FAMILY.build_hash, "try_wait" in ptx, "globaltimer" in ptx]))
"""


@pytest.mark.dsl
def test_such_a_kernel_reads_no_timer_and_is_kept_apart(monkeypatch):
    usual = FAMILY.source_hash, FAMILY.build_hash
    monkeypatch.setenv("FMHATUNE_UNBOUNDED_WAITS", "1")
    done = subprocess.run([sys.executable, "-c", BUILD], capture_output=True, text=True, check=True)
    source_hash, build_hash, waits, reads_timer = json.loads(done.stdout)
    assert (waits, reads_timer) == (True, False)
    assert not {source_hash, build_hash} & set(usual)
