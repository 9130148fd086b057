"""The kernels behind one of our names in Transformers, and which of them takes a call.

A table that carries its kernels may have been tuned for dense, packed or cached problems alone. A kernel for a cache
can serve the other two, and packed kernels can serve a decode, if slowly. So a call goes to what the table has.
"""

from typing import Any

import torch
from torch import Tensor

from fmhatune.deploy.table import Table
from fmhatune.runtime.operator import Attention


class Kernels:
    """`attention` runs the kernels of the `table`, or the shipped ones. Options are its keywords."""

    def __init__(self, attention: Attention, table: Table | None = None) -> None:
        self.attention, self._compiles = attention, table is None or not table.cpu
        specs = [spec for spec in table.by_spec if not spec.backward and not spec.kv_dtype] if table else []
        self._tuned = frozenset(
            ("cache" if spec.cache else "packed" if spec.varlen else "dense", spec.causal, spec.window)
            for spec in specs
        )

    def _has(self, layout: str, causal: bool, window: Any) -> bool:
        return (layout, causal, window is not None) in self._tuned

    def takes_a_cache(self, causal: bool, window: Any) -> bool:
        """Whether there is a kernel for a cache under such a mask. It has no backward pass."""
        return not torch.is_grad_enabled() and (self._compiles or self._has("cache", causal, window))

    def _only_for_a_cache(self, layout: str, options: dict[str, Any]) -> bool:
        mask = options["causal"], options["window"]
        return self._has("cache", *mask) and not self._has(layout, *mask) and self.takes_a_cache(*mask)

    def dense(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
        attend = self.attention.with_kvcache if self._only_for_a_cache("dense", options) else self.attention
        return attend(q, k, v, **options)

    def packed(
        self,
        tensors: tuple[Tensor, Tensor, Tensor],
        starts: tuple[Tensor, Tensor],
        longest: tuple[int, int],
        options: dict[str, Any],
    ) -> Any:
        """Attention within the sequences of packed Q, K and V. `starts` and `longest` are of queries and of keys."""
        decodes = longest[0] == 1 and self.takes_a_cache(options["causal"], options["window"])
        if not (decodes or self._only_for_a_cache("packed", options)) or not min(longest):
            return self.attention.varlen(*tensors, *starts, *longest, **options)
        (q, k, v), (starts_q, starts_k) = tensors, starts
        # Packed keys are a cache whose pages hold one key each.
        pages = starts_k[:-1, None] + torch.arange(longest[1], dtype=torch.int32, device=q.device)
        layout: dict[str, Any] = {"cache_seqlens": starts_k.diff(), "page_table": pages}
        layout |= {"cu_seqlens_q": starts_q, "max_seqlen_q": longest[0]}
        return self.attention.with_kvcache(q, k.unsqueeze(1), v.unsqueeze(1), **layout, **options)


IMPLEMENTATIONS: dict[str, Kernels] = {}  # By their names in Transformers, since an operator takes no objects.
