"""The config for a shape that nobody has tuned: the one of a shortlist that the estimate favours."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from fmhatune.catalog.space import is_legal
from fmhatune.catalog.untuned import suggestion
from fmhatune.estimate.analytic import seconds
from fmhatune_kernels.cost import KernelCost
from fmhatune_kernels.family import Config, Family, generator_of
from fmhatune_kernels.problem import Problem

# A smaller gain is within the estimate's error, and not worth compiling another kernel for.
_WORTHWHILE = 1.05
_MOST_PACKED_SEQUENCES = 256


def untuned_config(families: Sequence[Family], problem: Problem, sms: int | None = None) -> Config:
    """The knobs for a problem that no table serves. Empty stands for the first family's default."""
    if knobs := suggestion(families, problem):
        return knobs
    shortlist = _shortlist(families, problem)
    return _first_unless_beaten(families, shortlist, problem, sms) if shortlist else {}


def among_shortlist(config: Config, families: Sequence[Family], problem: Problem, sms: int | None = None) -> Config:
    """The choice for a problem when another shape's winner joins its shortlist. With none, it is that winner."""
    if suggestion(families, problem) or not (shortlist := _shortlist(families, problem)):
        return config
    suited = generator_of(config) in map(generator_of, shortlist)
    return _first_unless_beaten(families, [*shortlist, config] if suited else shortlist, problem, sms)


def _shortlist(families: Sequence[Family], problem: Problem) -> list[Config]:
    """The first family's shortlist, and then the default of each other that suits the problem and can be estimated.

    A user's family that was derived from ours inherits the shortlist, and may have other knobs or rules.
    """
    spec = problem.spec
    serving = [family for family in families if not family.lacks(spec)]
    if not (serving and serving[0].shortlist):
        return []
    own = [config for config in serving[0].shortlist(spec) if is_legal(serving[:1], spec, config)]
    rivals = [family for family in serving[1:] if family.suits and family.suits(problem) and family.cost]
    return [*own, *(family.default(spec) for family in rivals)] if own else []


def _first_unless_beaten(
    families: Sequence[Family], configs: Sequence[Config], problem: Problem, sms: int | None
) -> Config:
    by_name = {family.name: family for family in families}
    kernels = [kernel for config in configs if (kernel := by_name[generator_of(config)].cost_of(problem.spec, config))]
    return configs[_fastest(tuple(kernels), _rounded(problem), sms) if kernels else 0]


@lru_cache(maxsize=4096)
def _fastest(kernels: tuple[KernelCost, ...], problem: Problem, sms: int | None) -> int:
    times = [seconds(problem, kernel.on(sms)) for kernel in kernels]
    times[0] /= _WORTHWHILE
    return times.index(min(times))


def _rounded(problem: Problem) -> Problem:
    """A packed batch has new sizes at each call, and the host does not know its lengths. So it is estimated roughly."""
    if not problem.varlen or problem.decodes:
        return problem
    batch, seq, seq_k = map(_top_bits, (min(problem.batch, _MOST_PACKED_SEQUENCES), problem.seq, problem.seq_k))
    return replace(problem, batch=batch, seq=seq, seq_k=seq_k)


def _top_bits(size: int) -> int:
    """The size rounded down to three significant bits."""
    dropped = max(size.bit_length() - 3, 0)
    return size >> dropped << dropped
