"""A backward problem on its way from a search to an export, with stand-ins for the compiler and the GPU."""

import json
from pathlib import Path

import pytest

from fmhatune.deploy.table import read_table
from fmhatune.errors import UsageError
from fmhatune.runtime.sources import Exported
from fmhatune_kernels.problem import Problem


def test_an_export_carries_each_pass_its_own_kernel(tune, script):
    for flags in ("--set tile_n=64,128", "--backward --set stages=2 --set dq_path=tma,red"):
        assert tune(f"fmha --hd 64 --seq 1k --config {{}} {flags}").status == 0
    assert tune("export --with-kernels --out table.json").status == 0
    source = Exported(read_table(Path("table.json")))

    def config_of(**features):
        library = source.library("sm90", "NVIDIA Stand-in", Problem.of(64, 1500, **features))
        return json.loads(library.path.read_text())

    assert "generator" not in config_of(lse=True)
    assert config_of(backward=True)["generator"] == "backward"
    with pytest.raises(UsageError, match=r"no kernel for .* deterministic"):
        config_of(backward=True, deterministic=True)
