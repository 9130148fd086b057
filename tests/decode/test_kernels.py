"""The decode generator through the gate: its hard cases, seeded random caches, and the ordering of its combine."""

import random
import re
import shutil
from dataclasses import replace

import pytest
import torch

from fmhatune.catalog.families import family_of
from fmhatune.catalog.space import Space
from fmhatune.check.gate import Gate, PreparedCase
from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.operations import operation_of
from fmhatune.records import Variant
from fmhatune_kernels.decode.defaults import default_config
from fmhatune_kernels.problem import Spec
from support.random_cases import random_cache_case, random_case

CPU = torch.device("cpu")
PLAIN = Spec(64, "bf16", True, cache=True)
EVERYTHING = Spec(80, "bf16", False, window=True, softcap=True, sinks=True, hd_v=48, cache=True, kv_dtype="fp8")
VARIANTS = {
    "plain": (PLAIN, default_config(PLAIN)),
    "everything": (EVERYTHING, {**default_config(EVERYTHING, 32), "combine": "last"}),
}


def built(compiler, arch, spec, config):
    artifact = compiler.fetch(Variant(arch, spec, config))
    assert artifact.error is None
    return artifact.folder


def assert_passes(place, folder, spec, seeds):
    draw = random_cache_case if spec.cache else random_case
    cases = [*operation_of(spec).checks().hard_cases(spec), *(draw(spec, seed, 400) for seed in range(seeds))]
    verdict = Gate(cases, torch.device(place.device)).judge(place.load(folder))
    assert verdict.status == "ok", verdict.detail


@pytest.mark.parametrize("name", VARIANTS)
def test_hard_and_random_caches(place, compiler, name):
    spec, config = VARIANTS[name]
    assert_passes(place, built(compiler, place.arch, spec, config), spec, 8 if place.device == "cpu" else 150)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_specs_and_configs(place, compiler, seed):
    chance = random.Random(seed)
    kind = [{"cache": True}, {"cache": True, "kv_dtype": "fp8"}, {}, {"varlen": True}][seed % 4]
    sizes = range(16, 257, 16) if "kv_dtype" in kind else range(8, 257, 8)
    hd, hd_v = chance.choice(sizes), chance.choice([None, chance.choice(sizes)])
    flags = {name: chance.random() < 0.5 for name in ("causal", "window", "softcap", "sinks")}
    spec = Spec(hd, chance.choice(["bf16", "fp16"]), **flags, hd_v=None if hd_v == hd else hd_v, **kind)
    [config] = Space.of(family_of(place.arch, "decode"), spec).sample(1, seed)
    assert_passes(place, built(compiler, place.arch, spec, config), spec, 6 if place.device == "cpu" else 30)


def test_every_head_size_has_a_default_for_every_number_of_rows():
    family = family_of("sm90", "decode")
    for hd in range(16, 257, 48):
        for spec in (replace(PLAIN, hd=hd), replace(EVERYTHING, hd=hd, hd_v=256), replace(PLAIN, hd=8, hd_v=hd)):
            for rows in (1, 9, 24, 64, 128):
                assert family.plan(spec, default_config(spec, rows)).config.tile_m >= min(rows, 64)


@pytest.mark.dsl
@pytest.mark.parametrize(
    ("name", "kernel", "ordering", "without"),
    [
        ("plain", "combine", r"griddepcontrol\.wait;", ""),
        ("plain", "decode", r"griddepcontrol\.wait;", ""),
        ("everything", "decode", r"atom\.acq_rel", "atom.relaxed"),
        ("everything", "decode", r"atom\.acq_rel", "atom.release"),
    ],
)
def test_the_emulator_finds_a_missing_order_in_global_memory(compiler, tmp_path, name, kernel, ordering, without):
    spec, config = VARIANTS[name]
    folder = shutil.copytree(built(compiler, "sm90", spec, config), tmp_path / "broken")
    entries = re.split(r"(?=\.entry )", (folder / "kernel.ptx").read_text())
    broken = [
        re.sub(ordering, without, each) if each.startswith(f".entry kernel_cutlass_{kernel}") else each
        for each in entries
    ]
    assert broken != entries
    (folder / "kernel.ptx").write_text("".join(broken))
    verdict = Gate(operation_of(spec).checks().hard_cases(spec)[:2], CPU).judge(EmulatedKernel(folder))
    assert "race" in verdict.detail


@pytest.mark.dsl
def test_the_bits_do_not_depend_on_which_split_ends_last(compiler):
    spec, config = VARIANTS["everything"]
    case, folder = (
        PreparedCase(operation_of(spec).checks().hard_cases(spec)[0], CPU),
        built(compiler, "sm90", spec, config),
    )
    outputs = []
    for seed in range(3):
        EmulatedKernel(folder, seed)(case.call)
        outputs.append((case.call["o"].clone(), case.call["lse"].clone()))
    assert all(torch.equal(o, outputs[0][0]) and torch.equal(lse, outputs[0][1]) for o, lse in outputs)


class Meddling(EmulatedKernel):
    """A right kernel, whose call is first changed into what a faulty one would make of it."""

    def __init__(self, folder, meddle):
        super().__init__(folder)
        self._meddle = meddle

    def __call__(self, call):
        super().__call__({**call, **self._meddle(call)})


@pytest.mark.dsl
@pytest.mark.parametrize(
    ("meddle", "found"),
    [
        (lambda call: {"k_scale": call["k_scale"][:1]}, "a dense cache"),
        (lambda call: {"lengths": call["lengths"] + 1}, "not finite"),
        (lambda call: {"k": call["k"].clone(), "v": call["v"].clone()}, "cache is wrong after appending"),
        (
            lambda call: {"page_table": call["page_table"].clamp(0, len(call["k"]) - 1)} if call["paged"] else {},
            "stray",
        ),
    ],
    ids=["one head's scale for all", "an unused slot read", "nothing appended", "another sequence's page read"],
)
def test_the_gate_rejects(compiler, meddle, found):
    spec, config = VARIANTS["everything"]
    gate = Gate(operation_of(spec).checks().hard_cases(spec), CPU)
    verdict = gate.judge(Meddling(built(compiler, "sm90", spec, config), meddle))
    assert verdict.status == "wrong"
    assert found in verdict.detail
