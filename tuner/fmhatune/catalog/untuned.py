"""What a shape decides before any tuning: which family and config suit it, and which shapes are like it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from fmhatune.catalog.families import built_in_families
from fmhatune.records import config_key
from fmhatune_kernels.family import Config, Family
from fmhatune_kernels.problem import Problem


def suggestion(families: Iterable[Family], problem: Problem) -> Config:
    """The knobs that suit the problem. A later family is more specialised, so it is asked first. Empty if none says."""
    for family in reversed(list(families)):
        if family.suggest and not family.lacks(problem.spec) and (knobs := family.suggest(problem)) is not None:
            return knobs
    return {}


def regime(arch: str, users_family: str | None, problem: Problem) -> str:
    """A name that problems share if they get the same suggestion.

    A decode, a mixed batch and a prefill may have one spec, but what wins one says nothing of the others.
    """
    return config_key(suggestion(() if users_family else built_in_families(arch), problem))


def stand_ins(problem: Problem) -> Iterator[Problem]:
    """The problem, and then those of other specs whose kernels may serve its calls.

    A single query sees the same keys with and without the causal mask. A kernel for a cache also serves a dense call,
    and a dense call's kernel serves a cache if it takes one.
    """
    yield problem
    others = [problem]
    if problem.cache and not problem.kv_dtype:
        others.append(replace(problem, page_size=None, varlen=False, decodes=None))
    elif not (problem.cache or problem.varlen or problem.backward):
        others.append(replace(problem, page_size=problem.seq_k))
    yield from others[1:]
    if problem.seq == 1 and not problem.varlen:
        left, _ = problem.window or (-1, -1)
        yield from (replace(each, causal=not each.causal, window=(left, -1)) for each in others)
