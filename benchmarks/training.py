"""The training suite through the public call and autograd, beside FlashAttention-4 and cuDNN. It needs a GPU.

    python benchmarks/training.py [--table TABLE.json] [--bundle FILE] [--seconds 0.6] [--hd N]

With no table, the call takes what a user gets with no tuning. The kernels come from the bundle, or are built. Each
contender runs alone from a CUDA graph, twice, with the first half of each turn thrown away: both passes together, and
then in turns half as long the backward pass alone. Before that, the gradients of the batch's last sequence are held
against the gate's reference.
"""

import argparse
import statistics
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from serving import microseconds

import fmhatune
from fmhatune.build.provider import open_provider
from fmhatune.catalog.suites import SUITES
from fmhatune.host import machine
from fmhatune.launch.on_gpu import device_sm_count
from fmhatune.measure.rotation import Rotation
from fmhatune.operations import flops_of
from fmhatune.operations.backward import checks
from fmhatune.operations.forward.arguments import Options, scalars_of
from fmhatune.operations.operation import Case
from fmhatune.peers.kernels import TorchPeer, peer_for
from fmhatune.records import Variant
from fmhatune.runtime import sources, training
from fmhatune.runtime.operator import Attention
from fmhatune_kernels.signature import signature_of

GRADIENTS = ("dq", "dk", "dv")


class Untuned(sources.Shipped):
    """The configs of a call with no table, and their kernels from a provider."""

    def __init__(self, provider):
        self._provider = provider

    def library(self, arch, gpu, problem, sms=None):
        config = self._provider.complete(arch, problem.spec, self.config(arch, gpu, problem, sms))
        artifact = self._provider.fetch(Variant(arch, problem.spec, config))
        return sources.Library(artifact.folder / "kernel.so", artifact.signature)


class Contender:
    """A function from a call to its gradients by name, as the timer takes a kernel."""

    def __init__(self, problem, function):
        self.signature, self.sm_count, self._function = signature_of(problem.spec), device_sm_count(), function

    def __call__(self, call):
        return self._function(call)


def through_autograd(forward):
    def step(call):
        leaves = {name: call[name].detach().requires_grad_() for name in "qkv"}
        gradients = torch.autograd.grad(forward({**call, **leaves}), list(leaves.values()), call["do"])
        return dict(zip(GRADIENTS, gradients, strict=True))

    return step


def contenders(problem, attention, provider):
    """The functions for both passes, and those for the backward pass alone."""
    forward, arch = replace(problem, backward=False, lse=True), machine.gpu_arch()
    fa4_forward, fa4_backward = (
        peer_for("fa4", provider.fetch_fa4(arch, each, device_sm_count()), each) for each in (forward, problem)
    )
    cudnn = TorchPeer("cudnn", forward)

    def fa4(call):
        fa4_forward(call)
        return fa4_alone(call)

    def fa4_alone(call):
        fa4_backward(call)
        return {name: call[name] for name in GRADIENTS}

    def ours_alone(deterministic):
        def backward(call):
            operands = {name: call[name] for name in ("q", "k", "v", "o", "do")}
            options = Options(problem.causal, None, None, None, False)
            gradients = training.launch_backward(
                operands, {"lse": call["lse"]}, options, attention.source, deterministic
            )
            return dict(zip(GRADIENTS, gradients, strict=True))

        return backward

    both = {
        "ours": through_autograd(lambda call: attention(call["q"], call["k"], call["v"], causal=problem.causal)),
        "fa4": fa4,
        "cudnn": through_autograd(lambda call: cudnn(call)["o"]),
    }
    alone = {"ours": ours_alone(False), "fa4": fa4_alone, "cudnn": peer_for("cudnn", None, problem)}
    return both, alone | {"deterministic": ours_alone(True)}


def random_call(problem):
    """Inputs from a normal distribution. FlashAttention-4's forward pass fills in O and the LSE."""

    def random(heads):
        return torch.randn(problem.batch, problem.seq, heads, problem.hd, dtype=torch.bfloat16, device="cuda")

    call = {name: random(problem.heads) for name in ("q", "o", "do", "dq")}
    call |= {name: random(problem.kv_heads) for name in ("k", "v", "dk", "dv")}
    return (
        call
        | {"lse": torch.empty(problem.batch, problem.heads, problem.seq, device="cuda")}
        | scalars_of(problem, None)
    )


def last_sequence(call):
    return {name: value[-1:].clone() if torch.is_tensor(value) else value for name, value in call.items()}


def checked_errors(problem, call, both, alone):
    """The relative errors of dQ, dK and dV after both passes. A backward pass that fails the gate ends the run."""
    after_both = {name: last_sequence(function(call)) for name, function in both.items()}
    right = checks.right_answer(Case("random", replace(problem, batch=1)), last_sequence(call))
    for name, function in alone.items():
        if (verdict := checks.compare(last_sequence(function(call)), right)).status != "ok":
            raise SystemExit(f"{name} is wrong on {problem}: {verdict.detail}")
    return {
        name: [float((got[each] - right[each].exact).norm() / right[each].exact.norm()) for each in GRADIENTS]
        for name, got in after_both.items()
    }


def measure(problem, attention, provider, seconds):
    """Prints a problem's figures, and gives its ratios by their titles."""
    call, (both, alone) = random_call(problem), contenders(problem, attention, provider)
    error = checked_errors(problem, call, both, alone)
    rotation, ratios = Rotation(problem, call), {}
    print(problem)
    for title, functions, flops, turn in (
        ("both passes", both, flops_of(problem) + problem.flops, seconds),
        ("backward alone", alone, flops_of(problem), seconds / 2),
    ):
        times = microseconds(rotation, {name: Contender(problem, each) for name, each in functions.items()}, turn)
        print(f"  {title}:", ", ".join(f"{name} {flops / us / 1e6:.0f}" for name, us in times.items()))
        ratios[f"{title}, over the better peer"] = min(times["fa4"], times["cudnn"]) / times["ours"]
    ratios["deterministic, over our usual backward time"] = times["deterministic"] / times["ours"]
    ratios["worst error, over FA4's"] = max(a / b for a, b in zip(error["ours"], error["fa4"], strict=True))
    print("  errors:", ", ".join(f"{name} {' '.join(f'{x:.5f}' for x in each)}" for name, each in error.items()))
    print("  ratios:", " ".join(f"{ratio:.3f}" for ratio in ratios.values()), flush=True)
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--table", type=Path)
    parser.add_argument("--bundle", type=Path)
    parser.add_argument("--seconds", type=float, default=0.6, help="of a turn")
    parser.add_argument("--hd", type=int, choices=(64, 128, 256), help="only the shapes of this head size")
    options = parser.parse_args()
    problems = [problem for problem in SUITES["training"] if options.hd in (None, problem.hd)]
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}. Speeds are in TFLOP/s.")
    with closing(open_provider(options.bundle)) as provider:
        attention = fmhatune.load(options.table) if options.table else Attention(sources.register(Untuned(provider)))
        rows = [measure(problem, attention, provider, options.seconds) for problem in problems]
    for title in rows[0]:
        ratios = [row[title] for row in rows]
        print(
            f"{title}: geometric mean {statistics.geometric_mean(ratios):.3f}, {min(ratios):.3f} to {max(ratios):.3f}"
        )


if __name__ == "__main__":
    main()
