import itertools
import math
import random
from dataclasses import replace

import pytest

from fmhatune.catalog.families import family_of
from fmhatune.catalog.suites import SUITES
from fmhatune.deploy.cover import cover, regrets
from fmhatune.estimate.analytic import Constants, estimated_tflops, seconds
from fmhatune.estimate.forecast import Tuned, favourite, forecast
from fmhatune.estimate.work_distribution import work_distribution
from fmhatune.records import Standing
from fmhatune.store.listing import passed
from fmhatune.store.results import Store
from fmhatune_kernels.device.tile_order import overhang, paired_heads
from fmhatune_kernels.problem import Problem
from support.stored import STUDY, add

FAMILY, LLAMA = family_of("sm90"), SUITES["llama"][0]
TALL = dict(FAMILY.default(LLAMA.spec))
SQUARE = {**TALL, "tile_m": 128, "tile_n": 128, "kv_stages": 2, "thread_layout": "2wg_pingpong"}
SMALL = {**SQUARE, "tile_m": 64, "tile_n": 64, "thread_layout": "1wg", "o_path": "rmem"}


def llama(seq):
    return replace(LLAMA, seq=seq, seq_k=seq)


def test_a_config_that_wins_only_between_the_tuned_shapes_is_exported():
    tuned = [{"a": 1.0, "b": 1.02}, {"a": 1.0, "b": 1.03}]
    assert cover(tuned) == ["a"]
    assert sorted(cover(tuned, [{"a": 1.1, "b": 1.0}])) == ["a", "b"]


def test_a_spare_place_goes_to_a_small_forecast_gain_but_not_to_a_small_measured_one():
    first, close = {"a": 1.0, "b": 1.03}, {"a": 1.006, "b": 1.0}
    assert cover([first, close]) == ["a"]
    assert cover([first], [close]) == ["a", "b"]


def test_a_measured_loss_outweighs_a_forecast_one_that_is_barely_larger():
    tuned = [{**dict.fromkeys("abcde", 1.2), own: 1.0} for own in "abc"] + [{"a": 1.02, "d": 1.0}]
    assert sorted(cover(tuned, [{"a": 1.025, "e": 1.0}])) == list("abcd")
    assert sorted(cover(tuned, [{"a": 1.05, "e": 1.0}])) == list("abce")


def test_a_tiny_forecast_lead_yields_only_to_a_config_that_was_always_faster():
    always, once = ([Tuned(llama(1024), [0.95, 1.0]), Tuned(llama(8192), last)] for last in ([0.9, 1], [1, 0.9]))
    assert favourite([1.0, 1.005], always) == 1
    assert favourite([1.0, 1.02], always) == favourite([1.0, 1.005], once) == 0


def test_the_all_rounder_gives_way_when_the_specialists_need_every_place():
    shapes = [{**dict.fromkeys("abcd", 1.2), own: 1.0, "all": 1.05} for own in "abcd"]
    assert sorted(cover(shapes)) == list("abcd")


@pytest.mark.parametrize("seed", range(40))
def test_the_work_distribution_adds_up_to_the_problem(seed):
    chance = random.Random(seed)
    tiles, heads, per_sm = chance.randint(1, 200), chance.randint(1, 70), chance.randint(1, 2)
    problem = Problem.of(64, 128 * tiles, batch=1, heads=heads, causal=True)
    steps, _, count, _ = work_distribution(problem, 128, 64, chance.choice([3, 66, 132]), per_sm, True).sum(axis=(0, 1))
    assert count == pytest.approx(heads * tiles)
    assert steps == pytest.approx(heads * tiles * (tiles + 1), rel=0.01)  # A very long run of tiles is averaged.


@pytest.mark.parametrize("span", [128, 192])
def test_no_length_leaves_many_sms_idle(span):
    for seq in range(512, 32768, 131):
        steps = work_distribution(llama(seq), span, 64, 132, 1, True)[..., 0]
        assert steps.max() <= 1.2 * max(steps.mean(), math.ceil(seq / 64))


def test_blocks_that_share_an_sm_unevenly_do_best_if_the_first_has_more_to_do():
    kernel = FAMILY.cost_of(LLAMA.spec, SMALL)
    for seq, first_has_more in ((704, True), (1024, False)):
        first, second = work_distribution(llama(seq), 64, 64, 132, kernel.blocks_per_sm, True)[..., 0].max(axis=1)
        uneven, even = (seconds(llama(seq), kernel, k=Constants(favour=favour)) for favour in (1.1, 1))
        assert (first > second, uneven < even) == (first_has_more, first_has_more)


