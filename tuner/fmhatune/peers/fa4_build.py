"""Builds what the flash-attn-4 package launches for a problem, with no GPU. The result runs with no DSL.

The package patches the DSL for the whole process, so `build` runs this file as a program of its own.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fmhatune.errors import UsageError
from fmhatune.peers.recording import PeerLaunch, Recording
from fmhatune_kernels.problem import Problem

_TARGETS = {"sm90": ("sm_90", "sm_90a", 132), "sm100": ("sm_100", "sm_100a", 148), "sm103": ("sm_103", "sm_103a", 148)}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
_ITS_OWN_SPLITS = 0
_BUILD_SECONDS = 600


@dataclass(frozen=True)
class Fa4Spec:
    """A problem. The package picks tiles and splits from the sizes.

    The kernel for a dense batch that is not split takes any batch and lengths. Any other is for these sizes alone.
    """

    arch: str
    hd: int
    seq: int
    seq_k: int
    batch: int = 1
    heads: int = 1
    kv_heads: int = 1
    dtype: str = "bfloat16"
    causal: bool = False
    lse: bool = False
    window: Sequence[int] | None = None
    softcap: float | None = None
    allow_two_cta: bool = True
    sm_count: int | None = None  # Caps a persistent grid. By default, that of an H200 or a B200.
    hd_v: int | None = None
    sinks: bool = False
    packed_q: int | None = None  # the queries of a packed batch in all
    packed_k: int | None = None  # its keys, unless they are in a cache
    page_size: int | None = None
    pages: int | None = None  # in the pool
    num_splits: int = 1  # With 0 the package chooses.
    backward: bool = False  # Then `lse` says whether the LSE has a gradient.
    deterministic: bool = False


def spec_for(arch: str, problem: Problem, sm_count: int | None) -> Fa4Spec:
    """The problem as a user of the package would put it, who lets it split the keys wherever they outnumber queries."""
    if problem.kv_dtype:
        raise UsageError("flash-attn-4 takes an fp8 cache only with fp8 queries")
    lengths = problem.lengths if problem.varlen else [(problem.seq, problem.seq_k)] * problem.batch
    queries, keys = zip(*lengths, strict=True)
    same = ("batch", "heads", "kv_heads", "causal", "lse", "window", "softcap", "hd_v", "sinks", "page_size")
    return Fa4Spec(
        arch,
        problem.hd,
        seq=max(queries),
        seq_k=max(keys),
        dtype=_DTYPES[problem.dtype],
        sm_count=sm_count,
        packed_q=sum(queries) if problem.varlen else None,
        packed_k=sum(keys) if problem.varlen and not problem.cache else None,
        pages=sum(-(-seq_k // problem.page_size) for seq_k in keys) if problem.page_size else None,
        num_splits=_ITS_OWN_SPLITS if any(seq < seq_k for seq, seq_k in lengths) else 1,
        **{name: getattr(problem, name) for name in (*same, "backward", "deterministic")},
    )


def build(spec: Fa4Spec, folder: Path) -> None:
    """Writes the kernels and the recording of their launches into `folder`."""
    if spec.arch not in _TARGETS:
        raise UsageError(f"flash-attn-4 is built for sm90 or sm100, not {spec.arch}")
    arch, target, sm_count = _TARGETS[spec.arch]
    settings = {
        "CUTE_DSL_ARCH": target,
        "CUTE_DSL_KEEP": "ptx",
        "FLASH_ATTENTION_ARCH": arch,
        "FLASH_ATTENTION_NUM_SMS": str(spec.sm_count or sm_count),
        "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "0",
        "FA_DISABLE_2CTA": "0" if spec.allow_two_cta else "1",
    }
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", __name__, json.dumps(asdict(spec)), str(folder.absolute())]
    with tempfile.TemporaryDirectory() as scratch:  # The DSL drops files where it runs.
        env = os.environ | settings
        done = subprocess.run(command, env=env, cwd=scratch, capture_output=True, text=True, timeout=_BUILD_SECONDS)
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
        raise UsageError(f"flash-attn-4 did not build: {reason}")


def launches(folder: Path, call: Mapping[str, Any], zeros: Callable[..., Any] | None = None) -> list[PeerLaunch]:
    """The launches for a call of the problem, whose values have the names that our own kernels' signatures give."""
    values = dict(call)
    if "starts_q" in call and call.get("packed", True):  # The package's packed tensors have no dimension for the batch.
        names = ["q", "o", "lse", "k", "v"] if "starts_k" in call else ["q", "o", "lse"]
        names += [f"d{name}" for name in names]
        values |= {name: call[name].squeeze(0) for name in names if name in call}
    return Recording(folder).launches(values, zeros)


