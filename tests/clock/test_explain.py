"""`tune explain`, and the model on our real kernels."""

import json
import re
from pathlib import Path

import pytest

from fmhatune.estimate.modelled import time_ours
from fmhatune.records import Variant
from fmhatune_kernels.problem import Problem

pytestmark = [pytest.mark.dsl, pytest.mark.usefixtures("no_gpu")]


def test_explain_gives_the_step_its_limit_and_a_timeline(tune):
    found = tune("explain --hd 64 --seq 4096 --arch sm100 --trace timeline.json --json").json
    assert (found["evidence"], found["peers"]) == ("modelled", [])
    assert "never on a Blackwell card" in found["note"]
    assert max(found["busy"], key=found["busy"].get) == "exp"
    assert found["limit"] in ("exp", "chain")
    # Two tiles of 128 by 128 take the tensor cores 1,024 cycles.
    assert found["busy"]["tensor"] * found["cycles_per_step"] == pytest.approx(1024, rel=0.1)
    events = json.loads(Path("timeline.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert {"warp 0", "tensor cores", "TMA 0"} <= tracks
    assert not Path("results.db").exists()


@pytest.mark.slow
def test_explain_writes_the_code_with_source_lines(tune):
    done = tune("explain --hd 64 --seq 256 --arch sm90 --code code")
    assert "not measured" in done.out
    assert Path("code/kernel.cubin").read_bytes().startswith(b"\x7fELF")
    assert ".loc" in Path("code/kernel.ptx").read_text()
    assert re.search(r'File ".*\.py", line \d+', Path("code/kernel.sass").read_text())


def test_explain_refuses_bad_flags_before_any_build(tune):
    for flags in ("--peer cudnn", "--set tile_n=64,128", "--set nothing=1"):
        done = tune(f"explain --hd 64 --seq 256 {flags}")
        assert (done.status, done.err.count("\n")) == (2, 1)


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_the_sass_has_every_event_and_a_huge_problem_scales(compiler, arch):
    small, huge = (Problem.of(128, seq, batch=2, heads=16, causal=True) for seq in (8192, 131072))
    folder = compiler.fetch(Variant(arch, small.spec, compiler.complete(arch, small.spec, {}))).folder
    (short,), (long,) = time_ours(folder, small), time_ours(folder, huge)
    assert all(leg.ops for routes in short.sample.routes for route in set(routes) for leg in route.legs)
    assert 0.85 * 256 < long.cycles / short.cycles < 256


def test_a_launch_folder_is_timed_on_request(tune):
    assert tune("check --hd 64 --seq 200 --batch 1 --heads 2 --causal --arch sm90 --dump launch").status == 0
    done = tune("emulate launch --cycles --json")
    explained = tune("explain --hd 64 --seq 200 --batch 1 --heads 2 --causal --arch sm90 --json").json
    assert (done.status, done.json["findings"]) == (0, [])
    assert done.json["cycles"] == pytest.approx(explained["cycles"], rel=0.1)
