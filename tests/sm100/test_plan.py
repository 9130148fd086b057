"""What the Blackwell plan allows, and where it puts things."""

import itertools
import random
import subprocess
import sys
from collections import Counter

import pytest

from fmhatune.catalog.space import Space, complete
from fmhatune_kernels.family import Illegal
from fmhatune_kernels.problem import HEAD_SIZES, Spec
from fmhatune_kernels.sm100 import FAMILY, regions
from fmhatune_kernels.sm100.regions import Region


def plan(hd=64, causal=False, **knobs):
    spec = Spec(hd, "bf16", causal)
    return FAMILY.plan(spec, {**FAMILY.default(spec), **knobs})


def legal_plans(count):
    chance = random.Random(0)
    while count:
        try:
            yield plan(chance.choice(HEAD_SIZES), True, **{k.name: chance.choice(k.values) for k in FAMILY.knobs})
            count -= 1
        except Illegal:
            continue


@pytest.mark.parametrize(("hd", "least"), [(64, 500), (128, 200), (256, 1)])
def test_many_configs_are_legal_on_each_path(hd, least):
    space = Space.of(FAMILY, Spec(hd, "bf16", False), {"poly_percent": [0], "rescale": ["lazy"]})
    paths = Counter(space.config(point)["p_path"] for point in space.points)
    assert min(paths["tmem"], paths["smem"]) >= least


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"tile_n": 256}, r"tensor memory: the buffers do not fit \(needs 640 of 512 columns"),
        ({"hd": 128, "p_buffers": 2}, "tensor memory: P must overlap S"),
        ({"kv_stages": 6}, r"shared memory: the buffers do not fit \(needs 247\d{3} of 232448 bytes"),
        ({"tile_m": 128}, "each softmax warpgroup needs a Q stage"),
        ({"softmax_registers": 232}, "leaves too few for the other roles"),
        ({"tile_n": 160, "softmax_registers": 176, "kv_stages": 2}, "keeps its whole row of S"),
        ({"mma_order": "assumed", "p_path": "smem"}, "needs p_path tmem"),
        ({"schedule": "longest_first"}, "only under a causal mask"),
    ],
)
def test_refusals_give_the_reason(knobs, message):
    with pytest.raises(Illegal, match=message):
        plan(**knobs)


def test_regions_that_overlap_are_refused():
    with pytest.raises(Illegal, match=r"overlap \(S ends at 256, O starts at 192"):
        regions.check("tensor memory", "columns", [Region("O", 192, 64, 1, 64), Region("S", 0, 128, 2, 128)], 512)


def test_p_lies_inside_s_only_when_there_is_no_other_room():
    assert (plan(64).p_in_s, plan(64).tmem_region("P").start, plan(64).qk_runs_ahead) == (False, 384, True)
    assert (plan(128).p_in_s, plan(128).tmem_region("P").start, plan(128).qk_runs_ahead) == (True, 256, False)


def test_no_column_has_two_owners_but_p_inside_its_own_s():
    for legal in legal_plans(300):
        buffers = {}
        for name in "OSP":
            region = legal.tmem_region(name)
            for index in range(region.copies):
                start = region.start + index * region.pitch
                buffers[name, index] = set(range(start, start + region.size))
        assert max(map(max, buffers.values())) < legal.tmem_columns <= 512
        for (left, i), (right, j) in itertools.combinations(buffers, 2):
            shared = legal.p_in_s and (left, right, i) == ("S", "P", j)
            assert bool(buffers[left, i] & buffers[right, j]) == shared


def test_tiles_in_shared_memory_keep_the_period_of_the_swizzle():
    for legal in legal_plans(300):
        assert all(
            legal.smem_region(name).start % 1024 == legal.smem_region(name).pitch % 1024 == 0 for name in "KVQPO"
        )


def test_roles_take_no_more_registers_than_the_launch_has():
    """A warpgroup that asks for more than the others gave up waits for ever."""
    for legal in legal_plans(300):
        counts = [legal.config.softmax_registers] * legal.softmax_warpgroups + [legal.issue_registers]
        counts += [legal.correction_registers] * legal.has_correction
        assert all(count % 8 == 0 and 24 <= count <= 256 for count in counts)
        assert sum(counts) <= legal.warpgroups * legal.launch_registers <= 512 // legal.max_ctas_per_sm


@pytest.mark.parametrize("hd", [64, 128])
def test_every_knob_value_has_a_legal_completion(hd):
    spec = Spec(hd, "bf16", True)
    for knob in FAMILY.knobs:
        for value in knob.values:
            given = {knob.name: value}
            fixed = {"poly_percent": 0, "rescale": "lazy", "softmax_registers": 192, "schedule": "grid"}
            assert complete([FAMILY], spec, fixed | given)[knob.name] == value


def test_only_an_assumed_order_is_marked():
    config = FAMILY.default(Spec(128, "bf16", False))
    assert FAMILY.caveats({**config, "mma_order": "awaited"}) == []
    [caveat] = FAMILY.caveats({**config, "mma_order": "assumed"})
    assert "does not promise" in caveat


def test_the_polynomial_takes_its_share_wherever_it_stands():
    for legal in legal_plans(300):
        columns, tile_n = legal.poly_columns, legal.config.tile_n
        assert abs(2 * len(columns) - tile_n * legal.config.poly_percent / 100) <= 1
        start, end = {"spread": (0, 1), "early": (0, 0.75), "late": (0.25, 1)}[legal.config.poly_place]
        assert all(start * tile_n <= column < end * tile_n and column % 2 == 0 for column in columns)


def test_fine_knobs_cross_only_in_the_shape_of_the_default():
    spec = Spec(256, "bf16", False)
    space = Space.of(FAMILY, spec, {"kv_stages": [2, 3], "tile_n": [64, 128]})
    default = FAMILY.default(spec)
    assert space.default == default
    assert {**default, "poly_percent": 44, "o_path": "rmem"} in space
    assert {**default, "tile_n": 64, "poly_percent": 44} in space
    assert {**default, "tile_n": 64, "poly_percent": 44, "o_path": "rmem"} not in space
    narrowed = Space.of(FAMILY, spec, {"tile_n": [64], "schedule": ["longest_first", "dynamic"]})
    assert narrowed.default["schedule"] == "dynamic"


def test_planning_loads_no_dsl():
    code = "import sys, fmhatune_kernels.sm100; print('cutlass' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def test_the_listing_of_the_space_marks_an_assumed_order(tune):
    listed = tune("space --arch sm100 --hd 256 --seq 4k --set tile_n=128 --set kv_stages=2").out
    assert "promise" in listed
