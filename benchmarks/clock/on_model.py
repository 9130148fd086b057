"""Runs a microbenchmark's loop on the timing model."""

import struct

import numpy as np
import torch
from loops import ROW_BYTES, Loop, ptx

from fmhatune import emulator
from fmhatune.emulator import clock
from fmhatune.emulator.clock.cubin import assemble

_BFLOAT16_ROWS = 2 | 1 << 4 | 10 << 7 | 3 << 13  # A tensor map's flags: two dimensions, with a swizzle of 128 bytes.


def _tensor_map(buffer: torch.Tensor, box_rows: int) -> bytes:
    """As the emulator reads one. On a GPU the driver makes it."""
    rows, columns = buffer.shape
    fields = struct.pack("<QI5I", buffer.data_ptr(), _BFLOAT16_ROWS, ROW_BYTES // 16, 0, 0, 0, 0)
    fields += struct.pack("<5I3x5B", columns - 1, rows - 1, 0, 0, 0, columns - 1, box_rows - 1, 0, 0, 0)
    return fields.ljust(128, b"\0")


def modelled_cycles(loop: Loop, machine: clock.Machine, rounds: tuple[int, int]) -> list[int]:
    """Of the whole launch, for each number of rounds."""
    code = ptx(loop, machine.arch.replace("sm", "sm_") + "a")
    cubin = assemble(code)
    buffer = torch.from_numpy(np.zeros((loop.buffer_bytes // ROW_BYTES, ROW_BYTES // 2), np.int16))
    shape = ((loop.blocks, 1, 1), (loop.threads, 1, 1), (loop.cluster, 1, 1), loop.smem)
    params = (_tensor_map(buffer, loop.box_rows), struct.pack("Q", buffer.data_ptr()))
    buffers = (emulator.Buffer("buffer", buffer.data_ptr(), buffer),)
    launches = (emulator.Launch(code, *shape, (*params, struct.pack("I", count)), buffers) for count in rounds)
    return [clock.time_launch(launch, cubin, machine).cycles for launch in launches]


def slope(cycles: list[float], rounds: tuple[int, int]) -> float:
    return (cycles[1] - cycles[0]) / (rounds[1] - rounds[0])
