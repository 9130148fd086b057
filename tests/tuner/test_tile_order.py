"""The tile order that the kernels trace and the estimate evaluates, here on plain integers."""

import itertools
import math
import random

import pytest

from fmhatune.estimate.work_distribution import work_distribution
from fmhatune_kernels.device.tile_order import TileOrder, rotated_tile, scheduler_params
from fmhatune_kernels.problem import Problem

TILE = 128


def random_problem(chance):
    """Some have more keys than the L2 holds for two heads, which changes the order."""
    seq, kv_heads = TILE * chance.randint(1, 24), chance.randint(1, 4)
    seq_k = seq + TILE * chance.choice([0, 100, 400])
    heads = kv_heads * chance.choice([1, 1, 4])
    return Problem.of(
        128, seq, seq_k, chance.randint(1, 5), heads, kv_heads, causal=True, hd_v=chance.choice([64, 128])
    )


def work_of_each_cluster(problem, resident, balanced, persistent):
    params = scheduler_params(
        batch=problem.batch,
        heads=problem.heads,
        kv_heads=problem.kv_heads,
        tiles_per_head=problem.seq // TILE,
        seq_k=problem.seq_k,
        hd=problem.hd,
        hd_v=problem.spec.head_size_v,
        pair_among=resident if balanced and persistent else None,
    )
    clusters = min(params.tiles, resident) if persistent else params.tiles
    orders = [TileOrder(params, balanced, persistent, lambda own=own: (own, clusters)) for own in range(clusters)]
    return [[order.head_and_tile(index) for index in range(order.work_count())] for order in orders]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("balanced", [False, True])
def test_every_work_tile_is_taken_once_and_no_cluster_is_idle(balanced, persistent):
    chance = random.Random(0)
    for _ in range(60):
        problem = random_problem(chance)
        work = work_of_each_cluster(problem, chance.choice([1, 3, 66, 132]), balanced, persistent)
        every_tile = itertools.product(range(problem.batch * problem.heads), range(problem.seq // TILE))
        assert sorted(itertools.chain(*work)) == list(every_tile), problem
        assert all(work), problem


def test_the_estimate_gives_each_cluster_the_steps_of_its_own_work_tiles():
    chance = random.Random(1)
    for _ in range(60):
        problem, sms = random_problem(chance), chance.choice([20, 66, 132])
        before_diagonal = (problem.seq_k - problem.seq) // TILE
        work = work_of_each_cluster(problem, sms, balanced=True, persistent=True)
        steps = [sum(before_diagonal + tile + 1 for _, tile in own) for own in work]
        assert work_distribution(problem, TILE, TILE, sms, 1, True)[0, :, 0].tolist() == steps + [0] * (
            sms - len(work)
        ), problem


@pytest.mark.parametrize(("tiles_per_head", "clusters"), [(2, 132), (3, 66), (6, 132), (8, 132), (5, 132), (22, 66)])
def test_rotation_takes_each_tile_once_and_spreads_them_evenly_as_the_estimate_assumes(tiles_per_head, clusters):
    heads = 2 * clusters
    params = scheduler_params(batch=1, heads=heads, kv_heads=1, tiles_per_head=tiles_per_head, seq_k=1, hd=64, hd_v=64)
    rounds_to_repeat = math.lcm(tiles_per_head, clusters) // clusters
    taken = []
    for cluster in range(clusters):
        order = TileOrder(params, False, True, lambda cluster=cluster: (cluster, clusters))
        work = enumerate(map(order.head_and_tile, range(order.work_count())))
        own = [(head, rotated_tile(params, tile, index, rounds_to_repeat)) for index, (head, tile) in work]
        assert sorted(tile for _, tile in own) == sorted(2 * list(range(tiles_per_head)))
        taken += own
    assert sorted(taken) == list(itertools.product(range(heads), range(tiles_per_head)))
