"""The rules and the untuned choices of the Hopper backward family."""

import pytest

from fmhatune.catalog.families import family_of
from fmhatune.catalog.suites import SUITES
from fmhatune_kernels.family import Illegal
from fmhatune_kernels.problem import Problem, Spec

FAMILY = family_of("sm90", "backward")


def test_ping_pong_needs_two_stages_of_do():
    spec, grid = Spec(128, "bf16", True, backward=True), {"schedule": "grid"}
    through_smem = {"tile_m": 80, "dq_transposed": True, "p_path": "smem", "thread_layout": "2wg", "dq_path": "tma"}
    config = {**FAMILY.default(spec), **grid, **through_smem}
    assert FAMILY.plan(spec, config).passes[-1].stages.streamed_value == 1
    with pytest.raises(Illegal, match="the dO of two steps"):
        FAMILY.plan(spec, {**config, "thread_layout": "2wg_pingpong"})


def test_dq_gets_a_pass_of_its_own_where_wide_heads_see_few_keys():
    def dq_path(hd, seq, **features):
        return FAMILY.suggest(Problem.of(hd, seq, causal=True, backward=True, **features))["dq_path"]

    assert dq_path(128, 1024) == dq_path(128, 8192, window=(128, 0)) == "pass"
    assert "pass" not in (dq_path(128, 4096), dq_path(64, 1024))


def test_heads_get_work_tiles_of_their_own_only_where_sms_would_idle():
    assert {FAMILY.suggest(problem)["heads"] for problem in SUITES["training"]} == {"group"}
    assert FAMILY.suggest(Problem.of(128, 8192, batch=1, heads=8, kv_heads=1, backward=True))["heads"] == "one"
