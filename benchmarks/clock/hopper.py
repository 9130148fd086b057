"""Hopper's microbenchmarks, from which the timing model's constants are read, on a card and on the model.

python benchmarks/clock/hopper.py time        on the GPU host: writes hopper.json
python benchmarks/clock/hopper.py [PATTERN]   sets the model beside hopper.json, for the loops whose names match
"""

import ctypes
import json
import re
import statistics
import struct
import sys
from dataclasses import replace
from pathlib import Path

import torch
from cuda.bindings import driver
from hopper_loops import BUFFER_BYTES, all_loops
from loops import ROW_BYTES, Loop, ptx
from meter import Function, Meter, checked
from on_model import modelled_cycles, slope

from fmhatune.emulator import clock
from fmhatune.emulator.clock.cubin import assemble

RECORD = Path(__file__).with_name("hopper.json")
IDLE_MHZ = 1980  # The clock at which these loops run, which decides DRAM's bytes a cycle.


def _tensor_map(buffer: torch.Tensor, box_rows: int) -> bytes:
    wide, narrow, columns = driver.cuuint64_t, driver.cuuint32_t, ROW_BYTES // 2
    made = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        2,
        buffer.data_ptr(),
        [wide(columns), wide(buffer.numel() // ROW_BYTES)],
        [wide(ROW_BYTES)],
        [narrow(columns), narrow(box_rows)],
        [narrow(1), narrow(1)],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(checked(made).getPtr(), 128)


def _is_about_launches(loop: Loop) -> bool:
    return loop.rounds[0] == 1


def _figure(loop: Loop, cycles: list[float], rounds: tuple[int, int]) -> float:
    """The cycles of a round, or of the whole launch if it has only one."""
    return cycles[0] if _is_about_launches(loop) else slope(cycles, rounds)


def time_all() -> None:
    buffer, meter, figures = torch.zeros(BUFFER_BYTES, dtype=torch.uint8, device="cuda"), Meter(), {}

    def cycles(loop: Loop, function: Function, rounds: int) -> float:
        params = [_tensor_map(buffer, loop.box_rows), struct.pack("Q", buffer.data_ptr()), struct.pack("I", rounds)]
        calls = 16 if _is_about_launches(loop) else 2
        return meter.read(lambda _: function.launch(loop.blocks, loop.threads, params), calls).cycles

    for name, loop in all_loops().items():
        function = Function(assemble(ptx(loop, "sm_90a")), loop.smem)
        figures[name] = round(_figure(loop, [cycles(loop, function, rounds) for rounds in loop.rounds], loop.rounds), 1)
    RECORD.write_text(json.dumps({"card": torch.cuda.get_device_name(), "cycles": figures}, indent=0) + "\n")


def compare(loop: Loop) -> float:
    """The loop's figure on the model, from fewer rounds where those are enough."""
    rounds = loop.rounds if loop.rounds[1] < 100 or "%map," in "".join(loop.bodies) else (8, 24)
    return _figure(loop, modelled_cycles(loop, replace(clock.machine_for("sm90"), mhz=IDLE_MHZ), rounds), rounds)


def judge(pattern: str) -> None:
    measured, errors = json.loads(RECORD.read_text())["cycles"], []
    for name, loop in all_loops().items():
        if re.search(pattern, name):
            modelled = compare(loop)
            errors.append(modelled / measured[name] - 1)
            print(f"{name}: measured {measured[name]:,.0f}, modelled {modelled:,.0f} ({errors[-1]:+.1%})", flush=True)
    close = sum(abs(error) <= 0.05 for error in errors)
    print(f"{close} of {len(errors)} within 5%; the median error is {statistics.median(map(abs, errors)):.1%}")


if __name__ == "__main__":
    if sys.argv[1:] == ["time"]:
        time_all()
    else:
        judge(*sys.argv[1:] or [""])
