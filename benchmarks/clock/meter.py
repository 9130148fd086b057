"""Counts a GPU's SM cycles round a sequence of launches, which no change of its clock can upset."""

import ctypes
import statistics
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

_MOST_SMS = 256
_STAMP = b""".version 8.0
.target sm_90
.address_size 64
.visible .entry kernel(.param .u64 stamps) {
.reg .b32 %sm; .reg .b64 %at, %cycles, %nanoseconds;
ld.param.u64 %at, [stamps]; mov.u32 %sm, %smid; mad.wide.u32 %at, %sm, 16, %at;
mov.u64 %cycles, %clock64; mov.u64 %nanoseconds, %globaltimer;
st.global.v2.u64 [%at], {%cycles, %nanoseconds};
}\0"""


def checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA fails with {status!r}")
    return values[0] if values else None


class Function:
    """The entry `kernel` of a cubin or of PTX."""

    def __init__(self, code: bytes, smem: int = 0) -> None:
        self._smem = smem
        self._function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(code)), b"kernel"))
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self._function, attribute, smem))

    def launch(self, blocks: int, threads: int, params: Sequence[bytes]) -> None:
        values = [ctypes.create_string_buffer(param) for param in params]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        shape = (blocks, 1, 1, threads, 1, 1)
        checked(driver.cuLaunchKernel(self._function, *shape, self._smem, stream, ctypes.addressof(pointers), 0))


class Reading(NamedTuple):
    cycles: float
    microseconds: float


class Meter:
    """A small kernel notes each SM's cycle counter before and after the launches, all in one CUDA graph."""

    def __init__(self) -> None:
        self._stamps = torch.zeros(2, _MOST_SMS, 2, dtype=torch.int64, device="cuda")
        self._stamp, self._stream = Function(_STAMP), torch.cuda.Stream()
        self._own = Reading(0, 0)
        self._own = self.read(lambda _: None, 1)

    def _note(self, which: int) -> None:
        self._stamp.launch(_MOST_SMS, 1, [struct.pack("Q", self._stamps[which].data_ptr())])

    def read(self, launch: Callable[[int], object], calls: int, replays: int = 5) -> Reading:
        """The median cost of one of the calls, with the gap that follows it. `launch` is given the call's number."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            launch(0)
            self._stream.synchronize()
            graph.capture_begin()
            self._note(0)
            for number in range(calls):
                launch(number)
            self._note(1)
            graph.capture_end()
        graph.replay()
        spans = []
        for _ in range(replays):
            self._stamps.zero_()
            graph.replay()
            before, after = self._stamps.cpu()
            both = (before[:, 0] != 0) & (after[:, 0] != 0)
            spans.append((after - before)[both].median(dim=0).values.tolist())
        cycles, nanoseconds = map(statistics.median, zip(*spans, strict=True))
        return Reading((cycles - self._own.cycles) / calls, (nanoseconds / 1000 - self._own.microseconds) / calls)
