"""Families that compete on one problem. One of them takes a workspace and makes two launches."""

import json
from pathlib import Path

import jsonschema
import pytest
import torch

import fmhatune
from fmhatune import emulator
from fmhatune.build.compiler import Compiler
from fmhatune.deploy import schema
from fmhatune.operations.forward.reference import reference
from support.samples import RIVALS

PROBLEM = "--hd 64 --seq 256 --batch 1 --heads 2"
STAGED = {"generator": "staged", "warps": 4}


def test_each_family_has_a_space_and_a_knob_chooses_among_them(tune):
    def space(flags=""):
        return tune(f"space {PROBLEM} {flags} --json --family", RIVALS)

    both = space().json
    assert (both["legal"], [rival["configs"] for rival in both["rivals"]]) == (9, [[STAGED]])
    assert space("--set generator=staged").json["configs"] == [STAGED]
    for only_the_first in ("--set generator=forward", "--set unroll=1,2,4"):
        assert {**space(only_the_first).json, "rivals": both["rivals"]} == both
        assert "rivals" not in space(only_the_first).json
    assert "use forward, staged" in space("--set generator=other").err


def test_one_final_race_decides_and_a_table_holds_both_winners(tune, script, monkeypatch):
    for seq, winner in ((256, "staged"), (4096, "forward")):
        script({"": {"likes": {"generator": "staged"} if winner == "staged" else {"unroll": 2}}})
        done = tune(f"fmha --hd 64 --seq {seq} --trials 1 --json --family", RIVALS).json
        assert len({trial["source_hash"] for trial in done["trials"]}) == 2
        assert all(trial["final"] for trial in done["trials"])
        assert done["best"]["config"].get("generator", "forward") == winner
        assert tune(f"best --hd 64 --seq {seq} --json --family", RIVALS).json == done["best"]
    export = tune("export --with-kernels --out table.json --json --family", RIVALS).json
    jsonschema.validate(export, json.loads(schema.FILE.read_text()))
    (table,) = export["tables"]
    assert (export["version"], len(table["configs"])) == (2, 2)
    assert [table["configs"][shape["config"]]["config"] == STAGED for shape in table["shapes"]] == [True, False]
    assert all(None not in shape["of_best"] for shape in table["shapes"])


@pytest.mark.dsl
@pytest.mark.slow
def test_two_launches_and_a_workspace_pass_the_gate_from_a_bundle(tune, no_gpu, monkeypatch):
    monkeypatch.setattr(Compiler, "fetch_fa4", lambda *_: None)  # The peer takes longer to build than both families.
    assert tune(f"build {PROBLEM} --trials 1 --out both.bundle --json --family", RIVALS).json["built"] == 2
    done = tune(f"check {PROBLEM} --set generator=staged --bundle both.bundle --dump launches --json")
    assert (done.json["config"], done.json["status"]) == (STAGED, "ok")
    assert tune("emulate launches/2 --out after").status == 0
    q, k, v, o = map(emulator.load_launch(Path("after")).tensor, "qkvo")
    expected = reference(q, k, v, False, 0.125).o
    assert (o - expected).norm() < 0.003 * expected.norm()


@pytest.mark.gpu
@pytest.mark.dsl
def test_a_workspace_is_checked_timed_exported_and_called_on_a_card(tune):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the families are for SM90")
    best = tune(f"fmha {PROBLEM} --set generator=staged --timing rested --json --family", RIVALS).json["best"]
    assert (best["config"], best["evidence"], best["time_us"] > 0) == (STAGED, "measured", True)
    assert tune("export --with-kernels --out table.json --family", RIVALS).status == 0
    attend = fmhatune.load("table.json")
    for _ in range(2):
        q, k, v = torch.randn(3, 2, 100, 3, 64, device="cuda", dtype=torch.bfloat16)
        expected = reference(q, k, v, False, 0.125).o
        assert (attend(q, k, v) - expected).norm() < 0.003 * expected.norm()
