"""The serving suite through the public calls, beside FlashAttention-4 and cuDNN. It needs a GPU.

    python benchmarks/serving.py [--table TABLE.json] [--bundle FILE] [--only steps|prompts] [--seconds 0.2]

With no table, the calls take what a user gets with no tuning. FlashAttention-4 comes from the bundle, or is built.
Each contender passes the gate first. Then it runs alone from a CUDA graph, twice, with the first half of each turn
thrown away, on caches that rotate out of the L2.

Our launches may start while the one before them ends. A model has other kernels between its attention calls, so the
twelve decode cells are timed again with a tiny kernel after every call, whose time counts for each contender.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import torch

import fmhatune
from fmhatune.build.provider import open_provider
from fmhatune.catalog.suites import SUITES
from fmhatune.check.gate import PreparedCase
from fmhatune.errors import UsageError
from fmhatune.host import machine
from fmhatune.launch.on_gpu import device_sm_count
from fmhatune.measure.bandwidth import read_gb_per_s
from fmhatune.measure.contender import DUEL, Pace
from fmhatune.measure.race import Stopwatch, race_in_long_turns
from fmhatune.measure.rotation import Rotation
from fmhatune.operations.operation import Case
from fmhatune.peers.kernels import peer_for
from fmhatune.runtime.operator import Attention
from fmhatune_kernels.problem import Problem
from fmhatune_kernels.signature import signature_of

FEW_QUERIES = 8
STEPS = [problem for problem in SUITES["serving"] if problem.seq <= FEW_QUERIES]
DECODE_CELLS = [problem for problem in STEPS if problem.seq == 1 and not problem.kv_dtype]
LARGE = Problem.of(128, 1, 8192, 64, heads=32, kv_heads=8, causal=True)
E4M3, PAGED = replace(LARGE, kv_dtype="fp8"), replace(LARGE, page_size=16)
MIXED = replace(PAGED, seq=2048, decodes=62)
UNEVEN = [PAGED, replace(PAGED, seq_k=1024)]
# Each part ends with shapes that are not in the suite, and so were not tuned.
PARTS = {
    "steps": [*STEPS, replace(LARGE, batch=8, seq=8), replace(PAGED, seq=8), UNEVEN[1]],
    "prompts": [
        *(problem for problem in SUITES["serving"] if problem not in STEPS),
        replace(MIXED, seq=512, seq_k=2048),
        replace(MIXED, seq=4096, seq_k=4096),
        replace(MIXED, kv_dtype="fp8"),
    ],
}


class PublicCall:
    """Makes a call of the gate as a user would."""

    def __init__(self, attention, problem):
        self._attention, self._problem = attention, problem
        self.signature = tuple(argument for argument in signature_of(problem.spec) if argument.name != "lse")
        self.sm_count = device_sm_count()

    def __call__(self, call):
        problem, (q, k, v) = self._problem, (call[name] for name in "qkv")
        if problem.cache:
            cache = {name: call.get(name) for name in ("page_table", "k_scale", "v_scale")}
            packing = {"cu_seqlens_q": call.get("starts_q"), "max_seqlen_q": problem.seq}
            q = q[0] if problem.varlen else q
            o = self._attention.with_kvcache(q, k, v, cache_seqlens=call["lengths"], **cache, **packing, causal=True)
        elif problem.varlen:
            starts = call["starts_q"], call["starts_k"]
            o = self._attention.varlen(q[0], k[0], v[0], *starts, problem.seq, problem.seq_k, causal=True)
        else:
            o = self._attention(q, k, v, causal=True)
        return {"o": o.view(call["o"].shape)}


class Followed:
    """A contender with a tiny kernel after each call."""

    def __init__(self, kernel):
        self._kernel, self.signature, self.sm_count = kernel, kernel.signature, kernel.sm_count
        self._count = torch.zeros(1, device="cuda")

    def __call__(self, call):
        outputs = self._kernel(call)
        self._count.add_(1)
        return outputs


def microseconds(rotation, kernels, seconds):
    graphs = [rotation.record(kernel) for kernel in kernels.values()]
    pace = Pace(rested=False, rounds=2, turn_seconds=seconds)
    turns = race_in_long_turns(graphs, pace, [lambda: None] * len(graphs), Stopwatch())
    return {name: statistics.fmean(each) / len(rotation.calls) for name, each in zip(kernels, turns, strict=True)}


def checked_contenders(case, attention, fa4, with_peers):
    problem = case.case.problem
    kernels = {"ours": PublicCall(attention, problem)}
    if (verdict := case.run(kernels["ours"])).status != "ok":
        raise SystemExit(f"wrong on {problem}: {verdict.detail}")
    for name, folder in [*([("fa4", fa4)] if fa4 else []), ("cudnn", None)] if with_peers else []:
        with suppress(NotImplementedError):
            peer = peer_for(name, folder, problem)
            if (verdict := case.run(peer, peer=True)).status == "ok":
                kernels[name] = peer
            else:
                print(f"{name} is left out: {verdict.detail}")
    return kernels


def log_normal(problem):
    """The case with the problem's total of keys, in lengths whose logarithms have a deviation of 1."""
    weights = torch.randn(problem.batch, generator=torch.Generator().manual_seed(0)).exp()
    keys = (weights / weights.sum() * problem.batch * problem.seq_k).round().long().tolist()
    return Case("log-normal lengths", problem, packing=tuple((problem.seq, each) for each in keys), zeroed=True)


