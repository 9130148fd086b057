"""The scratch tensors of a backward pass. This needs no DSL."""

from dataclasses import dataclass

from fmhatune_kernels.problem import Spec
from fmhatune_kernels.signature import BLOCK_ROWS, Argument, Signature

_SMALLEST_TILE = 16


@dataclass(frozen=True)
class Workspace:
    """What a family needs between its launches. Each Q tile of `tile_m` rows has a run of values in each tensor.

    The runs lie end to end, as `q_tiles.py` numbers them. A tensor's shape only makes sure that there is room.

    - `lse_log2` and `delta` have a value for each row. Rows past a sequence's end, and those that see no key, have
      +inf and 0, so that their P and dS are 0.
    - `sink_terms` has each row's part of its sink's gradient.
    - `dq_accum`, if there are `dq_columns`, has `tile_m * dq_columns` values for each Q tile, in any order that suits
      the kernel. It starts as zeros, and ends as dQ before scaling.
    - `dq_turns`, if there are `turns`, has so many semaphores for each Q tile. They start as zeros.
    - `dk_by_head` and `dv_by_head`, with `by_head`, have each query head's part of dK and dV, already scaled.
    """

    spec: Spec
    tile_m: int
    dq_columns: int = 0
    turns: int = 0
    by_head: bool = False

    @property
    def arguments(self) -> Signature:
        def by_tile(name: str, values_per_block: int, dtype: str = "float32") -> Argument:
            return Argument(name, "workspace", dtype, ("batch", "heads", "row_blocks", values_per_block), aligned=True)

        def by_head(name: str, hd: int) -> Argument:
            return Argument(name, "workspace", "float32", ("batch", "seq_k", "heads", hd), aligned=True)

        wanted = {
            by_tile("lse_log2", BLOCK_ROWS): True,
            by_tile("delta", BLOCK_ROWS): True,
            by_tile("sink_terms", BLOCK_ROWS): self.spec.sinks,
            by_tile("dq_accum", BLOCK_ROWS * self.dq_columns): self.dq_columns,
            by_tile("dq_turns", BLOCK_ROWS // _SMALLEST_TILE * self.turns, "int32"): self.turns,
            by_head("dk_by_head", self.spec.hd): self.by_head,
            by_head("dv_by_head", self.spec.head_size_v): self.by_head,
        }
        return tuple(argument for argument, is_wanted in wanted.items() if is_wanted)
