"""The example kernel with a fault planted by a knob. Every fault ends by itself."""

import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import cutlass
from cutlass import Int64, cute

EXAMPLE = Path(__file__).parents[2] / "examples" / "warp_per_row.py"
sys.path.append(str(EXAMPLE.parent))

import warp_per_row as example  # noqa: E402

from fmhatune_kernels.family import Knob  # noqa: E402

FAULTS = ("none", "bad_access", "half_the_rows", "slow", "compiler_abort")
SLOW_SECONDS = 4


@dataclass(frozen=True)
class Plan(example.Plan):
    fault: str = "none"


@cute.jit
def attend(plan: cutlass.Constexpr, q, k, v, o, keys, scale):
    first = (cute.arch.block_idx()[0] | cute.arch.block_idx()[1] | cute.arch.block_idx()[2]) == 0
    if cutlass.const_expr(plan.fault == "bad_access"):
        (o.iterator + Int64(2**44)).store(o.element_type(0))
    if cutlass.const_expr(plan.fault == "slow"):  # noqa: SIM102
        if first:
            until = cute.arch.globaltimer() + SLOW_SECONDS * 10**9
            while cute.arch.globaltimer() < until:
                pass
    lse = cutlass.Float32(0)
    if (cute.arch.block_idx()[0] & int(plan.fault == "half_the_rows")) == 0:
        lse = example.attend(plan, q, k, v, o, keys, scale)
    return lse


def generate(plan):
    if plan.fault == "compiler_abort":
        os.abort()
    return example.generate(plan, attend)


FAMILY = replace(
    example.FAMILY,
    knobs=(Knob("fault", FAULTS, "What is wrong with it"), Knob("warps", (4, 8), "Queries per thread block")),
    default=lambda spec: {"fault": "none", "warps": 4},
    plan=lambda spec, config: Plan(spec, config["warps"], 1, fault=config["fault"]),
    generate=generate,
    sources=(EXAMPLE,),
)
