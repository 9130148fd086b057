from contextlib import closing

import pytest

from fmhatune import machine
from fmhatune.devices.gpu import Gpu
from fmhatune.measure.contender import Contender
from fmhatune_kernels.problem import Problem

pytestmark = pytest.mark.gpu


def test_a_search_measures_stores_and_exports(tune, bundle_flags):
    problem = "--hd 64 --seq 700 --batch 1 --heads 4 --kv-heads 2 --causal --lse --timing rested"
    done = tune(f"fmha {problem} --trials 3 --json", *bundle_flags)
    assert [(trial["status"], trial["evidence"]) for trial in done.json["trials"]] == [("ok", "measured")] * 3
    assert {"cudnn", "flash"} <= {peer["name"] for peer in done.json["peers"] if peer["tflops"]}
    assert tune(f"export {problem} --json").json["results"] == [done.json["best"]]


def test_a_poisoned_context_is_replaced(monkeypatch):
    monkeypatch.setattr(Gpu, "station", "support.faulty_station:Station")
    problem = Problem.of(64, 256, batch=1)
    with closing(Gpu(machine.card_for(machine.gpu_arch()))) as gpu:
        assert [gpu.check(problem, Contender(maker)).status for maker in ("faulty", "flash")] == ["crashed", "ok"]
