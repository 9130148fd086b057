"""The config that a shape gets with no tuning."""

import itertools
import random
from dataclasses import replace
from pathlib import Path

import pytest

from fmhatune.catalog.families import families_of, family_of
from fmhatune.catalog.space import is_legal
from fmhatune.deploy.table import read_table
from fmhatune.devices.replay import Landscape
from fmhatune.estimate import untuned
from fmhatune.estimate.untuned import untuned_config
from fmhatune.records import config_key
from fmhatune.runtime import sources
from fmhatune.runtime.sources import Shipped
from fmhatune_kernels.family import Illegal, generator_of
from fmhatune_kernels.problem import Problem, Spec

HOPPER = family_of("sm90")
ROOT = Path(__file__).parents[2]
LANDSCAPES = sorted(ROOT.glob("benchmarks/landscapes/*.json"))
RELEASES_LANDSCAPES = sorted(ROOT.glob("tests/support/h200_landscapes/*.json"))  # of the kernels of fd24972
SHORT_WINDOW = Problem.of(64, 8192, batch=1, heads=64, kv_heads=8, causal=True, window=(127, 0))


def test_every_shortlisted_config_is_legal_and_has_registers_to_spare():
    sizes = range(8, 257, 8)
    for hd, hd_v, varlen in itertools.product(sizes, sizes, (False, True)):
        spec = Spec(hd, "bf16", True, varlen=varlen, hd_v=None if hd_v == hd else hd_v)
        for config in HOPPER.shortlist(spec):
            assert is_legal([HOPPER], spec, config), (spec, config)
            assert not HOPPER.cost_of(spec, config).likely_spill_bytes, (spec, config)


@pytest.mark.parametrize("path", RELEASES_LANDSCAPES, ids=lambda path: path.stem)
def test_the_choice_is_within_one_percent_of_the_best_that_an_h200_timed(path):
    landscape = Landscape.read(path)
    as_recorded = replace(  # That kernel's consumers took every step, and no pair of CTAs was timed.
        HOPPER,
        cost=lambda plan: HOPPER.cost(plan)._replace(sitting_out_rows=0),
        shortlist=lambda spec: [config for config in HOPPER.shortlist(spec) if config["ctas"] == 1],
    )
    config = untuned_config([as_recorded], landscape.problem)
    us = landscape.times_us[tuple(config[name] for name in landscape.knobs)]
    assert us <= 1.01 * min(filter(None, landscape.times_us.values()))


@pytest.mark.parametrize("path", LANDSCAPES, ids=lambda path: path.stem)
def test_the_choice_loses_less_to_any_shortlisted_config_than_is_worth_another_kernel(path):
    landscape = Landscape.read(path)
    timed = [each for each in HOPPER.shortlist(landscape.problem.spec) if landscape.point(each) in landscape.times_us]
    config = untuned_config([replace(HOPPER, shortlist=lambda _: timed)], landscape.problem)
    times = [landscape.times_us[landscape.point(each)] for each in (config, *timed)]
    assert len(timed) > 1
    assert times[0] <= untuned._WORTHWHILE * min(times)


def test_a_short_window_gets_the_lowest_tile_and_a_long_one_the_highest():
    assert Shipped().config("sm90", None, SHORT_WINDOW)["tile_m"] == 64
    assert Shipped().config("sm90", None, replace(SHORT_WINDOW, window=(4095, 0)))["tile_m"] == 192


def test_a_shipped_table_gives_way_on_a_shape_that_none_of_its_configs_suits():
    assert Shipped().config("sm90", None, Problem.of(64, 1024))["tile_m"] == 192
    assert Shipped().config("sm90", None, Problem.of(64, 256, batch=64, heads=16))["tile_m"] == 128


def test_fp16_takes_what_was_measured_in_bf16(monkeypatch):
    table = read_table(ROOT / "tests/released/fd24972/configs.json")
    monkeypatch.setattr(sources, "_shipped_tables", lambda: [table])
    problem = Problem.of(64, 1024, causal=True)
    measured = Shipped().config("sm90", None, problem)
    assert measured not in HOPPER.shortlist(problem.spec)
    assert Shipped().config("sm90", None, replace(problem, dtype="fp16")) == measured


def test_lengths_that_vary_compile_no_more_than_the_shortlist():
    chance = random.Random(0)
    problems = [Problem.of(72, chance.randint(100, 5000), batch=chance.randint(1, 8)) for _ in range(40)]
    assert 1 < len({config_key(Shipped().config("sm90", None, problem)) for problem in problems}) <= 3


def test_many_packed_prompts_with_grouped_heads_go_to_the_prefill_generator():
    many = Problem.of(128, 2048, batch=16, heads=32, kv_heads=8, causal=True, varlen=True)
    problems = (many, replace(many, batch=2, seq=200, seq_k=200), replace(many, kv_heads=32))
    chosen = [generator_of(Shipped().config("sm90", None, each)) for each in problems]
    assert chosen == ["prefill", "forward", "forward"]


def test_a_table_of_short_sequences_does_not_decide_long_ones():
    problem = Problem.of(80, 4096, batch=4, heads=10)  # Its spec was tuned at 257 alone.
    assert Shipped().config("sm90", None, problem) == untuned_config([HOPPER], problem)


def test_a_head_size_that_tma_loads_slowly_gets_a_pair_of_ctas():
    assert Shipped().config("sm90", None, Problem.of(72, 729, batch=32, heads=16))["ctas"] == 2


def test_packed_batches_of_like_sizes_share_one_estimate():
    untuned._fastest.cache_clear()
    for batch, longest in itertools.product(range(300, 304), range(2100, 2500, 100)):
        untuned_config(families_of("sm90"), Problem.of(128, longest, batch=batch, causal=True, varlen=True))
    assert untuned._fastest.cache_info().misses == 1


def test_a_derived_family_is_offered_only_what_it_can_generate():
    def plan(spec, config):
        if config["tile_m"] != 192:
            raise Illegal("this family has three consumers", "")
        return HOPPER.plan(spec, config)

    assert untuned_config([replace(HOPPER, plan=plan)], SHORT_WINDOW)["tile_m"] == 192
    assert untuned_config([replace(HOPPER, knobs=HOPPER.knobs[1:])], SHORT_WINDOW) == {}
