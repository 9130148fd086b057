"""The backward pass of one back end of torch's SDPA, called like our own kernels."""

from collections.abc import Callable
from typing import Any

import torch

from fmhatune.launch.call import Call
from fmhatune_kernels.problem import Problem
from fmhatune_kernels.signature import signature_of

_TAKEN = ("q", "k", "v", "o", "lse", "do", "dq", "dk", "dv", "scale")


class TorchBackwardPeer:
    """torch has no public function for this pass alone, so the peer calls the autograd node of one forward pass.

    Hooks stand in for the tensors that the node saves, and give it those of the call in hand instead.
    """

    def __init__(self, forward: Callable[[Call], dict[str, torch.Tensor]], problem: Problem, sm_count: int) -> None:
        """`forward` is the back end's forward peer."""
        self.signature = tuple(argument for argument in signature_of(problem.spec) if argument.name in _TAKEN)
        self.sm_count, self._forward, self._problem = sm_count, forward, problem
        self._node: Any = None
        self._call: Call = {}

    def _make_node(self, call: Call) -> Any:
        leaves = {name: call[name].detach().requires_grad_() for name in "qkv"}
        by_address = {tensor.data_ptr(): name for name, tensor in leaves.items()}

        def pack(saved: torch.Tensor) -> Any:
            if not saved.is_floating_point():
                return saved
            return by_address.get(saved.data_ptr(), "lse" if saved.dtype == torch.float32 else "o"), saved.shape

        def unpack(packed: Any) -> Any:
            if isinstance(packed, torch.Tensor):
                return packed
            name, shape = packed
            return self._call[name].view(shape) if name == "lse" else self._call[name].transpose(1, 2)

        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            transpose: Any = self._forward({**call, **leaves})["o"].grad_fn
        return transpose.next_functions[0][0]

    def __call__(self, call: Call) -> dict[str, torch.Tensor]:
        if self._problem.lse or self._problem.deterministic:
            raise NotImplementedError("torch's SDPA is raced only with no gradient of the LSE, and not deterministic")
        self._call, self._node = call, self._node or self._make_node(call)
        with torch.no_grad():
            gradients = self._node(call["do"].transpose(1, 2))
        return {name: each.transpose(1, 2) for name, each in zip(("dq", "dk", "dv"), gradients, strict=False)}
