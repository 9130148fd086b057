"""The Blackwell kernels, compiled for real and run in the emulator."""

import itertools
import random
import re
import shutil
from contextlib import suppress

import pytest
import torch

from fmhatune.devices.emulator_worker import check
from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.records import Variant
from fmhatune_kernels.family import Illegal
from fmhatune_kernels.problem import Spec
from fmhatune_kernels.sm100 import FAMILY
from support.attention_cases import CASES, attention_by
from support.samples import default, slow_for_sizes_alone

pytestmark = pytest.mark.dsl
SPECS = [Spec(64, "fp16", True), Spec(128, "bf16", False), Spec(256, "bf16", True), Spec(64, "bf16", False)]

SIZES = ["tile_n", "kv_stages", "softmax_registers", "poly_percent"]
SMALL = {"tile_m": 128, "tile_n": 64, "thread_layout": "1wg", "rescale": "lazy", "mma_order": "awaited", "ctas": 1}


def sample():
    """Every knob value. Legal configs are drawn at random, since listing the space would slow every collection."""
    chance, variants = random.Random(0), []
    missing = {(knob.name, value) for knob in FAMILY.knobs for value in knob.values + knob.retired}
    specs = itertools.cycle(SPECS)
    while missing:
        spec, legal = next(specs), []
        for _ in range(1000):
            with suppress(Illegal):
                config = {knob.name: chance.choice(knob.values + knob.retired) for knob in FAMILY.knobs}
                FAMILY.plan(spec, config)
                legal.append(config)
        best = max(legal, key=lambda config: len(missing & config.items()))
        if missing & best.items():
            missing -= best.items()
            variants.append(Variant("sm100", spec, best))
    return variants


def changed(variant, **knobs):
    return Variant("sm100", variant.spec, {**variant.config, **knobs})


def ptx(compiler, variant):
    return (compiler.fetch(variant).folder / "kernel.ptx").read_text()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("hd", [64, 128, 256])
def test_default_configs_pass_the_gate_and_spill_nothing(compiler, hd, causal):
    artifact = compiler.fetch(default("sm100", hd, causal=causal))
    verdict = check(artifact.folder, artifact.variant.spec)
    assert (verdict.status, verdict.detail, artifact.resources.spill_bytes) == ("ok", None, 0)


@pytest.mark.parametrize("variant", slow_for_sizes_alone(sample(), SIZES))
def test_every_knob_value_passes_the_gate(compiler, variant):
    artifact = compiler.fetch(variant)
    assert artifact.error is None
    # The roles trade registers out of what the launch was given, so the plan has to know that number exactly.
    assert artifact.resources.registers == FAMILY.plan(variant.spec, variant.config).launch_registers
    verdict = check(artifact.folder, variant.spec)
    assert (verdict.status, verdict.detail) == ("ok", None)


@pytest.mark.parametrize("p_path", ["tmem", pytest.param("smem", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_known_answers(compiler, case, p_path):
    def kernel_for(spec):
        variant = changed(default("sm100", spec.hd, spec.dtype, spec.causal), p_path=p_path)
        return EmulatedKernel(compiler.fetch(variant).folder)

    case(attention_by(kernel_for), torch.device("cpu"))


def test_the_two_paths_take_p_from_different_memories(compiler):
    """A GEMM's A operand is `[address]` in tensor memory, or a descriptor of shared memory."""
    in_tmem, in_smem = (ptx(compiler, changed(default("sm100", 64), p_path=path)) for path in ("tmem", "smem"))

    def sources(text):
        operands = re.findall(r"tcgen05\.mma\S*\s+\[[^\]]+\],\s*(\S)", text)
        return operands.count("["), len(operands) - operands.count("[")

    # Two Q stages, each with 4 instructions for Q K' and 8 for P V.
    assert (sources(in_tmem), sources(in_smem)) == ((16, 8), (0, 24))
    # A row of P is four stores of 16 words, or 16 vector stores. It is there with and without the mask, and to redo.
    assert in_tmem.count("tcgen05.st.sync") - in_smem.count("tcgen05.st.sync") == 4 * 4
    assert in_smem.count("st.shared.v4") - in_tmem.count("st.shared.v4") == 4 * 16


@pytest.mark.parametrize("fence", ["before_thread_sync", "after_thread_sync"])
def test_the_gate_fails_a_kernel_without_its_fences(compiler, tmp_path, fence):
    variant = default("sm100", 64)
    folder = shutil.copytree(compiler.fetch(variant).folder, tmp_path / "unfenced")
    (folder / "kernel.ptx").write_text(ptx(compiler, variant).replace(f"tcgen05.fence::{fence};", ""))
    assert "race" in check(folder, variant.spec).detail


@pytest.mark.slow
@pytest.mark.parametrize("knob", FAMILY.knobs, ids=lambda knob: knob.name)
def test_each_knob_changes_the_code(compiler, knob):
    needs = {"stagger": {"tile_m": 256, "thread_layout": "2wg"}, "pair_waits": {"ctas": 2}}.get(knob.name, {})
    base = changed(default("sm100", 64, causal=True), **SMALL | needs)
    other = next(changed(base, **{knob.name: value}) for value in knob.values if value != base.config[knob.name])

    def instructions(variant):
        return [line for line in ptx(compiler, variant).splitlines() if line.endswith(";") and "param" not in line]

    assert instructions(base) != instructions(other)
