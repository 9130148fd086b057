"""Attention over a KV cache, as a function of tensors and as the torch operators `fmhatune::with_kvcache*`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fmhatune.launch.call import tma_can_read
from fmhatune.operations.cached import arguments, shapes
from fmhatune.operations.forward import arguments as forward
from fmhatune.operations.forward.arguments import Options
from fmhatune.runtime.backend import current_backend
from fmhatune.runtime.flexible import FlexiblePlan, is_plain, made_plain
from fmhatune.runtime.shortcuts import may_skip_dispatcher
from fmhatune.runtime.sources import name_of, source_named
from fmhatune_kernels.declaration import checked_flag, checked_softcap, checked_window

_MOST_PLANNED = 4096
_MOST_QUERIES, _LEAST_KEYS_PER_QUERY = 16, 8  # of a call with no cache that counts as a step of decoding
_OPTIONAL = ("k_new", "v_new", "lengths", "page_table", "starts_q", "sinks", "k_scale", "v_scale")
_NUMBERS = ("k_scale_number", "v_scale_number")


def _plan(values: dict[str, Any], options: Options, longest: int | None, source: str, cache: bool) -> FlexiblePlan:
    q, backend = values["q"], current_backend()
    sizes = shapes.size_class(values, longest)
    heads = (q.shape[2:], values["v"].shape[2:], q.dtype, values["k"].dtype, q.device)
    key = (sizes, options, source, cache, heads, *values)
    try:
        plan: FlexiblePlan = backend.flexible[key]
    except (KeyError, TypeError):  # An option that cannot be hashed is refused below.
        problem = shapes.problem_of(values, options, sizes, forward.DTYPE_NAMES[q.dtype], cache)
        scalars = forward.scalars_of(problem, forward.checked_scale(options.scale))
        kernel = backend.load(source_named(source), q.device, problem)
        if len(backend.flexible) >= _MOST_PLANNED:
            backend.flexible.clear()
        plan = backend.flexible[key] = FlexiblePlan(kernel, values, scalars)
    return plan


def _launch(
    values: dict[str, Any], options: Options, longest: int | None, source: str, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Gives O, which is `out` if that is given, and an LSE that means nothing unless it was asked for."""
    for name in ("q", "k", "v", "k_new", "v_new"):
        if name in values and not is_plain(tensor := values[name]):
            if name in ("k", "v") and tensor.numel() and not tma_can_read(tensor):
                aligned = "its last stride must be 1, and its address and other strides multiples of 16 bytes"
                raise ValueError(f"{name}_cache is used in place, so {aligned}: its strides are {tensor.stride()}")
            values[name] = made_plain(tensor)
    plan = _plan(values, options, longest, source, cache=True)
    direct = out is not None and is_plain(out)
    call = plan.completed({**values, "o": out} if direct else values)
    if not forward.settle_if_empty(call):
        plan.launch(call)
    return call["o"] if direct or out is None else out.copy_(call["o"]), call["lse"]


def decoding_step(
    q: Tensor, k: Tensor, v: Tensor, vectors: dict[str, Tensor], options: Options, source: str
) -> tuple[Tensor, Tensor] | None:
    """Launches a plain `attention` call of few queries, whose keys grow with each step. For any other it gives None."""
    (batch, seq, _, hd), k_shape = q.shape, k.shape
    if not (0 < seq <= _MOST_QUERIES and (seq == 1 or k_shape[1] >= _LEAST_KEYS_PER_QUERY * seq)) or options.packing:
        return None
    agree = k_shape[0] == batch and k_shape[3] == hd and k_shape[:3] == v.shape[:3] and q.device == k.device == v.device
    if not (agree and q.dtype == k.dtype == v.dtype and q.dtype in forward.DTYPE_NAMES and q.numel() and v.numel()):
        return None
    values = {name: each if is_plain(each) else made_plain(each) for name, each in zip("qkv", (q, k, v), strict=True)}
    plan = _plan(values | vectors, options, None, source, cache=False)
    plan.launch(call := plan.completed(values | vectors))
    return call["o"], call["lse"]


