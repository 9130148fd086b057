"""The real compiler and the real emulator, through the command line and from Python."""

import json
from pathlib import Path

import pytest
import torch

import fmhatune
from fmhatune import emulator
from fmhatune.operations.forward.reference import reference
from support.samples import FAULTY

pytestmark = [pytest.mark.dsl, pytest.mark.usefixtures("no_gpu")]
EXAMPLE = Path(__file__).parents[2] / "examples" / "warp_per_row.py"


def test_the_main_job_gives_estimates_and_says_so(tune):
    done = tune("fmha --hd 64 --seq 4096 --trials 3 --json")
    assert {trial["config"]["p_path"] for trial in done.json["trials"]} == {"tmem", "smem"}
    for trial in done.json["trials"]:
        assert (trial["arch"], trial["status"], trial["evidence"]) == ("sm100", "ok", "emulated")
        assert (trial["tflops"], trial["time_us"], trial["gpu"]) == (None, None, None)
        assert 0 < trial["estimated_tflops"] <= done.json["best"]["estimated_tflops"]
    assert "tune build" in done.err
    assert "(not measured)" in tune("best --hd 64 --seq 4096").out
    assert "estimates" in tune("export").out
    assert json.loads(Path("configs/sm100-estimated.json").read_text())["evidence"] == "emulated"
    # With one trial a side, the stored ones would set the default against the best of the other path.
    ablation = tune("ablate --hd 64 --seq 4096 --knob p_path --trials 2 --pairs 0").out
    assert "answer: tmem (by estimates" in ablation
    assert "reason: " in ablation


def test_a_dumped_launch_replays_to_the_right_output(tune):
    assert tune("check --hd 64 --seq 200 --batch 1 --heads 2 --causal --arch sm90 --dump before").status == 0
    done = tune("emulate before --out after --json")
    assert (done.status, done.json) == (0, {"findings": []})
    q, k, v, o = map(emulator.load_launch(Path("after")).tensor, "qkvo")
    expected = reference(q, k, v, True, 0.125).o
    assert (o - expected).norm() / expected.norm() < 0.003
    assert emulator.load_launch(Path("before")).tensor("o").isnan().all()
    assert tune("emulate before --steps 100 --json").status == 1
    assert tune("emulate missing").status == 2


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_emulate_from_python(arch):
    q, k, v = torch.randn(3, 1, 150, 2, 128, generator=torch.Generator().manual_seed(0)).bfloat16()[..., ::2]
    o, lse = fmhatune.emulate(q, k, v, arch=arch, scale=0.2, return_lse=True)
    expected = reference(q, k, v, False, 0.2)
    assert (o - expected.o).norm() / expected.o.norm() < 0.003
    torch.testing.assert_close(lse, expected.lse, atol=1e-3, rtol=0)


def test_emulate_refuses_bad_arguments_before_any_build():
    x = torch.zeros(1, 4, 3, 64, dtype=torch.bfloat16)
    bad = {"hd 7": [x[..., :7]] * 3, "multiple": [x, x[:, :, :2], x[:, :, :2]], "float16": [x.float()] * 3}
    for cause, tensors in bad.items():
        with pytest.raises(ValueError, match=cause):
            fmhatune.emulate(*tensors)


def test_a_users_own_kernel_is_tuned_and_kept_apart(tune):
    best = tune("fmha --hd 64 --seq 512 --trials 1 --json --family", EXAMPLE).json["best"]
    assert (best["family"], best["config"], best["status"]) == ("warp_per_row", {"warps": 4, "unroll": 2}, "ok")
    assert tune("best --hd 64 --seq 512").status == 1
    assert tune("best --hd 64 --seq 512 --json --family", EXAMPLE).json == best
    assert tune("space --hd 256 --seq 512 --json --family", EXAMPLE).json["legal"] == 6


def test_planted_faults_are_told_apart(tune):
    faults = "--set warps=4 --set fault=bad_access,half_the_rows,compiler_abort"
    done = tune(f"fmha --hd 64 --seq 256 {faults} --json --family", FAULTY)
    outcomes = {trial["config"]["fault"]: trial["status"] for trial in done.json["trials"]}
    assert outcomes == {"bad_access": "crashed", "half_the_rows": "wrong", "compiler_abort": "build_failed"}
    assert done.status == 1


@pytest.mark.parametrize(("text", "cause"), [("x = 1", "must set FAMILY"), ("1 / 0", "ZeroDivision"), ("(", "Syntax")])
def test_a_bad_family_file_gets_one_line(tune, tmp_path, text, cause):
    (file := tmp_path / "mine.py").write_text(text)
    done = tune("fmha --hd 64 --seq 512 --family", file)
    assert (done.status, done.err.count("\n")) == (2, 1)
    assert cause in done.err
