"""Attention kernels of flash-attn-4 and nvidia-cudnn-frontend, as subjects of emulator_others.py."""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import torch
from emulator_dsl import SM_COUNT, Device, EmulatedDsl, Pairs
from torch._subclasses.fake_tensor import FakeTensorMode

from fmhatune import emulator

_LENGTHS = [300, 1, 129, 555]  # Of packed sequences.


def _random(*shapes: Sequence[int]) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(*shape, generator=generator).bfloat16() for shape in shapes]


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """O and the log-sum-exp in float32, from tensors whose last three axes are tokens, heads and channels."""
    k, v = (tensor.float().repeat_interleave(q.shape[-2] // tensor.shape[-2], -2) for tensor in (k, v))
    scores = torch.einsum("...qhd,...khd->...hqk", q.float(), k) * q.shape[-1] ** -0.5
    if causal:
        seq, seq_k = scores.shape[-2:]
        scores = scores.masked_fill(~torch.ones(seq, seq_k, dtype=torch.bool).tril(seq_k - seq), -math.inf)
    return torch.einsum("...hqk,...khd->...qhd", scores.softmax(-1), v), scores.logsumexp(-1)


def _packed_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    sequences = zip(q.split(_LENGTHS), k.split(_LENGTHS), v.split(_LENGTHS), strict=True)
    outputs, sums = zip(*(_attention(*sequence, causal) for sequence in sequences), strict=True)
    return torch.cat(outputs), torch.cat(sums, -1)


def _packing() -> dict[str, Any]:
    starts, longest = torch.tensor([0, *itertools.accumulate(_LENGTHS)], dtype=torch.int32), max(_LENGTHS)
    return {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": longest, "max_seqlen_k": longest}


@dataclass(frozen=True)
class _Attention:
    arch: str
    hd: int
    causal: bool = False
    heads: int = 2
    kv_heads: int = 2
    package: ClassVar[str] = "flash-attn-4"

    def _dsl(self) -> EmulatedDsl:
        return EmulatedDsl(self.arch, repr(self), version(self.package))

    def _fa4(self, function: str, **arguments: Any) -> Callable[[Device], Any]:
        """Builds the kernels behind a function of the package. Gives a call that runs it with these CPU arguments."""
        os.environ.update(
            FLASH_ATTENTION_ARCH=self.arch,
            FLASH_ATTENTION_NUM_SMS=str(SM_COUNT),
            FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="0",
        )
        dsl = self._dsl()
        from flash_attn.cute import interface

        # Given fake GPU tensors, the package compiles its kernels and calls none.
        with FakeTensorMode(), mock.patch("torch.cuda.current_device", return_value=0):
            fakes = {
                name: torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cuda")
                for name, value in arguments.items()
                if isinstance(value, torch.Tensor)
            }
            getattr(interface, function)(**arguments | fakes)

        def call(device: Device) -> Any:
            dsl.device = device
            with mock.patch.object(torch.Tensor, "is_cuda", True):
                return getattr(interface, function)(**arguments)

        return call


class Fa4Packed(_Attention):
    """Sequences of several lengths in one tensor."""

    def prepare(self) -> Callable[[Device], Pairs]:
        tokens = sum(_LENGTHS)
        q, k, v = _random((tokens, self.heads, self.hd), *[(tokens, self.kv_heads, self.hd)] * 2)
        expected, _ = _packed_attention(q, k, v, self.causal)
        call = self._fa4("_flash_attn_fwd", q=q, k=k, v=v, causal=self.causal, **_packing())
        return lambda device: [(call(device)[0], expected)]


@dataclass(frozen=True)
class Fa4Decode(_Attention):
    """One query for each sequence, over a paged cache."""

    splits: int = 1

    def prepare(self) -> Callable[[Device], Pairs]:
        lengths, page_size, pages_each = [1000, 77, 513], 128, 8
        pages = len(lengths) * pages_each
        q, k, v = _random((len(lengths), 1, self.heads, self.hd), *[(pages, page_size, self.kv_heads, self.hd)] * 2)
        table = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).view(-1, pages_each)
        expected = torch.stack(
            [
                _attention(query, k[row].flatten(0, 1)[:length], v[row].flatten(0, 1)[:length], causal=False)[0]
                for query, row, length in zip(q, table, lengths, strict=True)
            ]
        )
        paging = {"page_table": table.int(), "seqused_k": torch.tensor(lengths).int()}
        call = self._fa4("_flash_attn_fwd", q=q, k=k, v=v, num_splits=self.splits, **paging)
        return lambda device: [(call(device)[0], expected)]


@dataclass(frozen=True)
class Fa4Backward(_Attention):
    """The gradients of Q, K and V."""

    deterministic: bool = False

    def prepare(self) -> Callable[[Device], Pairs]:
        return self._prepare((1, 555), _attention)

    def _prepare(
        self, tokens: Sequence[int], reference: Callable[..., Any], **options: Any
    ) -> Callable[[Device], Pairs]:
        q, dout, k, v = _random(*[(*tokens, self.heads, self.hd)] * 2, *[(*tokens, self.kv_heads, self.hd)] * 2)
        leaves = [tensor.float().requires_grad_() for tensor in (q, k, v)]
        o, lse = reference(*leaves, self.causal)
        expected = torch.autograd.grad(o, leaves, dout.float())
        forward = {"q": q, "k": k, "v": v, "out": o.detach().bfloat16().contiguous(), "lse": lse.detach()}
        options |= {"causal": self.causal, "deterministic": self.deterministic}
        call = self._fa4("_flash_attn_bwd", **forward, dout=dout, **options)
        return lambda device: list(zip(call(device)[:3], expected, strict=True))


class Fa4PackedBackward(Fa4Backward):
    def prepare(self) -> Callable[[Device], Pairs]:
        return self._prepare((sum(_LENGTHS),), _packed_attention, **_packing())


@dataclass(frozen=True)
class NvidiaForward(_Attention):
    """NVIDIA's open SM100 forward kernel, which takes its tiles by cluster launch control."""

    ctas: int = 2
    package: ClassVar[str] = "nvidia-cudnn-frontend"

    def _build(self) -> Callable[..., None]:
        os.environ.update(CUDNN_FRONTEND_DISABLE_COMPILED_CACHE="1", CUDNN_FRONTEND_COMPILED_CACHE_INPROCESS_MEMO="0")
        from cudnn.frost.template_loader import load_template
        from cudnn.frost.tile_dsl.constants import DTYPE_BF16
        from cudnn.sdpa.fwd.config_common import TemplateParams

        source = Path(find_spec("cudnn").origin).parent / "sdpa/fwd/kernels/sm100/d128_f16_multi_q/kernel.py"
        params = TemplateParams(DTYPE_BF16, window_right=0 if self.causal else None, cta_mma=self.ctas)
        return load_template(str(source), params).compile(self.hd, self.hd)

    def prepare(self) -> Callable[[Device], Pairs]:
        dsl = self._dsl()
        kernel = self._build()
        batch, seq = 2, 640
        q, k, v = _random((batch, seq, self.heads, self.hd), *[(batch, seq, self.kv_heads, self.hd)] * 2)
        expected = _attention(q, k, v, self.causal)

        def call(device: Device) -> Pairs:
            dsl.device = device
            o, lse = torch.empty_like(q), torch.empty(batch, self.heads, seq)
            unused = [torch.zeros(0) for _ in ("sinks", "lengths", "tensor maps")]
            no_strides = (0, 0, 0)
            kernel(
                *map(emulator.Pointer, (q, k, v, o, lse, *unused)),
                (batch, self.heads, self.kv_heads, seq, seq, 0),
                *(tensor.stride()[:3] for tensor in (q, k, v, o, lse)),
                0,  # The extent of a packed log-sum-exp.
                self.hd**-0.5 / math.log(2),
                *(0, 0, None, None, None),  # Packed sequences.
                None,  # Partial outputs.
                *(None, None, (0, 0), 0),  # Pages.
                *(None, None, no_strides, no_strides),  # Statistics of the scores.
                *(None, no_strides, (1, 1), None, 0, 1.0),  # A bias and a mask.
                None,  # The origins of packed sequences.
                None,  # The stream.
            )
            return list(zip((o, lse), expected, strict=True))

        return call
