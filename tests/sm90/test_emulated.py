"""The Hopper kernels, compiled for real and run in the emulator."""

import itertools

import pytest
import torch

from fmhatune.check.gate import Gate
from fmhatune.devices.emulator_worker import check
from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.operations.operation import Case
from fmhatune.records import Variant
from fmhatune_kernels.problem import HEAD_SIZES, Problem, Spec
from fmhatune_kernels.sm90 import FAMILY
from support.attention_cases import CASES, attention_by
from support.samples import covering, default, slow_for_sizes_alone

pytestmark = pytest.mark.dsl
SPECS = [Spec(64, "fp16", True), Spec(128, "bf16", False), Spec(256, "bf16", True), Spec(64, "bf16", False)]


def judged(artifact, case):
    verdict = Gate([case], torch.device("cpu")).judge(EmulatedKernel(artifact.folder))
    return verdict.status, verdict.detail


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("hd", HEAD_SIZES)
def test_default_configs_pass_the_gate_and_spill_nothing(compiler, hd, causal):
    artifact = compiler.fetch(default("sm90", hd, causal=causal))
    verdict = check(artifact.folder, artifact.variant.spec)
    assert (verdict.status, verdict.detail, artifact.resources.spill_bytes) == ("ok", None, 0)


@pytest.mark.parametrize("variant", slow_for_sizes_alone(covering("sm90", SPECS), ["tile_n", "kv_stages"]))
def test_every_knob_value_passes_the_gate(compiler, variant):
    artifact = compiler.fetch(variant)
    assert artifact.error is None
    verdict = check(artifact.folder, variant.spec)
    assert (verdict.status, verdict.detail) == ("ok", None)


@pytest.mark.parametrize("case", CASES)
def test_known_answers(compiler, case):
    attend = attention_by(lambda s: EmulatedKernel(compiler.fetch(default("sm90", s.hd, s.dtype, s.causal)).folder))
    case(attend, torch.device("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("knob", FAMILY.knobs, ids=lambda knob: knob.name)
def test_each_knob_changes_the_code(compiler, knob):
    base = default("sm90", 64, causal=True)
    base = Variant("sm90", base.spec, {**base.config, "tile_m": 128, "tile_n": 64, "thread_layout": "2wg"})
    others = (Variant("sm90", base.spec, {**base.config, knob.name: value}) for value in knob.values)
    other = next(variant for variant in others if variant != base and compiler.offers(variant))

    def instructions(variant):
        lines = (compiler.fetch(variant).folder / "kernel.ptx").read_text().splitlines()
        return [line for line in lines if line.endswith(";") and "param" not in line]

    assert instructions(base) != instructions(other)


@pytest.mark.parametrize(("tiles", "heads", "sms"), [*itertools.product((1, 4, 5), (1, 3, 8), (2, 5)), (9, 2, 1)])
def test_persistent_ctas_leave_out_no_causal_tile(compiler, tiles, heads, sms):
    variant = default("sm90", 64, causal=True)
    seq = tiles * variant.config["tile_m"] - 70
    case = Case("balanced", Problem.of(64, seq, batch=1, heads=heads, causal=True), sms)
    assert judged(compiler.fetch(variant), case) == ("ok", None)


@pytest.mark.parametrize(("seq", "seq_k"), [(150, 150), (150, 214), (280, 100), (20, 256), (200, 200)])
def test_square_tiles_cover_a_ragged_sequence_wherever_they_start(compiler, seq, seq_k):
    variant = default("sm90", 64, causal=True)
    square = {**variant.config, "tile_m": 128, "tile_n": 128, "thread_layout": "2wg_pingpong"}
    case = Case("ragged", Problem.of(64, seq, seq_k, batch=1, heads=2, causal=True))
    assert judged(compiler.fetch(Variant("sm90", variant.spec, square)), case) == ("ok", None)


@pytest.mark.parametrize(("hd", "tile_m", "tile_n"), [(128, 128, 128), (64, 256, 48)])
def test_exponentiating_early_passes_the_gate_and_keeps_a_nan_to_its_row(compiler, hd, tile_m, tile_n):
    variant = default("sm90", hd)
    config = {**variant.config, "tile_m": tile_m, "tile_n": tile_n, "kv_stages": 2, "thread_layout": "2wg_pingpong"}
    assert FAMILY.plan(variant.spec, config).exponentiates_early
    folder = compiler.fetch(Variant("sm90", variant.spec, config)).folder
    verdict = check(folder, variant.spec)
    assert (verdict.status, verdict.detail) == ("ok", None)
    attend = attention_by(lambda _: EmulatedKernel(folder))
    q, k, v = torch.randn(3, 1, 400, 1, hd, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected, _ = attend(q, k, v)
    q[0, 5], expected[0, 5] = torch.nan, torch.nan
    torch.testing.assert_close(attend(q, k, v)[0], expected, atol=4e-3, rtol=0, equal_nan=True)


@pytest.mark.parametrize("hd", [*(pytest.param(hd, marks=pytest.mark.slow) for hd in (8, 48)), 88])
def test_a_row_stored_from_registers_may_end_at_any_lane(compiler, hd):
    variant = default("sm90", hd, causal=True)
    artifact = compiler.fetch(Variant("sm90", variant.spec, {**variant.config, "o_path": "rmem"}))
    assert judged(artifact, Case("ragged", Problem.of(hd, 203, batch=2, heads=3, causal=True))) == ("ok", None)


def test_large_scores_keep_the_accuracy_of_fp16(compiler):
    """So narrow a row shows it if the gate's extreme scores are rounded when they are scaled."""
    artifact = compiler.fetch(default("sm90", 16, "fp16", causal=True))
    verdict = check(artifact.folder, artifact.variant.spec)
    assert (verdict.status, verdict.detail) == ("ok", None)
