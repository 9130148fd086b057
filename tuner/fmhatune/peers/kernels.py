"""The peers, called like our own kernels. Each runs with its own defaults."""

import warnings
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from fmhatune.launch.call import Call
from fmhatune.launch.on_gpu import device_sm_count, load_function
from fmhatune.peers import fa4_build
from fmhatune_kernels.problem import Spec
from fmhatune_kernels.signature import signature_of

_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


class TorchPeer:
    """One back end of torch's SDPA, which returns no LSE and so is spared that work."""

    def __init__(self, name: str, spec: Spec) -> None:
        self._name, self._spec, self._causal = name, spec, spec.causal
        self.signature = tuple(argument for argument in signature_of(spec) if argument.name != "lse")
        self.sm_count = device_sm_count()

    def __call__(self, call: Call) -> dict[str, torch.Tensor]:
        if lacking := [name for name in self._spec.features if name != "hd_v"]:
            raise NotImplementedError(f"torch's SDPA takes no {' or '.join(lacking)}")
        q, k, v = (call[name].transpose(1, 2) for name in "qkv")
        seq, seq_k = q.shape[2], k.shape[2]
        # torch's own causal mask aligns to the top left, and it serves the other with kernels that are not cuDNN's.
        mask = causal_lower_right(seq, seq_k) if self._causal and seq != seq_k else None
        if mask is not None and self._name == "cudnn":
            raise NotImplementedError("torch gives cuDNN no causal mask for unequal lengths")
        causal, grouped = self._causal and mask is None, q.shape[1] != k.shape[1]
        with sdpa_kernel(_BACKENDS[self._name]), warnings.catch_warnings(action="ignore"):
            o = scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=call["scale"], enable_gqa=grouped)
        return {"o": o.transpose(1, 2)}


class Fa4Peer:
    def __init__(self, folder: Path, spec: Spec) -> None:
        self._folder, self._function = folder, load_function(folder / "kernel.so")
        self.signature, self.sm_count = signature_of(spec), device_sm_count()

    def __call__(self, call: Call) -> None:
        self._function(*fa4_build.arguments(self._folder, call))
