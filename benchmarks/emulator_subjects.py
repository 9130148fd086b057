"""The kernels that the emulator's benchmarks run, on inputs whose right answer is known."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from importlib.metadata import version

import torch

from fmhatune import emulator
from fmhatune.build import cache
from fmhatune.build.provider import open_provider
from fmhatune.catalog.families import family_of
from fmhatune.launch.on_emulator import EmulatedKernel
from fmhatune.peers import fa4_build
from fmhatune.records import Variant
from fmhatune_kernels.problem import Spec


@dataclass(frozen=True)
class Subject:
    launch: emulator.Launch
    expected: torch.Tensor

    def clear(self) -> None:
        self.launch.tensor("o").fill_(torch.nan)

    def error(self) -> float:
        """Relative L2 error of the output as it is now. NaN if any of it is unwritten."""
        return float((self.launch.tensor("o").float() - self.expected).norm() / self.expected.norm())


@dataclass(frozen=True)
class Inputs:
    heads: int
    seq: int
    seq_k: int
    uneven: bool = False  # Some keys score far higher than those before them, so that a kernel must rescale its sums.

    def tensors(self, hd: int) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        q, k, v = (torch.randn(1, n, self.heads, hd, generator=generator) for n in (self.seq, self.seq_k, self.seq_k))
        if self.uneven:
            k[:, 100::200] *= 12
        return [tensor.bfloat16() for tensor in (q, k, v, torch.full_like(q, torch.nan))]


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    seq, seq_k = q.shape[1], k.shape[1]
    mask = torch.ones(seq, seq_k, dtype=torch.bool).tril(seq_k - seq) if causal else None
    q, k, v = (tensor.float().transpose(1, 2) for tensor in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)


def fa4(spec: fa4_build.Fa4Spec, inputs: Sequence[Inputs]) -> list[Subject]:
    """The kernel that flash-attn-4 picks for `spec`, on each of the inputs."""
    folder = cache.entry("fa4", asdict(spec), version("flash-attn-4"), version("nvidia-cutlass-dsl"))
    if not cache.is_whole(folder):
        cache.publish(folder, lambda scratch: fa4_build.build(spec, scratch))
    subjects = []
    for q, k, v, o in (each.tensors(spec.hd) for each in inputs):
        arguments = fa4_build.arguments(folder, {"q": q, "k": k, "v": v, "o": o, "scale": spec.hd**-0.5})
        subjects.append(Subject(emulator.capture(folder, arguments, "qkvo"), _attention(q, k, v, spec.causal)))
    return subjects


def ours(arch: str, spec: Spec, inputs: Sequence[Inputs]) -> list[Subject]:
    """The project's default kernel on two SMs, on each of the inputs."""
    with closing(open_provider(jobs=1)) as provider:
        folder = provider.fetch(Variant(arch, spec, family_of(arch).default(spec))).folder
    subjects = []
    for q, k, v, o in (each.tensors(spec.hd) for each in inputs):
        call = {"q": q, "k": k, "v": v, "o": o, "scale": spec.hd**-0.5, "store_lse": 1, "sm_count": 2}
        (launch,) = EmulatedKernel(folder).launches(call)
        subjects.append(Subject(launch, _attention(q, k, v, spec.causal)))
    return subjects
