"""Two families that compete: the example kernel, and one of two launches that passes O through a workspace."""

import sys
from dataclasses import replace
from pathlib import Path

from cutlass import Float32, Int32, cute

sys.path.append(str(Path(__file__).parents[2] / "examples"))

import warp_per_row as example

from fmhatune_kernels.device.signature import entry_point
from fmhatune_kernels.family import Knob
from fmhatune_kernels.signature import Argument


def workspace(plan):
    return (Argument("wide_o", "workspace", "float32", ("batch", "seq", "heads", plan.spec.hd), aligned=True),)


def generate(plan):
    attend = example.generate(plan)

    @cute.kernel
    def round_output(wide_o, o):
        row, head, batch = cute.arch.block_idx()
        column = cute.arch.thread_idx()[0]
        o[batch, row, head, column] = wide_o[batch, row, head, column].to(o.element_type)

    def launch(given, stream):
        scalars = Float32(given.scale), Int32(given.store_lse), Int32(given.sm_count)
        attend(given.q, given.k, given.v, given.wide_o, given.lse, *scalars, stream)
        batch, seq, heads, _ = given.q.shape
        round_output(given.wide_o, given.o).launch(grid=(seq, heads, batch), block=(plan.spec.hd, 1, 1), stream=stream)

    return entry_point(plan.spec, launch, workspace(plan))


FIRST = replace(example.FAMILY, sources=(Path(example.__file__),))
FAMILIES = (
    FIRST,
    replace(
        FIRST,
        knobs=(Knob("generator", ("staged",), "Passes O through a workspace"), Knob("warps", (4,), "Queries of a CTA")),
        default=lambda spec: {"generator": "staged", "warps": 4},
        plan=lambda spec, config: example.plan(spec, {**config, "unroll": 1}),
        generate=generate,
        workspace=workspace,
    ),
)