def _real(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *given, causal, scale, window, softcap, lse, longest, source = rest
    named = zip((*_OPTIONAL, *_NUMBERS), given, strict=True)
    values = {"q": q, "k": k, "v": v, **{name: value for name, value in named if value is not None}}
    o, log_sums = _launch(values, Options(causal, scale, window and tuple(window), softcap, lse), longest, source)
    return o, log_sums if lse else q.new_empty(0, dtype=torch.float32)


def _fake(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    (batch, seq, heads, _), (*_, lse, _, _) = q.shape, rest
    lse_shape = (batch, heads, seq) if lse else (0,)
    return q.new_empty((batch, seq, heads, v.shape[-1])), q.new_empty(lse_shape, dtype=torch.float32)


# Only the operator that appends says that it writes the caches, so that a compiler need not guard them otherwise.
_LIBRARY: Any = torch.library.Library("fmhatune", "FRAGMENT")  # type: ignore[no-untyped-call]
for _name, _caches in (("with_kvcache", "Tensor k, Tensor v"), ("with_kvcache_append", "Tensor(a!) k, Tensor(b!) v")):
    _optional = ", ".join([*(f"Tensor? {name}" for name in _OPTIONAL), *(f"float? {name}" for name in _NUMBERS)])
    _LIBRARY.define(
        f"{_name}(Tensor q, {_caches}, {_optional}, bool causal, float? scale, int[]? window, float? softcap,"
        " bool lse, SymInt? longest, str source) -> (Tensor, Tensor)"
    )
    _LIBRARY.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fmhatune::{_name}", _fake, lib=_LIBRARY)


def _traced(values: dict[str, Any], options: Options, longest: Any, source: str, out: Tensor | None) -> Any:
    causal, scale = checked_flag("causal", options.causal), forward.checked_scale(options.scale)
    checked = (
        causal,
        scale,
        checked_window(options.window, causal),
        checked_softcap(options.softcap),
        bool(options.lse),
    )
    operator = torch.ops.fmhatune.with_kvcache_append if "k_new" in values else torch.ops.fmhatune.with_kvcache
    o, lse = operator(*(values.get(name) for name in ("q", "k", "v", *_OPTIONAL, *_NUMBERS)), *checked, longest, source)
    return o if out is None else out.copy_(o), lse


class CacheAttention:
    """Gives a class that has a `_source` of kernels its method `with_kvcache`."""

    _source: str

    def with_kvcache(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        *,
        cache_seqlens: Tensor | int | None = None,
        page_table: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        max_seqlen_q: int | None = None,
        causal: bool = False,
        scale: float | None = None,
        window: Sequence[int] | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
        return_lse: bool = False,
        out: Tensor | None = None,
        config: Any = None,
    ) -> Any:
        """Attention of (batch, seq, heads, hd) queries over a cache, or of packed (total, heads, hd) ones.

        A cache is (batch, capacity, kv_heads, hd), or with a `page_table` of (batch, pages) it is a pool of (pages,
        page_size, kv_heads, hd). `cache_seqlens` counts the keys in it, and is never changed. `k` and `v` are written
        after those, in place, and attended to. Masks align to each sequence's last key. `max_seqlen_q` only helps to
        choose the kernel. In a float8_e4m3fn cache, a key is its stored value times its head's `k_scale`.

        A slot that a length or a page number puts outside the tensors is never written, and reads as zeros.
        """
        values = arguments.named_values(
            q, k_cache, v_cache, k, v, cache_seqlens, page_table, cu_seqlens_q, k_scale, v_scale
        )
        if sinks is not None:
            values["sinks"] = arguments.checked_sinks(sinks, q)
        packed, source = cu_seqlens_q is not None, self._source if config is None else name_of(config)
        if out is not None:
            forward.require_out(out, q, v_cache)
        options = Options(causal, scale, tuple(window) if type(window) is list else window, softcap, return_lse)
        run = _launch if may_skip_dispatcher(q) else _traced
        whole_out = out.unsqueeze(0) if packed and out is not None else out
        o, lse = run(values, options, arguments.checked_longest(max_seqlen_q), source, whole_out)
        if packed:
            o, lse = o[0], lse[0] if return_lse else lse
        o = o if out is None else out
        return (o, lse) if return_lse else o
