"""The prefill generators, which serve the calls with a cache that have too many queries for the decode generator."""

import random
from dataclasses import replace

import pytest
import torch

from fmhatune.catalog.families import ARCHS, families_of, family_of
from fmhatune.catalog.space import Space
from fmhatune.catalog.untuned import suggestion
from fmhatune.check.gate import Gate, PreparedCase
from fmhatune.estimate.analytic import seconds
from fmhatune.estimate.modelled import time_ours
from fmhatune.launch.call import completed
from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.operations import operation_of
from fmhatune.operations.operation import Case
from fmhatune.records import Variant
from fmhatune_kernels.family import generator_of
from fmhatune_kernels.problem import Problem, Spec
from support.random_cases import random_cache_case, random_case

CPU = torch.device("cpu")
CACHE = Spec(64, "bf16", True, cache=True)
EVERYTHING = Spec(88, "fp16", False, window=True, softcap=True, varlen=True, sinks=True, hd_v=40)
VARIANTS = {"a cache": (CACHE, {}), "everything": (EVERYTHING, {"tile_m": 128, "tile_n": 64, "splits": 2})}
LLAMA = {"heads": 32, "kv_heads": 8, "causal": True}


def built(compiler, arch, spec, knobs):
    artifact = compiler.fetch(Variant(arch, spec, compiler.complete(arch, spec, {**knobs, "generator": "prefill"})))
    assert artifact.error is None
    return artifact.folder


def assert_passes(place, folder, cases):
    verdict = Gate(cases, torch.device(place.device)).judge(place.load(folder))
    assert verdict.status == "ok", verdict.detail


def hard_and_random_cases(spec, seeds):
    draw = random_cache_case if spec.cache else random_case
    return [*operation_of(spec).checks().hard_cases(spec), *(draw(spec, seed, 400) for seed in range(seeds))]


def mixed_batch(page_size, sm_count):
    """Decodes and a chunk that are long enough to be split, around a prompt, in groups of five heads."""
    lengths = ((1, 1500), (130, 130), (2, 700), (0, 40), (30, 2100), (1, 1))
    problem = Problem(64, 130, 2100, len(lengths), 5, 1, causal=True, lse=True, varlen=True, page_size=page_size)
    return Case(f"pages of {page_size}", problem, sm_count, packing=lengths, appended=1)


@pytest.mark.parametrize("name", ["a cache", pytest.param("everything", marks=pytest.mark.slow)])
def test_hard_and_random_cases(place, compiler, name):
    spec, knobs = VARIANTS[name]
    cases = hard_and_random_cases(spec, 2 if place.device == "cpu" else 100)
    assert_passes(place, built(compiler, place.arch, spec, knobs), cases)


def test_each_way_of_loading_pages(place, compiler):
    cases = [mixed_batch(256, 9), mixed_batch(48, 2), mixed_batch(7, 20)]
    assert_passes(place, built(compiler, place.arch, CACHE, {}), cases)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_specs_and_configs(place, compiler, seed):
    chance = random.Random(seed)
    hd, hd_v = chance.randrange(8, 257, 8), chance.choice([None, chance.randrange(8, 257, 8)])
    flags = {name: chance.random() < 0.5 for name in ("causal", "window", "softcap", "sinks")}
    flags |= [{"cache": True}, {}, {"varlen": True}][seed % 3]
    spec = Spec(hd, chance.choice(["bf16", "fp16"]), **flags, hd_v=None if hd_v == hd else hd_v)
    [config] = Space.of(family_of(place.arch, "prefill"), spec).sample(1, seed)
    cases = hard_and_random_cases(spec, 6 if place.device == "cpu" else 30)
    assert_passes(place, built(compiler, place.arch, spec, config), cases)


@pytest.mark.dsl
@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_the_planner_splits_what_would_leave_sms_idle_and_the_bits_do_not_depend_on_the_order(compiler, arch):
    folder, case = built(compiler, arch, CACHE, {}), PreparedCase(replace(mixed_batch(16, 20), appended=0), CPU)
    outputs = []
    for seed in range(3):
        kernel = EmulatedKernel(folder, seed)
        call = completed(kernel.signature, case.call, kernel.sm_count)
        kernel(call)
        outputs.append(call["o"].clone())
    assert all(torch.equal(o, outputs[0]) for o in outputs)
    *_, combined_rows, sequences = call["plan_header"][:4].tolist()
    assert (combined_rows, sequences) == ((1 + 2 + 30) * 5, 5)  # All but the prompt and the sequence of one key.


@pytest.mark.dsl
@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_starts_that_contradict_one_another_reach_nothing_outside(compiler, arch):
    case = PreparedCase(replace(mixed_batch(16, 3), appended=0), CPU)
    starts = torch.tensor([-7, 131, 2**31 - 1, 90, 3, -(2**31), 0], dtype=torch.int32)
    EmulatedKernel(built(compiler, arch, CACHE, {}))({**case.call, "starts_q": starts})
    assert case.call["o"].isfinite().all()  # The first two sequences, held to the tensor, cover it.


@pytest.mark.dsl
def test_the_timing_model_follows_the_blackwell_default(compiler):
    folder = built(compiler, "sm100", CACHE, {})
    short, long = (time_ours(folder, Problem.of(64, 32, keys, 1, page_size=16, **LLAMA)) for keys in (512, 8192))
    assert len(short) == len(long) == 3
    assert long[1].cycles < 2 * short[1].cycles  # Sixteen times the keys, split among SMs that were idle.


@pytest.mark.parametrize("arch", ARCHS)
def test_every_head_size_has_a_default(arch):
    family = family_of(arch, "prefill")
    for hd in range(8, 257, 8):
        for hd_v in (None, 8, 96, 136, 256):
            spec = replace(CACHE, hd=hd, hd_v=hd_v)
            assert family.plan(spec, family.default(spec)).dealing.combines


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
@pytest.mark.parametrize(
    ("problem", "generator"),
    [
        (Problem.of(128, 2048, 8192, 64, decodes=62, **LLAMA), "prefill"),
        (Problem.of(128, 4096, batch=1, page_size=16, **LLAMA), "prefill"),
        (Problem.of(128, 256, 32768, 1, **LLAMA), "prefill"),
        (Problem.of(128, 4096, batch=1, **LLAMA), "forward"),
        (Problem.of(128, 256, 32768, 1, window=(128, 0), **LLAMA), "forward"),
        (Problem.of(128, 1, 8192, 64, page_size=16, **LLAMA), "decode"),
    ],
    ids=str,
)
def test_the_generator_with_no_tuning(arch, problem, generator):
    assert generator_of(suggestion(families_of(arch), problem)) == generator


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_the_estimate_knows_what_packing_and_splitting_save(arch):
    def estimate(problem, generator, **knobs):
        family = family_of(arch, generator)
        return seconds(problem, family.cost_of(problem.spec, {**family.default(problem.spec), **knobs}))

    chunk, mixed = Problem.of(128, 64, 16384, 1, **LLAMA), Problem.of(128, 2048, 8192, 64, decodes=62, **LLAMA)
    assert 2 * estimate(chunk, "prefill") < estimate(chunk, "prefill", splits=1)
    assert 2 * estimate(mixed, "prefill") < estimate(mixed, "forward")
    assert estimate(mixed, "prefill") > mixed.tensor_bytes / {"sm90": 3.35e12, "sm100": 8e12}[arch]
