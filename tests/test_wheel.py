"""The wheel, installed outside the checkout. Its dependencies are borrowed from this environment."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from fmhatune.runtime.sources import Shipped
from fmhatune_kernels.problem import Problem

ROOT = Path(__file__).parents[1]


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.dsl
def test_the_installed_wheel_searches_reports_decodes_and_differentiates(no_gpu, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", ".", ROOT)
    venv.create("env")
    python, tune = tmp_path / "env/bin/python", tmp_path / "env/bin/fmhatune"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *Path().glob("*.whl"))
    # A plain path runs none of that folder's own .pth files, so the checkout stays out. The DSL needs its own.
    ours, borrowed = next(Path("env").glob("lib/*/site-packages")), Path(sysconfig.get_path("purelib"))
    (ours / "borrowed.pth").write_text(f"{borrowed}\n{borrowed / 'nvidia_cutlass_dsl/dsl_packages'}\n")

    best = json.loads(run(tune, "fmha", "--hd", "64", "--seq", "4k", "--trials", "2", "--json"))["best"]
    assert (best["status"], best["evidence"]) == ("ok", "emulated")
    run(tune, "report")
    run(tune, "notebook")
    assert "estimated TFLOP/s" in Path("report.html").read_text()
    code = """import fmhatune, fmhatune_kernels.problem as p, fmhatune.runtime.sources as s
print(fmhatune.__file__, p.__file__, s.Shipped().config("sm90", None, p.Problem.of(128, 1024))["tile_n"])"""
    *files, tile_n = run(python, "-c", code).split()
    assert all(Path(file).is_relative_to(tmp_path) for file in files)
    assert int(tile_n) == Shipped().config("sm90", None, Problem.of(128, 1024))["tile_n"]
    code = """import fmhatune, torch
q, k, v = torch.randn(3, 1, 40, 2, 64).bfloat16()
with fmhatune.emulating("sm90"):
    o = fmhatune.attention(q, k, v.requires_grad_(), causal=True)
    o.sum().backward()
    step = fmhatune.attention_with_kvcache(q[:, -1:], k, v.detach(), cache_seqlens=40, causal=True)
print(float((step - o.detach()[:, -1:]).abs().max()), float(v.grad.float().mean()))"""
    difference, mean_gradient = map(float, run(python, "-c", code).split())
    assert difference < 0.01
    assert mean_gradient == pytest.approx(1, abs=0.01)  # Each row of P adds up to 1.
