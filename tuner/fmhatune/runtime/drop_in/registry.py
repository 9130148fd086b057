"""Enters fmhatune in torch's registry of flash-attention implementations."""

import logging
import os
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch.nn.attention import register_flash_attention_impl

from fmhatune.runtime import training
from fmhatune.runtime.backend import current_backend
from fmhatune.runtime.drop_in import aten
from fmhatune.runtime.drop_in.common import in_use
from fmhatune.runtime.operator import Attention, load

_LSE_ARGUMENT, _LSE_RESULT = 5, 1  # of every backward operator, and of every forward one that returns several things
_AS_THE_FORWARD = "it ran the forward pass too"


class _Override(NamedTuple):
    operator: str
    keys: tuple[str, ...]
    serve: Callable[..., Any]
    direction: str = "forward"


# SDPA's flash back end and `varlen_attn` both call the first three. The CPU's are served only in the emulator.
_OVERRIDES = (
    _Override("_flash_attention_forward", ("CUDA", "CPU"), aten.flash_forward),
    _Override("_flash_attention_forward_no_dropout_inplace", ("CUDA", "CPU"), aten.flash_forward_in_place),
    _Override("_flash_attention_backward", ("CUDA", "CPU"), aten.flash_backward, "backward"),
    _Override("_scaled_dot_product_cudnn_attention", ("CUDA",), aten.cudnn_forward),
    _Override("_scaled_dot_product_cudnn_attention_backward", ("CUDA",), aten.cudnn_backward, "backward"),
    _Override("_scaled_dot_product_efficient_attention", ("CUDA",), aten.efficient_forward),
    _Override("_scaled_dot_product_flash_attention_for_cpu", ("CPU",), aten.cpu_forward),
    _Override("_scaled_dot_product_flash_attention_for_cpu_backward", ("CPU",), aten.cpu_backward, "backward"),
)


@dataclass
class TorchCalls:
    """Counts torch's attention calls: those `served` by pass, and those `left` to torch by pass and reason."""

    served: Counter[str] = field(default_factory=Counter)
    left: Counter[tuple[str, str]] = field(default_factory=Counter)

    def __str__(self) -> str:
        lines = [f"fmhatune ran {count} {direction} call(s)" for direction, count in self.served.items()]
        lines += [f"torch ran {count} {direction} call(s): {why}" for (direction, why), count in self.left.items()]
        return "\n".join(lines) or "no call has reached torch's fused attention since fmhatune was activated"


class _Router:
    """Gives each call to our kernels, or else to the kernel that torch had."""

    def __init__(self, table: Attention | None) -> None:
        self.calls, self._table = TorchCalls(), table
        self._torchs_lses: WeakSet[torch.UntypedStorage] = WeakSet()

    def _serve(self, override: _Override, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if override.direction == "backward" and arguments[_LSE_ARGUMENT].untyped_storage() in self._torchs_lses:
            raise ValueError(_AS_THE_FORWARD)
        result = override.serve((self._table or in_use()).source, *arguments, **keywords)
        self.calls.served[override.direction] += 1
        return result

    def _leave(self, direction: str, reason: str) -> None:
        if (direction, reason) not in self.calls.left and reason != _AS_THE_FORWARD:
            logging.getLogger("fmhatune").warning("fmhatune leaves a %s call to torch: %s", direction, reason)
        self.calls.left[direction, reason] += 1

    def route(self, override: _Override, original: Any, keyset: Any, *arguments: Any, **keywords: Any) -> Any:
        emulated = override.direction == "backward" and arguments[0].is_cpu
        with training.on_backend_of(arguments[_LSE_ARGUMENT]) if emulated else nullcontext():
            try:
                if arguments[0].device.type == current_backend().device_type:
                    return self._serve(override, arguments, keywords)
            except ValueError as refusal:
                self._leave(override.direction, str(refusal))
        if original is None:
            raise NotImplementedError(f"torch has no {override.operator} for {arguments[0].device.type} tensors")
        result = original.call_boxed(keyset, *arguments, **keywords)
        if override.direction == "forward" and isinstance(result, tuple) and result[_LSE_RESULT] is not None:
            self._torchs_lses.add(result[_LSE_RESULT].untyped_storage())
        return result


def _torchs_kernel(operator: str, key: str) -> Any:
    try:
        return torch.library.get_kernel(f"aten::{operator}", key)
    except RuntimeError:
        return None


class _Activation:
    """Overrides torch's operators for as long as it holds its library."""

    def __init__(self, router: _Router) -> None:
        self._library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        with warnings.catch_warnings(action="ignore"):  # torch warns of any override.
            for override in _OVERRIDES:
                for key in override.keys if hasattr(torch.ops.aten, override.operator) else ():
                    kernel = partial(router.route, override, _torchs_kernel(override.operator, key))
                    self._library.impl(override.operator, kernel, key, with_keyset=True)  # type: ignore[no-untyped-call]

    def remove(self) -> None:
        self._library = None


def register_torch(table: str | os.PathLike[str] | None = None, name: str = "fmhatune") -> TorchCalls:
    """After this, `torch.nn.attention.activate_flash_attention_impl(name)` has torch's attention run our kernels.

    They are the table's, or else those of `use_table`. A call that they cannot serve goes to torch's own kernel. The
    result counts both kinds as they are made.
    """
    router = _Router(None if table is None else load(table))
    register_flash_attention_impl(name, register_fn=partial(_Activation, router))
    return router.calls
