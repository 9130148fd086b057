"""Builds the flash-attn-4 package's forward kernel with no GPU, and calls the result with no DSL.

The package patches the DSL for the whole process, so `build` runs this file as a program of its own.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fmhatune.errors import UsageError

_TARGETS = {"sm90": ("sm_90", "sm_90a", 132), "sm100": ("sm_100", "sm_100a", 148), "sm103": ("sm_103", "sm_103a", 148)}
_LEADING = ("q", "k", "v", "o", "lse", "scale")
_BUILD_SECONDS = 600


@dataclass(frozen=True)
class Fa4Spec:
    """A problem. The package picks tiles from the sizes, but the kernel it builds takes any batch and lengths."""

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


def build(spec: Fa4Spec, folder: Path) -> None:
    """Writes kernel.o, kernel.so, kernel.ptx and call.json into `folder`."""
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


def arguments(folder: Path, values: Mapping[str, Any]) -> list[Any]:
    """The positional arguments of the built `fwd`, from q, k, v, o, scale and, if it was built with one, lse."""

    def fill(slot: Any) -> Any:
        if isinstance(slot, list):
            return tuple(fill(item) for item in slot)
        return values[slot] if isinstance(slot, str) else slot

    return [fill(slot) for slot in json.loads((folder / "call.json").read_text())]


def _slot(value: Any) -> Any:
    """An optional argument as call.json holds it. Plain attention leaves all but a few sizes unset."""
    if isinstance(value, tuple):
        return [_slot(item) for item in value]
    value = getattr(value, "value", value)  # The DSL's integers wrap Python's.
    if value is None or isinstance(value, int):
        return value
    raise UsageError(f"flash-attn-4 wants an argument of type {type(value).__name__}, which a peer cannot pass")


class _NoHardware:
    """Answers the DSL's questions about a GPU that is not there."""

    def __init__(self, device_id: int = 0) -> None:
        self._sm_count = int(os.environ["FLASH_ATTENTION_NUM_SMS"])

    def get_device_multiprocessor_count(self) -> int:
        return self._sm_count

    def get_max_active_clusters(self, cluster_size: int) -> int:
        return self._sm_count // cluster_size


def _compile(spec: Fa4Spec) -> tuple[Any, tuple[Any, ...]]:
    """Has the package compile as it would for a call. Gives the kernel and the arguments it was traced with."""
    import cutlass
    import torch
    from torch._subclasses.fake_tensor import FakeTensorMode

    cutlass.utils.HardwareInfo = cutlass.utils.hardware_info.HardwareInfo = _NoHardware
    from flash_attn.cute import interface

    compiled: list[tuple[Any, tuple[Any, ...]]] = []
    real_compile = cutlass.cute.compile

    def recording_compile(kernel: Any, *args: Any, **options: Any) -> Any:
        compiled.append((real_compile(kernel, *args, **options), args[:-1]))  # The stream is the environment's.
        return compiled[-1][0]

    cutlass.cute.compile = recording_compile
    with FakeTensorMode():
        dtype = getattr(torch, spec.dtype)
        q = torch.empty(spec.batch, spec.seq, spec.heads, spec.hd, dtype=dtype, device="cuda")
        k = torch.empty(spec.batch, spec.seq_k, spec.kv_heads, spec.hd, dtype=dtype, device="cuda")
        left, right = (None if side < 0 else side for side in spec.window or (-1, -1))
        extras = {"window_size_left": left, "window_size_right": right, "softcap": spec.softcap}
        interface._flash_attn_fwd(q, k, torch.empty_like(k), causal=spec.causal, return_lse=spec.lse, **extras)
    if len(compiled) != 1:
        raise UsageError(f"flash-attn-4 takes {len(compiled)} kernels for this problem, not one")
    return compiled[0]


def _build_here(spec: Fa4Spec, folder: Path) -> None:
    from fmhatune.build.link import link

    kernel, traced = _compile(spec)
    leading = [None if value is None else name for name, value in zip(_LEADING, traced, strict=False)]
    (folder / "call.json").write_text(json.dumps(leading + _slot(traced[len(_LEADING) :])))
    (folder / "kernel.ptx").write_text(kernel.__ptx__)
    kernel.export_to_c(str(folder / "kernel.o"), function_name="fwd")
    link(folder / "kernel.o", folder / "kernel.so")


if __name__ == "__main__":
    _build_here(Fa4Spec(**json.loads(sys.argv[1])), Path(sys.argv[2]))
