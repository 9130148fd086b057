"""Stops ptxas from moving a WGMMA wait ahead of the arithmetic that is meant to overlap the GEMM."""

from cutlass import Float32

from fmhatune_kernels.device.ptx import ptx

# Within a basic block ptxas moves a wait upwards, and across a branch it moves arithmetic downwards, unless the branch
# needs its result. It would turn a branch over one instruction into a predicate, so this one skips two.
_BRANCH_ON = """{
.reg .pred number;
setp.num.f32 number, $0, $0;
@number bra OVER;
nanosleep.u32 1;
nanosleep.u32 2;
OVER:
}"""


def compute_now(value: Float32) -> None:
    """Keeps the arithmetic that leads to `value` ahead of any wait that follows. A NaN costs a short sleep."""
    ptx(_BRANCH_ON, [], value)
