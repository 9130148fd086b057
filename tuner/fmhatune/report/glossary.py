"""What knobs and their values mean, in words that can stand beside them."""

from collections.abc import Iterable

import pandas

from fmhatune.catalog.families import built_in_family
from fmhatune.catalog.space import spell
from fmhatune.records import Result
from fmhatune_kernels.family import GENERATOR, Value

_GENERATOR = "The family of kernels that it comes from. Each family has its own knobs"
_MEMORIES = {"rmem": "registers", "smem": "shared memory", "tmem": "tensor memory"}
_VALUES = {
    "thread_layout": {
        "1wg": "one warpgroup",
        "2wg": "two warpgroups",
        "3wg": "three warpgroups",
        "2wg_pingpong": "two, in ping-pong",
        "3wg_pingpong": "three, in ping-pong",
        "1wg_correction": "one, and correction",
        "2wg_correction": "two, and correction",
    },
    "schedule": {
        "grid": "a CTA for each tile",
        "longest_first": "a CTA a tile, longest first",
        "persistent": "each CTA takes many",
        "dynamic": "by cluster launch control",
    },
    "rescale": {"always": "at every step", "lazy": "when P would pass 256", "speculative": "skips the maximum"},
    "ctas": {"1": "alone", "2": "in pairs"},
    "mma_order": {"awaited": "a warp for each GEMM", "assumed": "one warp, with no wait"},
    "poly_place": {"spread": "all over a row", "early": "its first three quarters", "late": "its last three quarters"},
    "pair_waits": {"acquire": "orders all memory", "relaxed": "orders only on-chip memory"},
    "dq_path": {"tma": "added by TMA", "red": "added by atomics", "pass": "a pass of its own"},
    "combine": {"launch": "a second launch", "last": "the last CTA"},
    "p_parts": {"1": "whole", "2": "in two parts"},
}


def knob_meaning(result: Result, knob: str) -> str:
    """What a knob of the result's family does. A user's own generator is not at hand to say."""
    family = None if result.study.family else built_in_family(result.study.arch, result.generator)
    meanings = {each.name: each.meaning.rstrip(".") for each in family.knobs} if family else {}
    return _GENERATOR if knob == GENERATOR else meanings.get(knob, "")


def value_meaning(result: Result, knob: str, value: Value) -> str:
    return "" if result.study.family else _VALUES.get(knob, _MEMORIES).get(spell(value), "")


def config_table(result: Result) -> pandas.DataFrame:
    rows = [
        (knob, spell(value), value_meaning(result, knob, value), knob_meaning(result, knob))
        for knob, value in result.config.items()
    ]
    return pandas.DataFrame(rows, columns=["knob", "value", "that is", "what the knob sets"])


def terms_of(results: Iterable[Result]) -> dict[str, str]:
    """An explanation of each `knob=value` that the results have."""
    examples = {setting: result for result in results for setting in result.config.items()}
    terms = {}
    for (knob, value), result in examples.items():
        if meaning := knob_meaning(result, knob):
            here = value_meaning(result, knob, value)
            terms[f"{knob}={spell(value)}"] = f"{meaning}." + f" Here: {here}." * bool(here)
    return terms