def arguments(folder: Path, values: Mapping[str, Any]) -> list[Any]:
    """The positional arguments of a build that is one launch, from q, k, v, o, scale and, if it has one, lse."""
    (launch,) = launches(folder, values)
    return launch.arguments


def _input_shapes(spec: Fa4Spec) -> dict[str, tuple[tuple[int, ...], Any]]:
    import torch

    dtype = getattr(torch, spec.dtype)
    queries = (spec.packed_q,) if spec.packed_q else (spec.batch, spec.seq)
    keys = (spec.packed_k,) if spec.packed_k else (spec.batch, spec.seq_k)
    shapes: dict[str, tuple[tuple[int, ...], Any]] = {}
    if spec.page_size and spec.pages:
        keys = (spec.pages, spec.page_size)
        shapes["page_table"] = (spec.batch, -(-spec.seq_k // spec.page_size)), torch.int32
        shapes["lengths"] = (spec.batch,), torch.int32
    shapes["q"] = (*queries, spec.heads, spec.hd), dtype
    shapes["k"] = (*keys, spec.kv_heads, spec.hd), dtype
    shapes["v"] = (*keys, spec.kv_heads, spec.hd_v or spec.hd), dtype
    for name, total in (("starts_q", spec.packed_q), ("starts_k", spec.packed_k)):
        if total:
            shapes[name] = (spec.batch + 1,), torch.int32
    if spec.sinks:
        shapes["sinks"] = (spec.heads,), torch.float32
    return shapes


def _forward(spec: Fa4Spec, interface: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Calls the package's public function for the problem."""
    function = interface.flash_attn_func
    options = {
        "softmax_scale": inputs["scale"],
        "causal": spec.causal,
        "window_size": tuple(None if side < 0 else side for side in spec.window or (-1, -1)),
        "softcap": spec.softcap or 0.0,
        "learnable_sink": inputs.get("sinks"),
        "num_splits": spec.num_splits,
        "return_lse": spec.lse,
    }
    if spec.packed_q or spec.page_size:
        function = interface.flash_attn_varlen_func
        options |= {"max_seqlen_q": spec.seq, "max_seqlen_k": spec.seq_k, "page_table": inputs.get("page_table")}
        options |= {"cu_seqlens_q": inputs.get("starts_q"), "cu_seqlens_k": inputs.get("starts_k")}
        options |= {"seqused_k": inputs.get("lengths")}
    o, lse = function(inputs["q"], inputs["k"], inputs["v"], **options)
    return {"o": o, "lse": lse}


def _build_here(spec: Fa4Spec, folder: Path) -> None:
    from fmhatune.peers import fa4_backward
    from fmhatune.peers.tracing import trace

    function, shapes = _forward, _input_shapes(spec)
    if spec.backward:
        function, shapes = fa4_backward.call, fa4_backward.with_outputs(spec, shapes)
    trace(partial(function, spec), shapes, {"scale": spec.hd**-0.5}, folder)


if __name__ == "__main__":
    _build_here(Fa4Spec(**json.loads(sys.argv[1])), Path(sys.argv[2]))
