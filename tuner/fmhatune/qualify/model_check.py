"""Holds the timing model against the card, in cycles, so that the card's clock is no part of the difference."""

import statistics
from concurrent.futures import as_completed

from fmhatune.errors import UsageError
from fmhatune.qualify.problems import ONE_FOR_EACH_SPEC
from fmhatune.qualify.steps import Turn
from fmhatune.qualify.workspace import Workspace
from fmhatune.records import Result
from fmhatune.workers.fork_server import ForkServer, WorkerLost
from fmhatune.workers.threads import in_background

_VARIANTS = 4  # of each problem
_JOBS_FOR_EACH_WORKER = 4  # The builds need the other cores.
_WORKER_SECONDS = 300


class ModelCheck:
    """Models variants that have been timed. It needs no card, so other steps run meanwhile."""

    model = "fmhatune.qualify.modelled:modelled_cycles"

    def __init__(self, workspace: Workspace) -> None:
        self._store, self._journal = workspace.store, workspace.journal
        env = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        self._fork_server = ForkServer([self.model.partition(":")[0]], env)

    def _chosen(self, turn: Turn) -> list[Result]:
        """Each problem's best variant, and after all those a few more, evenly spread over its faster half."""
        places: list[tuple[int, Result]] = []
        for problem in ONE_FOR_EACH_SPEC:
            timed = (result for result in self._store.history(turn.study(problem)) if result.time_us)
            ranked = sorted(timed, key=lambda result: result.rank)
            places += enumerate(ranked[:: max(len(ranked) // (2 * _VARIANTS), 1)][:_VARIANTS])
        return [result for _, result in sorted(places, key=lambda each: each[0])]

    def _compare(self, turn: Turn, result: Result) -> None:
        problem, (timing, _) = result.study.problem, self._store.last_race(result)
        if not timing.sm_clock_mhz:
            raise UsageError("the card does not tell its clock")
        kernel = turn.provider.fetch(turn.variant(problem, result.config))
        modelled = self._fork_server.run(self.model, kernel.folder, problem, timeout=_WORKER_SECONDS)
        mhz = statistics.median(timing.sm_clock_mhz)
        cycles = {"mhz": mhz, "measured_cycles": round(timing.time_us * mhz), **modelled}
        self._journal.record("model", result.id, {"problem": problem.to_json(), "config": result.config, **cycles})

    def run(self, turn: Turn) -> None:
        due = [result for result in self._chosen(turn) if not self._journal.get("model", result.id)]

        def compare(results: list[Result]) -> None:
            for result in results:
                try:
                    self._compare(turn, result)
                except (UsageError, WorkerLost) as error:
                    if str(error) not in turn.errors:  # A tool that is missing fails every variant alike.
                        turn.errors.append(str(error))

        if not self._journal.content()["model"]:
            compare(due[:1])  # The first has the model's native code compiled, which the others would each do again.
            del due[:1]
        workers = max(turn.provider.jobs // _JOBS_FOR_EACH_WORKER, 1)
        for share in as_completed([in_background(compare, due[first::workers]) for first in range(workers)]):
            share.result()

    def close(self) -> None:
        self._fork_server.close()
