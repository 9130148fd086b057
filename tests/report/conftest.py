import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from fmhatune.catalog.families import family_of
from fmhatune.estimate.explanation import CHECKED, Explanation, Part, Span
from fmhatune.records import PeerResult, Resources, Result, Standing
from fmhatune.store.results import Run, Store
from fmhatune_kernels.problem import Problem
from support.stored import STUDY, add, copy_h200_results

ROOT = Path(__file__).parents[2]


@pytest.fixture
def shipped(no_gpu):
    return Path(shutil.copy(ROOT / "results.db", "results.db"))


@pytest.fixture
def h200(no_gpu):
    return copy_h200_results()


@pytest.fixture
def emulated(no_gpu):
    family = family_of("sm100")
    study = replace(STUDY, arch="sm100", gpu=None, driver=None, timing=None, source_hash=family.source_hash)
    spans = [Span("warps 0-3", "runs", 0, 900), Span("tensor cores", "MMA of warp 14", 100, 600)]
    chain = [Part("warps 0-3", "run", 7, 900)]
    modelled = Explanation(610, 10**6, 900, {"exp": 0.9, "tensor": 0.5}, chain, "B200", 1650, CHECKED["sm100"], spans)
    for p_path, estimate in (("tmem", 900.0), ("smem", 800.0)):
        config = {**family.default(study.problem.spec), "p_path": p_path, "mma_order": "awaited", "tile_n": 64}
        plan = family.plan(study.problem.spec, config)
        result = Result(study, config, "ok", "emulated", Resources(plan.smem_bytes, plan.tmem_columns, 128, 0))
        Store("results.db").add(Run.start(study), replace(result, estimated_tflops=estimate, modelled=modelled))
    return Path("results.db")


@pytest.fixture
def decoded(no_gpu):
    """A decode of 537 MB, on which two families competed. The second won, at 134.3 us."""
    problem = Problem.of(128, 1, seq_k=8192, batch=16, heads=32, kv_heads=8)
    first, second = (replace(STUDY, problem=problem, family="mine", source_hash=each) for each in "ab")
    add(first, time_us=400.0, standing=Standing(399, 401, tied=False), read_gb_per_s=4400.0)
    for splits, us in ((4, 134.3), (1, 268.6)):
        config, standing = {"generator": "decode", "splits": splits}, Standing(us - 1, us + 1, tied=splits == 4)
        add(second, config=config, time_us=us, standing=standing, read_gb_per_s=4400.0)
    peers = [
        PeerResult(problem, "fa4", "ok", 167.9, speedup=1.25, interval=(1.2, 1.3)),
        PeerResult(problem, "fa3", "ok", 135.6, speedup=1.01, interval=(0.99, 1.02)),
        PeerResult(problem, "<b>mine.py:f", "ok", 120.9, speedup=0.9, interval=(0.89, 0.91)),
        PeerResult(problem, "flash", "unavailable", detail="it has no such kernel"),
    ]
    Store("results.db").add_final(Run.start(second), [], peers, [])
    return Path("results.db")


@pytest.fixture
def empty(no_gpu):
    Path("results.db").touch()
    return Path("results.db")
