"""A search ends on its leader's twins, and pairs of twins say what each knob is worth."""

from dataclasses import replace

import pytest

from fmhatune.catalog.families import family_of
from fmhatune.catalog.space import Space
from fmhatune.records import Resources, Result
from fmhatune.search.twins import next_twins
from fmhatune.search.worth import knob_worths
from support.stored import STUDY

FMHA = "fmha --hd 64 --seq 4k --json --set ctas=1 --set q_path=smem --set o_path=smem --set tile_m=192"


def differences(one, other):
    return [name for name in one if one[name] != other[name]]


@pytest.mark.parametrize("budget", ["--trials 3", "--trials 7", "--trials 40 --until-settled"])
def test_the_winner_has_a_twin_in_the_p_path(tune, script, budget):
    script({"p_path=smem": {"us": 300}})
    found = tune(f"{FMHA} {budget}").json
    assert ["p_path"] in [differences(found["best"]["config"], trial["config"]) for trial in found["trials"]]


def test_a_leader_whose_twin_is_illegal_gets_the_nearest_pair():
    family, spec = family_of("sm100"), STUDY.problem.spec
    leader = {**family.default(spec), "mma_order": "assumed"}
    fixed = {name: [value] for name, value in leader.items() if name not in ("p_path", "mma_order", "kv_stages")}
    space = Space.of(family, spec, fixed)
    assert leader in space
    assert {**leader, "p_path": "smem"} not in space
    one, other = next_twins(space, leader, {space.point(leader)}, 2)
    assert (differences(one, other), "mma_order" in differences(one, leader)) == (["p_path"], True)


def test_a_knobs_effect_is_from_its_pairs_or_else_from_its_bests():
    times = {(1, 1, 1): 100, (2, 1, 1): 101, (1, 2, 1): 125, (2, 2, 1): 126.25, (3, 3, 2): 400}
    configs = {us: dict(zip("abc", values, strict=True)) for values, us in times.items()}
    variants = [Result(STUDY, config, "ok", "measured", Resources(0, 0), us) for us, config in configs.items()]
    rival = replace(variants[0], config={"generator": "other", "d": 1}, time_us=500)
    found = [(worth.knob, round(worth.effect, 3), len(worth.pairs)) for worth in knob_worths([*variants, rival])]
    assert found == [("generator", 0.8, 0), ("c", 0.75, 0), ("b", 0.2, 2), ("a", 0.01, 2)]