def test_a_short_last_tile_favours_tma_only_where_it_is_a_blocks_only_tile():
    kernels = [FAMILY.cost_of(LLAMA.spec, {**SMALL, "o_path": path}) for path in ("smem", "rmem")]
    ratio = {seq: seconds(llama(seq), kernels[0]) / seconds(llama(seq), kernels[1]) for seq in (520, 576, 1992, 2048)}
    assert ratio[520] < 0.97 * ratio[576]
    assert ratio[1992] == pytest.approx(ratio[2048], rel=0.002)


def test_a_brief_tile_waits_for_the_next_q_unless_it_is_a_blocks_last():
    problem = Problem.of(128, 512, batch=1, heads=1, causal=True)  # tiles of 4, 3, 2 and 1 steps
    assert work_distribution(problem, 128, 128, 1, 1, True)[0, 0, 0] == 4 + 3 + 2 + 1
    assert work_distribution(problem, 128, 128, 1, 1, True, least=3)[0, 0, 0] == 4 + 3 + 3 + 1


def test_a_shape_with_many_more_heads_says_less_than_one_of_another_length():
    kernels = tuple(FAMILY.cost_of(LLAMA.spec, TALL) for _ in range(2))
    tuned = [Tuned(replace(llama(1024), batch=8), [1, 0.9]), Tuned(llama(2048), [0.9, 1])]
    first, second = forecast(llama(1024), tuned, kernels)
    assert second < first


def test_every_block_is_dealt_a_tile_and_no_pair_is_split():
    for heads, tiles, blocks, cached in itertools.product(range(1, 40), range(1, 12), (1, 2, 5, 13), (1, 99)):
        blocks = min(blocks, heads * tiles)
        paired = paired_heads(heads, tiles, blocks, 1, cached)
        assert 0 <= paired < heads
        assert paired * tiles % 2 == 0
        assert heads * tiles - paired * tiles // 2 >= blocks


@pytest.mark.parametrize("seed", range(10))
def test_tiles_start_early_enough_to_save_every_block_of_keys_that_they_can(seed):
    chance = random.Random(seed)
    for _ in range(200):
        seq, span, keys = chance.randint(1, 3000), 64 * chance.randint(1, 6), 16 * chance.randint(2, 16)
        seq_k, spare = chance.choice([seq, chance.randint(1, 3000)]), -seq % span
        ends = range(seq_k + spare, seq_k - seq, -span)
        early = overhang(seq, seq_k, span, 64, keys)
        assert early in range(0, spare + 1, 64)
        ours, fewest = (sum(math.ceil((end - by) / keys) for end in ends) for by in (early, spare // 64 * 64))
        assert ours == fewest


def test_tiles_do_not_start_early_if_that_would_only_split_the_diagonal():
    assert overhang(seq=4016, seq_k=4016, tile_m=128, warpgroup_rows=64, tile_n=128) == 0
    assert overhang(seq=4016, seq_k=4016, tile_m=128, warpgroup_rows=64, tile_n=64) == 64
    assert overhang(seq=4016, seq_k=4080, tile_m=128, warpgroup_rows=64, tile_n=128) == 64


def test_short_wide_heads_stay_paired_if_going_singly_would_overrun_the_l2():
    assert paired_heads(heads=128, tiles_per_head=8, clusters=132, group=1, heads_in_l2=20) == 127
    assert paired_heads(heads=128, tiles_per_head=8, clusters=132, group=1, heads_in_l2=40) == 66


@pytest.mark.parametrize(("tied", "expected"), [(True, 1.002), (False, 1.05)])
def test_a_gap_that_the_final_called_noise_does_not_claim_a_place(tied, expected):
    best = add(config=TALL, time_us=100.0, score_us=100.0, standing=Standing(95, 105, tied=True))
    add(config=SQUARE, time_us=105.0, score_us=100.2, standing=Standing(98, 110, tied=tied))
    trials = passed(Store("results.db"), [STUDY])[STUDY]
    assert sorted(regrets(best, trials).values()) == pytest.approx([1, expected])


@pytest.mark.parametrize("seed", range(10))
def test_no_estimate_passes_the_data_sheet(seed):
    chance = random.Random(seed)
    for _ in range(100):
        seq, seq_k, left, right = (int(2 ** chance.uniform(0, 17)) for _ in range(4))
        window = chance.choice([None, (left, -1), (-1, right), (left, right)])
        options = {"causal": chance.random() < 0.5, "window": window, "varlen": chance.random() < 0.3}
        problem = Problem.of(chance.choice([8, 72, 128, 256]), seq, seq_k, chance.randint(1, 9), 2, **options)
        assert 0 < estimated_tflops(FAMILY, problem, FAMILY.default(problem.spec)) < 989, problem
