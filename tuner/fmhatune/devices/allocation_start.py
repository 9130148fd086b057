"""Runs a kernel with its outputs at the very start of fresh allocations, where the gate's guards never put them.

The tensor map that clips a packed store starts before its tensor, so here it starts in memory that is not ours.
"""

import torch

from fmhatune.launch.call import Call, Kernel
from fmhatune_kernels.signature import with_role

_OWN_SEGMENT_BYTES = 32 * 2**20  # torch gives a request of this size a segment that it shares with no other.


def _at_allocation_start(tensor: torch.Tensor) -> torch.Tensor:
    """A dense copy of the tensor, in an allocation larger than any that torch has cached, which is therefore new."""
    torch.cuda.empty_cache()
    cached_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated() if tensor.is_cuda else 0
    elements = (cached_bytes + _OWN_SEGMENT_BYTES) // tensor.element_size() + tensor.numel()
    return tensor.new_empty(elements)[: tensor.numel()].view(tensor.shape).copy_(tensor)


class AtAllocationStart:
    """The kernel, with its own copies of the outputs that TMA may write. It returns them, as a peer does."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self.signature, self.sm_count = kernel, kernel.signature, kernel.sm_count

    def __call__(self, call: Call) -> dict[str, torch.Tensor]:
        names = [output.name for output in with_role(self.signature, "output") if output.aligned]
        outputs = {name: _at_allocation_start(call[name]) for name in names}
        self._kernel({**call, **outputs})
        return outputs
