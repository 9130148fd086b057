"""A compiler whose searches choose among a few thousand configs, which workers pick out of each whole space.

Listing a space and estimating all of it takes many seconds. In the coordinator, every card would wait for that in turn.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

from fmhatune.build.compiler import Compiler
from fmhatune.catalog.families import family_of, on_card
from fmhatune.catalog.space import Narrowing, Space, narrow
from fmhatune.errors import UsageError
from fmhatune.estimate.analytic import prior_for
from fmhatune.host import machine
from fmhatune.qualify.problems import P_PATH
from fmhatune.workers.fork_server import ForkServer
from fmhatune.workers.threads import in_background
from fmhatune_kernels.family import Config
from fmhatune_kernels.problem import Problem, Spec

_PROMISING, _RANDOM = 2000, 750  # for each path of P
_LISTING_SECONDS = 3600


def shortlist(arch: str, sm_count: int | None, problem: Problem, allowed: Narrowing, known: Sequence[Config]) -> Space:
    """The `known` configs, the default's neighbours, the best by the estimate and some at random.

    Each comes with its twins on the other paths of P, and each path has as many picks as any other.
    """
    family = on_card(family_of(arch), sm_count)
    whole, prior = Space.of(family, problem.spec, allowed), prior_for(family, problem)
    chosen, column = [*known, *(whole.neighbours(whole.default) if whole else ())], list(whole.knobs).index(P_PATH)
    for path in whole.knobs[P_PATH]:
        side = replace(whole, points=[point for point in whole.points if point[column] == path])
        promising = sorted(side.points, key=lambda point: prior(whole.config(point)))[:_PROMISING]
        chosen += [*map(whole.config, promising), *side.sample(_RANDOM, seed=0), *([side.default] if side else [])]
    twins = ({**config, P_PATH: path} for config in chosen for path in whole.knobs[P_PATH])
    return replace(whole, points=list(dict.fromkeys(whole.point(twin) for twin in twins if twin in whole)))


class ShortlistCompiler(Compiler):
    """Compiles any legal variant, but gives a spec's shortlist as its space once `start_listing` has been called."""

    def __init__(self, jobs: int) -> None:
        super().__init__(jobs)
        self._lister = ForkServer([__name__], {"OMP_NUM_THREADS": "1"})
        self._listing = threading.Semaphore(jobs)
        self._shortlists: dict[Spec, Future[Space]] = {}

    def start_listing(self, arch: str, problem: Problem, allowed: Narrowing, known: Sequence[Config]) -> None:
        def listed() -> Space:
            arguments = arch, machine.sm_count(arch), problem, allowed, known
            with self._listing:
                space: Space = self._lister.run(f"{__name__}:shortlist", *arguments, timeout=_LISTING_SECONDS)
            return space

        self._shortlists[problem.spec] = in_background(listed)

    def space_of(self, arch: str, spec: Spec, generator: str, narrowing: Narrowing) -> Space:
        if spec not in self._shortlists or (listed := self._shortlists[spec].result()).generator != generator:
            return super().space_of(arch, spec, generator, narrowing)
        knobs = narrow(listed.knobs, narrowing)
        points = [point for point in listed.points if all(map(tuple.__contains__, knobs.values(), point))]
        if not points:
            raise UsageError(f"no config with those knobs is legal on {arch} at hd {spec.hd}")
        return Space(knobs, points, listed.centre)

    def close(self) -> None:
        super().close()
        self._lister.close()
