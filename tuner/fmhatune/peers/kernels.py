"""The peers, called like our own kernels. Each runs with its own defaults, and says why if it cannot take a problem."""

import inspect
import warnings
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from fmhatune.launch.call import Call, Kernel
from fmhatune.launch.function import FunctionKernel
from fmhatune.launch.on_gpu import device_sm_count, load_function
from fmhatune.operations.operation import Case
from fmhatune.peers import fa3, fa4_build
from fmhatune.peers.torch_backward import TorchBackwardPeer
from fmhatune_kernels.problem import Problem, Spec
from fmhatune_kernels.signature import Signature, signature_of

_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
_DENSE = ("q", "k", "v", "o", "scale")
_PACKED = (*_DENSE, "starts_q", "starts_k", "lengths", "page_table", "packed", "has_lengths", "paged")
_VARLEN_OPTIONS = inspect.signature(varlen_attn).parameters  # Page tables and `enable_gqa` came after torch 2.11.


def _taking(spec: Spec, *names: str) -> Signature:
    return tuple(argument for argument in signature_of(spec) if argument.name in names)


def _refuse_features(problem: Problem, function: str, *names: str) -> None:
    if lacking := [name for name in names if getattr(problem, name)]:
        raise NotImplementedError(f"torch's {function} takes no {' or '.join(lacking)}")


class TorchPeer:
    """One back end of torch's SDPA, which returns no LSE and so is spared that work."""

    def __init__(self, name: str, problem: Problem) -> None:
        self._name, self._problem = name, problem
        self.signature, self.sm_count = _taking(problem.spec, *_DENSE), device_sm_count()

    def __call__(self, call: Call) -> dict[str, torch.Tensor]:
        _refuse_features(self._problem, "SDPA", "window", "softcap", "sinks", "varlen", "page_size", "kv_dtype")
        q, k, v = (call[name].transpose(1, 2) for name in "qkv")
        seq, seq_k = q.shape[2], k.shape[2]
        causal = self._problem.causal and seq > 1  # A lone query sees every key.
        # torch's own causal mask aligns to the top left, and it serves the other with kernels that are not cuDNN's.
        mask = causal_lower_right(seq, seq_k) if causal and seq != seq_k else None
        if mask is not None and self._name == "cudnn":
            raise NotImplementedError("torch gives cuDNN no causal mask for unequal lengths")
        causal, grouped = causal and mask is None, q.shape[1] != k.shape[1]
        with sdpa_kernel(_BACKENDS[self._name]), warnings.catch_warnings(action="ignore"):
            o = scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=call["scale"], enable_gqa=grouped)
        return {"o": o.transpose(1, 2)}


class TorchVarlenPeer:
    """torch's `varlen_attn`, which is its flash back end for packed batches and page tables."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.signature, self.sm_count = _taking(problem.spec, *_PACKED), device_sm_count()
        lengths = problem.lengths if problem.varlen else [(problem.seq, problem.seq_k)]
        self._longest = [max(side) for side in zip(*lengths, strict=True)]
        self._even_starts: torch.Tensor | None = None

    def _starts_q(self, call: Call) -> Any:
        if self._problem.varlen:
            return call["starts_q"]
        if self._even_starts is None:  # Made by the first call, so that no timed call has this work.
            sequences = torch.arange(self._problem.batch + 1, dtype=torch.int32, device=call["q"].device)
            self._even_starts = sequences * self._problem.seq
        return self._even_starts

    def __call__(self, call: Call) -> dict[str, torch.Tensor]:
        problem = self._problem
        _refuse_features(problem, "varlen_attn", "softcap", "sinks", "hd_v", "kv_dtype")
        options = {"scale": call["scale"], "window_size": problem.window or (-1, 0 if problem.causal else -1)}
        if "enable_gqa" in _VARLEN_OPTIONS:
            options["enable_gqa"] = True
        if not problem.page_size:
            k, v, starts_k = call["k"][0], call["v"][0], call["starts_k"]
        elif "block_table" in _VARLEN_OPTIONS:
            k, v, starts_k = call["k"], call["v"], None
            options |= {"block_table": call["page_table"], "seqused_k": call["lengths"]}
        else:
            raise NotImplementedError(f"varlen_attn in torch {torch.__version__} takes no page table")
        o: Any = varlen_attn(call["q"].flatten(0, 1), k, v, self._starts_q(call), starts_k, *self._longest, **options)
        return {"o": o.view(call["o"].shape)}


class Fa4Peer:
    """Replays the launches that flash-attn-4 makes for one problem."""

    def __init__(self, folder: Path, spec: Spec) -> None:
        self._folder = folder
        self.signature = signature_of(spec) if spec.backward else _taking(spec, *_PACKED, "lse", "store_lse", "sinks")
        self.sm_count = device_sm_count()

    def __call__(self, call: Call) -> None:
        for launch in fa4_build.launches(self._folder, call):
            load_function(launch.library)(*launch.arguments)


def peer_for(name: str, folder: Path | None, problem: Problem) -> Kernel:
    """The peer of that name. FlashAttention-4 has a `folder`, and the others have none."""
    if folder:
        return Fa4Peer(folder, problem.spec)
    if name == "fa3":
        return FunctionKernel(fa3.attention, Case("the problem", problem))
    if problem.backward:
        return TorchBackwardPeer(TorchPeer(name, problem), problem, device_sm_count())
    if name == "flash" and (problem.varlen or problem.page_size):
        return TorchVarlenPeer(problem)
    return TorchPeer(name, problem)