def lead(times):
    return min(us for name, us in times.items() if name != "ours") / times["ours"]


def host_microseconds(attention):
    """The host's time for a step that appends, on one length and on lengths that it has not seen."""
    q, k, v = torch.zeros(8, 1, 48, 128, dtype=torch.bfloat16, device="cuda").split([32, 8, 8], 2)
    cache, lengths = q.new_zeros(2, 8, 8192, 8, 128), torch.zeros(8, dtype=torch.int32, device="cuda")

    def cost(capacities):
        caches = [tuple(cache[:, :, :capacity]) for capacity in capacities]
        torch.cuda.synchronize()
        start = time.perf_counter()
        for each in caches:
            attention.with_kvcache(q, *each, k, v, cache_seqlens=lengths, causal=True)
        return (time.perf_counter() - start) / len(caches) * 1e6

    rounds = [(cost([8192] * 100), cost(range(first, first + 100))) for first in range(4100, 8100, 100)]
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


def time_case(case, attention, fa4, bandwidth, seconds):
    """Prints a case's line. Gives each contender's time, and for a decode cell our lead with a kernel between."""
    problem, prepared = case.problem, PreparedCase(case, torch.device("cuda"))
    kernels = checked_contenders(prepared, attention, fa4, with_peers=not case.packing)
    rotation, followed = Rotation(problem, prepared.call), None
    times = microseconds(rotation, kernels, seconds)
    share = problem.tensor_bytes / times["ours"] / 1e3 / bandwidth
    figures = [", ".join(f"{name} {us:.1f}" for name, us in times.items()), f"{share:.1%} of the bandwidth"]
    if len(times) > 1:
        figures.append(f"{lead(times):.3f} over the better peer")
    if problem in DECODE_CELLS and not case.packing:
        followed = lead(microseconds(rotation, {name: Followed(each) for name, each in kernels.items()}, seconds / 2))
        figures.append(f"{followed:.3f} with a kernel between")
    print(f"{problem}, {case.name}: {'; '.join(figures)}", flush=True)
    return times, followed


def summarize_steps(timed, attention, bandwidth, seconds):
    alone, followed = zip(*((lead(timed[each][0]), timed[each][1]) for each in DECODE_CELLS), strict=True)
    for title, leads in (("alone", alone), ("with a kernel between", followed)):
        mean = statistics.geometric_mean(leads)
        print(f"The twelve decode cells, {title}: geometric mean {mean:.3f}, least {min(leads):.3f}")
    ours = {problem: times["ours"] for problem, (times, _) in timed.items()}
    print(f"An e4m3 cache is {ours[LARGE] / ours[E4M3]:.2f} times as fast as bf16.")
    for problem in UNEVEN:
        times, _ = time_case(log_normal(problem), attention, None, bandwidth, seconds)
        print(f"  That is {times['ours'] / ours[problem]:.3f} times as long as the even batch.")
    repeated, new = host_microseconds(attention)
    print(f"The host takes {repeated:.1f} us for a repeated length, and {new:.1f} for a new one.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--table", type=Path)
    parser.add_argument("--bundle", type=Path)
    parser.add_argument("--only", choices=PARTS, help="the steps of few queries, or the batches with prompts")
    parser.add_argument("--seconds", type=float, default=0.2, help="of a turn")
    options = parser.parse_args()
    attention = fmhatune.load(options.table) if options.table else Attention("")
    parts = [options.only] if options.only else list(PARTS)
    problems = [problem for part in parts for problem in PARTS[part]]
    with closing(open_provider(options.bundle)) as provider, ThreadPoolExecutor(provider.jobs) as threads:

        def fa4_for(problem):
            with suppress(UsageError):
                return provider.fetch_fa4(machine.gpu_arch(), problem, device_sm_count())

        fa4 = dict(zip(problems, threads.map(fa4_for, problems), strict=True))
    bandwidth, timed = read_gb_per_s(DUEL["sustained"]), {}
    print(f"{torch.cuda.get_device_name()}, which reads {bandwidth:.0f} GB/s. Times are in us.", flush=True)
    for problem in problems:
        case = Case("even", problem, zeroed=True)
        timed[problem] = time_case(case, attention, fa4[problem], bandwidth, options.seconds)
        torch.cuda.empty_cache()
    if "steps" in parts:
        summarize_steps(timed, attention, bandwidth, options.seconds)


if __name__ == "__main__":
    main()
