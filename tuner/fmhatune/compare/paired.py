"""Two bundles, timed in turns on one GPU."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fmhatune.catalog.space import Narrowing
from fmhatune.compare.comparison import Comparison, drifts
from fmhatune.errors import UsageError
from fmhatune.measure.contender import DUEL, TRIAL, Contender
from fmhatune.measure.ratio import RISK, change, time_ratio
from fmhatune.records import Resources, Result, config_key
from fmhatune.search.context import TuningContext
from fmhatune.workers.fork_server import WorkerLost
from fmhatune_kernels.family import Config
from fmhatune_kernels.problem import Problem

Tried = tuple[Result, Contender]


def _resources(context: TuningContext, problem: Problem, configs: list[Config]) -> dict[str, tuple[Config, Resources]]:
    return {config_key(c): (c, context.provider.fetch(context.variant(problem, c)).resources) for c in configs}


def _screen(context: TuningContext, problem: Problem, configs: list[Config]) -> tuple[Tried | None, list[Result]]:
    """Checks every variant. Returns the best, or with no GPU the first that passed, and those that failed."""
    builds = [context.prepare(problem, config) for config in configs]
    leader, failed = None, []
    for prepared in (build.result() for build in builds):
        result = context.check(context.study(problem, None, prepared.artifact.variant.generator), prepared)
        if result.status == "ok" and leader and context.gpu:
            try:
                timings = context.gpu.race(problem, [prepared.contender, leader[1]], TRIAL[context.timing])
                leader = leader if time_ratio(timings[0], timings[1]).median >= 1 else None
            except WorkerLost as lost:
                result = replace(result, status=lost.status, detail=str(lost))
        if result.status == "ok":
            leader = leader or (result, prepared.contender)
        else:
            failed.append(result)
    return leader, failed


def _compare(
    a: TuningContext, b: TuningContext, problem: Problem, configs: list[list[Config]], risk: float, effect: float
) -> Comparison:
    (old, failed_before), (new, failed) = _screen(a, problem, configs[0]), _screen(b, problem, configs[1])
    changed = drifts(_resources(a, problem, configs[0]), _resources(b, problem, configs[1]))
    so_far = Comparison(problem, "undecided", old and old[0], new and new[0], drifts=changed)
    never_built = [result.config for result in failed_before if result.status == "build_failed"]
    for result in failed:
        if result.status != "build_failed" or result.config not in never_built:
            return replace(so_far, verdict="wrong", b=result, note=f"a variant of B: {result.status}: {result.detail}")
    if not (old and new and a.gpu):
        return replace(
            so_far, note="checked in the emulator, and not timed" if old and new else "A has none that passes"
        )
    try:
        before, after = a.gpu.race(problem, [old[1], new[1]], DUEL[a.timing])
    except WorkerLost as lost:
        return replace(so_far, verdict="wrong", note=f"the race ended as {lost.status}: {lost}")
    ratio = time_ratio(after, before, risk)
    sides = replace(old[0], time_us=before.time_us), replace(new[0], time_us=after.time_us)
    return Comparison(problem, change(ratio, effect), *sides, ratio, drifts=changed)


def compare_bundles(
    a: TuningContext,
    b: TuningContext,
    problems: Sequence[Problem],
    narrowing: Narrowing,
    config: Mapping[str, object] | None,
    effect: float,
) -> list[Comparison]:
    """Races each bundle's best for a shape against the other's, on samples that had no part in choosing them."""
    if not problems:
        raise UsageError("the two bundles were built for no problem in common: name one, as in --hd 64 --seq 4096")

    def configs_of(context: TuningContext, problem: Problem) -> list[Config]:
        spaces = context.provider.spaces(context.arch, problem.spec, narrowing, config)
        return [space.config(point) for space in spaces for point in space.points]

    configs = {problem: [configs_of(a, problem), configs_of(b, problem)] for problem in problems}
    for problem in problems:
        if a.gpu:
            a.gpu.require_room(problem)
    return [_compare(a, b, problem, configs[problem], RISK / len(problems), effect) for problem in problems]
