"""Runs a function of flash-attn-4 on fake tensors, and keeps the kernels that it compiles and the launches it makes.

So the package itself chooses every kernel and option. This patches the DSL and the package for the whole process.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cutlass
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from fmhatune.build.link import link
from fmhatune.errors import UsageError
from fmhatune.peers.recording import MAIN, code_folder, write_recording

_EMPTY = ("empty", "empty_like", "empty_strided", "new_empty")
_ZEROS = ("zeros", "zeros_like", "new_zeros")

# Takes the package's `interface` module and the named inputs, and gives the outputs by name.
Traced = Callable[[Any, dict[str, Any]], Mapping[str, torch.Tensor | None]]
Shapes = Mapping[str, tuple[Sequence[int], torch.dtype]]


class _NoHardware:
    """Answers the DSL's questions about a GPU that is not there."""

    def __init__(self, device_id: int = 0) -> None:
        self._sm_count = int(os.environ["FLASH_ATTENTION_NUM_SMS"])

    def get_device_multiprocessor_count(self) -> int:
        return self._sm_count

    def get_max_active_clusters(self, cluster_size: int) -> int:
        return self._sm_count // cluster_size


class _Allocations(TorchDispatchMode):
    """Notes each new tensor, and whether it is zeroed. Any other work in torch would be missing from a replay."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tensors: list[tuple[torch.Tensor, bool]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name in _EMPTY + _ZEROS:
            self.tensors.append((result, name in _ZEROS))
        elif isinstance(result, torch.Tensor) and not func.is_view:
            raise UsageError(f"it calls torch's {name}, which a peer cannot replay")
        return result


@dataclass(eq=False)
class _Kernel:
    """Stands for a compiled kernel. A call of it is only noted."""

    name: str
    compiled: Any
    launches: list[tuple["_Kernel", tuple[Any, ...]]]

    def __call__(self, *arguments: Any) -> None:
        self.launches.append((self, arguments))

    def export(self, folder: Path) -> None:
        code = code_folder(folder, self.name)
        code.mkdir(exist_ok=True)
        (code / "kernel.ptx").write_text(self.compiled.__ptx__)
        self.compiled.export_to_c(str(code / "kernel.o"), function_name="fwd")
        link(code / "kernel.o", folder / f"{self.name}.so")


def _slot(value: Any, named: Mapping[str, Any]) -> Any:
    """An argument as call.json holds it."""
    if isinstance(value, tuple | list):
        return [_slot(item, named) for item in value]
    if isinstance(value, torch.Tensor):
        return _tensor_slot(value, named)
    value = getattr(value, "value", value)  # The DSL's numbers wrap Python's.
    if isinstance(value, float):
        return next((name for name, scalar in named.items() if scalar is value), value)
    if value is None or isinstance(value, int):
        return value
    raise UsageError(f"it wants an argument of type {type(value).__name__}, which a peer cannot pass")


def _same_storage(tensor: torch.Tensor, other: Any) -> bool:
    return isinstance(other, torch.Tensor) and tensor.untyped_storage() is other.untyped_storage()


def _tensor_slot(tensor: torch.Tensor, named: Mapping[str, Any]) -> str | dict[str, Any]:
    name, base = next((name, base) for name, base in named.items() if _same_storage(tensor, base))
    if tensor.dtype != base.dtype:
        raise UsageError(f"it views {name} as {tensor.dtype}, which a peer cannot replay")
    if (tensor.shape, tensor.stride()) == (base.shape, base.stride()):
        return name
    return {"of": name, "shape": list(tensor.shape), "strides": tensor.stride(), "offset": tensor.storage_offset()}


def _patched_interface(launches: list[tuple[_Kernel, tuple[Any, ...]]]) -> Any:
    """The package's `interface` module. It compiles for real, and its launches go into the list."""
    cutlass.utils.HardwareInfo = cutlass.utils.hardware_info.HardwareInfo = _NoHardware
    from flash_attn.cute import interface

    real_compile = cutlass.cute.compile
    names: set[str] = set()

    def recording_compile(kernel: Any, *args: Any, **options: Any) -> _Kernel:
        name = re.sub("[^a-z]", "", type(kernel).__name__.lower())  # A bundle's members are named in letters alone.
        while name in names:
            name += "x"
        names.add(name)
        return _Kernel(name, real_compile(kernel, *args, **options), launches)

    cutlass.cute.compile = recording_compile
    interface.is_fake_mode = lambda: False  # With fake tensors it would skip its launches.
    return interface


def trace(function: Traced, shapes: Shapes, scalars: Mapping[str, float], folder: Path) -> None:
    """Calls the function on contiguous tensors of those shapes and on the scalars, and writes its recording."""
    launches: list[tuple[_Kernel, tuple[Any, ...]]] = []
    interface = _patched_interface(launches)
    with FakeTensorMode():
        named: dict[str, Any] = dict(scalars)
        named |= {name: torch.empty(shape, dtype=dtype, device="cuda") for name, (shape, dtype) in shapes.items()}
        with _Allocations() as allocations:
            named |= function(interface, dict(named))
    scratch = {}
    for number, (tensor, zeroed) in enumerate(allocations.tensors):
        if not any(_same_storage(tensor, other) for other in named.values()):
            named[f"scratch {number}"] = tensor
            dtype = str(tensor.dtype).removeprefix("torch.")
            scratch[f"scratch {number}"] = {"shape": list(tensor.shape), "dtype": dtype, "zeroed": zeroed}
        elif zeroed:
            raise UsageError("it zeroes an output, which a peer cannot replay")
    kernels = {kernel for kernel, _ in launches}
    max(kernels, key=lambda kernel: len(kernel.compiled.__ptx__)).name = MAIN
    for kernel in kernels:
        kernel.export(folder)
    steps = [{"kernel": kernel.name, "arguments": _slot(arguments, named)} for kernel, arguments in launches]
    write_recording(folder, scratch, steps)
