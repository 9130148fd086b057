"""The passes of a backward call, as far as they are the same on every architecture. This needs no DSL.

In a *pass*, a CTA holds a *resident* tile of one side, keys or queries, and accumulates its gradients while the other
side's tiles *stream* past. A *step* handles one streamed tile. Each side has a *score* tensor (Q or K), from which S
comes, and a *value* tensor (dO or V), from which dP comes. The rows of S, dP, P and dS are always the resident side's,
so a pass over keys holds them transposed.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from fmhatune_kernels.family import Config
from fmhatune_kernels.problem import Problem, Spec

FLOAT_BYTES = 4
_LEAST_OCCUPANCY = 0.8  # Below this, work tiles of one query head are worth the sum that follows them.


class Stages(NamedTuple):
    """The stages of a pass's four pipelines. A pass that needs no dP has none for its resident value tensor."""

    resident_score: int
    resident_value: int
    streamed_score: int
    streamed_value: int


@dataclass(frozen=True)
class BasePass:
    """One launch of the main kernel, which computes the `gradients`. Where dQ is alone, the queries are resident.

    An architecture's own class adds `resident_rows`, `stages`, `threads`, `smem_offsets` and `smem_bytes`.
    """

    spec: Spec
    config: Any
    gradients: tuple[str, ...]

    @property
    def over_keys(self) -> bool:
        """Whether the resident side is the keys."""
        return self.gradients != ("dq",)

    @property
    def needs_ds(self) -> bool:
        return self.gradients != ("dv",)

    @property
    def has_dv(self) -> bool:
        return "dv" in self.gradients

    @property
    def adds_to_dq(self) -> bool:
        """Whether each step also computes a part of the streamed tile's dQ, and adds it to the accumulator."""
        return self.over_keys and "dq" in self.gradients

    @property
    def persistent(self) -> bool:
        return bool(self.config.schedule == "persistent")

    @property
    def balanced(self) -> bool:
        """Whether the scheduler takes a head's work tiles to grow in length, as causal ones do unless packed."""
        return self.spec.causal and not self.spec.varlen

    @property
    def streamed_rows(self) -> int:
        return int(self.config.tile_m if self.over_keys else self.config.dq_tile_n)


def gradients_by_pass(config: Any) -> list[tuple[str, ...]]:
    """The gradients of each pass, in the order of the launches. The last pass is the one that computes dK."""
    apart = [name for name, alone in (("dv", config.dv_pass), ("dq", config.dq_path == "pass")) if alone]
    return [*zip(apart), tuple(name for name in ("dk", "dv", "dq") if name not in apart)]


def with_suited_heads(config: Config, problem: Problem, resident_rows: int, sms: int) -> Config:
    """The config, with a work tile for each query head if those of the KV heads would leave many SMs idle."""
    keys = [seq_k for _, seq_k in problem.lengths] if problem.varlen else [problem.seq_k] * problem.batch
    work_tiles = problem.kv_heads * sum(-(-seq_k // resident_rows) for seq_k in keys)
    # Under a causal mask a long work tile and a short one make an even share.
    shares = -(-work_tiles // 2) if problem.causal and not problem.window else work_tiles
    occupancy = shares / max(-(-shares // sms) * sms, 1)
    return {**config, "heads": "one"} if problem.heads > problem.kv_heads and occupancy < _LEAST_OCCUPANCY else config
