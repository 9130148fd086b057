"""One variant beside the peers, with no search."""

from dataclasses import dataclass
from typing import Any

from fmhatune.records import PeerResult, Result
from fmhatune.search.context import TuningContext
from fmhatune.search.final import run_final
from fmhatune_kernels.family import Config
from fmhatune_kernels.problem import Problem


@dataclass(frozen=True)
class Cell:
    result: Result
    peers: list[PeerResult]

    @property
    def better_peer(self) -> PeerResult | None:
        return min((peer for peer in self.peers if peer.speedup), key=lambda peer: peer.speedup or 0, default=None)

    def to_json(self, matrix_tflops: float) -> dict[str, Any]:
        rival = self.better_peer
        return {
            "problem": self.result.study.problem.to_json(),
            "best": self.result.to_json(),
            "peers": [peer.to_json() for peer in self.peers],
            "better_peer": rival and rival.name,
            "speedup": rival and rival.speedup,
            "interval": rival and rival.interval,
            "matrix_tflops": matrix_tflops,
            "share_of_matrix_rate": self.result.tflops and self.result.tflops / matrix_tflops,
        }


def bench(context: TuningContext, problem: Problem, config: Config) -> Cell:
    result, _ = context.try_config(problem, config)
    if result.status != "ok":
        return Cell(result, [])
    final = run_final(context, [result])
    return Cell(final.ours[0], final.peers)
