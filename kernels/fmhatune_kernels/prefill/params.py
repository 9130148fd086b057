"""What the host passes to all three launches."""

from typing import Any, NamedTuple

from cutlass import Int32, cute

from fmhatune_kernels.device.cache import cache_of
from fmhatune_kernels.device.scaling import Scaling, scaling_of
from fmhatune_kernels.prefill.batch import DenseBatch, Heads, Reach
from fmhatune_kernels.prefill.dealing import Dealing
from fmhatune_kernels.prefill.table import Table


class Params(NamedTuple):
    batch: Any  # a `Cache` or a `DenseBatch`
    heads: Heads
    reach: Reach
    table: Table
    ctas: Int32  # of the attention kernel
    short_ctas: Int32  # those that start with the short queue
    q: cute.Tensor
    o: cute.Tensor
    lse: cute.Tensor
    store_lse: Int32
    scaling: Scaling
    sinks: Any  # a tensor of one logit for each query head, or None
    partial_o: cute.Tensor  # (row, column)
    partial_stats: cute.Tensor  # each row's `row_max` and `row_sum`

    @classmethod
    def of(cls, dealing: Dealing, given: Any) -> "Params":
        def by_rows(workspace: cute.Tensor) -> cute.Tensor:
            rows, columns = given.sm_count * dealing.partial_rows_per_cta, workspace.shape[2]
            return cute.make_tensor(workspace.iterator, cute.make_layout((rows, columns), stride=(columns, 1)))

        return cls(
            batch=cache_of(given) if dealing.spec.cache else DenseBatch.of(given),
            heads=Heads.of(given),
            reach=Reach.of(dealing, given),
            table=Table.of(given),
            ctas=given.sm_count,
            short_ctas=(given.sm_count * dealing.decode_percent + 99) // 100,
            q=given.q,
            o=given.o,
            lse=given.lse,
            store_lse=given.store_lse,
            scaling=scaling_of(dealing.spec, given),
            sinks=given.sinks,
            partial_o=by_rows(given.partial_o),
            partial_stats=by_rows(given.partial_stats),
        )
