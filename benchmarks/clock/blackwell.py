"""The timing model against what others have published of Blackwell. docs/model-accuracy.md gives the sources.

python benchmarks/clock/blackwell.py              the microbenchmarks
python benchmarks/clock/blackwell.py TABLE.csv    FlashAttention-4's times on a GB200
python benchmarks/clock/blackwell.py ablations    what one change to a kernel is worth

The table has the columns kernel, batch, heads_q, heads_kv, seq_q, seq_k, hd_qk, mask and time_us. Its rows count where
the column group says gb200_nightly and the kernel's name starts with FA4.
"""

import csv
import statistics
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from fa4_kernels import fa4_folder
from hopper_loops import STREAMS, stream, tile_place, tma_load
from loops import Loop, registers, repeat, wait
from on_model import modelled_cycles, slope

from fmhatune.build.provider import open_provider
from fmhatune.emulator import clock
from fmhatune.estimate.modelled import time_fa4, time_ours
from fmhatune.peers.fa4_build import Fa4Spec
from fmhatune.records import Variant
from fmhatune_kernels.problem import Problem

B200 = clock.machine_for("sm100")
GB200 = replace(B200, card="GB200", sms=152)
ROUNDS = (20, 60)
A_TILE, B_TILE = 0x4000404000010080, 0x4000404000010480  # Matrix descriptors for rows of 128 bytes.

# By where A is, the CTAs and M: the cycles of an MMA among many at N = 64, 128 and 256, and of one with its commit
# and the wait for it.
MMAS = {
    ("smem", 1, 64): ((32.6, 64.6, 128.6), (152, 184, 248)),
    ("smem", 1, 128): ((48.6, 64.6, 128.6), (168, 200, 264)),
    ("smem", 2, 128): ((25.7, 32.7, 64.7), (173, 197, 229)),
    ("smem", 2, 256): ((43.7, 64.8, 128.7), (202, 234, 298)),
    ("tmem", 1, 64): ((32.5, 64.5, 128.5), (136, 168, 232)),
    ("tmem", 1, 128): ((32.5, 64.5, 128.5), (136, 168, 232)),
    ("tmem", 2, 256): ((32.6, 64.6, 128.6), (170, 202, 266)),
}
DEPENDENT_LOADS = {1: 44, 8: 47, 32: 59, 64: 75}
TMA_LOADS = {4: 386, 64: 875}  # KB, from L2
# The problem, the knob, its new and its old value, and the published speedup.
ABLATIONS = {
    "O straight from registers": (Problem.of(64, 4096), "o_path", "rmem", "smem", "1.204"),
    "O straight from registers, causal": (Problem.of(64, 4096, causal=True), "o_path", "rmem", "smem", "0.993"),
    "Cluster launch control, no mask": (Problem.of(128, 4096), "schedule", "dynamic", "persistent", "0.975"),
    "A quarter of the exponentials by polynomial": (Problem.of(128, 8192), "poly_percent", 25, 0, "1.02 to 1.03"),
    "Longest first, two tiles an SM": (
        Problem.of(128, 8192, batch=1, heads=10, causal=True),
        *("schedule", "longest_first", "grid", "1.07 to 1.28"),
    ),
}


def _with_tensor_memory(body: str, ctas: int, before: str = "") -> Loop:
    group = f"cta_group::{ctas}.sync.aligned"
    allocate = f"tcgen05.alloc.{group}.shared::cta.b32 [%bar+64], 512; bar.sync 0; ld.shared.u32 %r110, [%bar+64];"
    meet = "barrier.cluster.arrive; barrier.cluster.wait;" * (ctas - 1)
    free = f"{meet} tcgen05.dealloc.{group}.b32 %r110, 512;"
    return Loop((body,), 32, ctas, ctas, before=allocate + before + meet, after=free)


def mma_loop(source: str, ctas: int, rows: int, columns: int, count: int) -> Loop:
    shape = 1 << 4 | 1 << 7 | 1 << 10 | columns // 8 << 17 | rows // 16 << 24
    a = A_TILE if source == "smem" else "[%r110+256]"
    mmas = repeat(count, lambda _: f"tcgen05.mma.cta_group::{ctas}.kind::f16 [%r110], {a}, {B_TILE}, {shape}, 1;")
    commit = f"tcgen05.commit.cta_group::{ctas}.mbarrier::arrive::one.shared::cluster.b64 [%bar];"
    body = f"elect.sync _|%p1, -1; @!%p1 bra ISSUED; {mmas} {commit} ISSUED: {wait('%bar')}"
    leader = "mov.u32 %r99, %cluster_ctarank; setp.ne.u32 %p2, %r99, 0;"
    loop = _with_tensor_memory(body, ctas, leader)
    return replace(loop, before=loop.before + "@%p2 bra PAST0;")


def microbenchmarks() -> Iterator[tuple[str, Loop, float]]:
    """Each with the published cycles of a round."""
    for (source, ctas, rows), figures in MMAS.items():
        for columns, interval, latency in zip((64, 128, 256), *figures, strict=True):
            name = f"M{rows} N{columns}, A in {source}, {ctas} CTA"
            yield f"256 MMAs of {name}", mma_loop(source, ctas, rows, columns, 256), 256 * interval
            yield f"an MMA of {name}, commit and wait", mma_loop(source, ctas, rows, columns, 1), latency
    for words, cycles in DEPENDENT_LOADS.items():
        load = f"tcgen05.ld.sync.aligned.32x32b.x{words}.b32 {registers('r', words)}, [%r111];"
        one = f"{load} tcgen05.wait::ld.sync.aligned; and.b32 %r0, %r0, %r112; add.u32 %r111, %r110, %r0;"
        before = "mov.u32 %r111, %r110; ld.param.u32 %r112, [p_rounds]; shr.u32 %r112, %r112, 20;"
        yield (
            f"16 dependent tcgen05.ld.x{words}",
            _with_tensor_memory(one * 16 + "mov.u32 %x, %r111;", 1, before),
            16 * cycles,
        )
    for name, interval in (("ffma", 1), ("f2fp", 2), ("ex2", 8)):
        yield f"256 {name}, 4 warps a scheduler", Loop((stream(STREAMS[name], 256),), 512), 4 * 256 * interval
    for size, cycles in TMA_LOADS.items():
        rows, parts = min(size * 8, 256), max(size // 32, 1)
        body = repeat(parts, lambda n, rows=rows: tma_load(rows, n)) + repeat(parts, lambda n: wait(f"%bar+{8 * n}"))
        yield (
            f"a TMA load of {size} KB from L2",
            Loop((body,), 32, box_rows=rows, before=tile_place(rows, 1, 1)),
            cycles,
        )


def judge_microbenchmarks() -> None:
    errors = []
    for name, loop, published in microbenchmarks():
        rounds = (2, 6) if "256" in name.split()[0] else (400, 800) if "TMA" in name else ROUNDS
        cycles = slope(modelled_cycles(loop, B200, rounds), rounds)
        errors.append(abs(cycles / published - 1))
        print(f"{name}: published {published:,.0f}, modelled {cycles:,.0f} ({cycles / published - 1:+.1%})", flush=True)
    print(
        f"{sum(error <= 0.05 for error in errors)} of {len(errors)} within 5%; the largest error is {max(errors):.1%}"
    )


def _fa4_cycles(problem: Problem, allow_two_cta: bool = True) -> int:
    sizes = (problem.seq, problem.seq_k, problem.batch, problem.heads, problem.kv_heads)
    spec = Fa4Spec("sm100", problem.hd, *sizes, causal=problem.causal, allow_two_cta=allow_two_cta, sm_count=GB200.sms)
    return time_fa4(fa4_folder(spec), problem, GB200)[0].cycles


def judge_nightly(table: Path) -> None:
    """The clock was not recorded, so one is fitted: the median of the modelled cycles over the published times."""
    rows = []
    for row in csv.DictReader(table.read_text().splitlines()):
        if row["group"] == "gb200_nightly" and row["kernel"].startswith("FA4"):
            hd, seq, seq_k, batch, heads, kv_heads = (
                int(row[name]) for name in ("hd_qk", "seq_q", "seq_k", "batch", "heads_q", "heads_kv")
            )
            problem = Problem.of(
                hd, seq, seq_k, batch=batch, heads=heads, kv_heads=kv_heads, causal=row["mask"] == "causal"
            )
            rows.append((problem, float(row["time_us"]), _fa4_cycles(problem)))
    mhz = statistics.median(cycles / published for _, published, cycles in rows)
    errors = [cycles / mhz / published - 1 for _, published, cycles in rows]
    for (problem, published, cycles), error in zip(rows, errors, strict=True):
        print(f"{problem}: published {published:,.0f} us, modelled {cycles / mhz:,.0f} ({error:+.1%})")
    print(f"At {mhz:,.0f} MHz the median error is {statistics.median(map(abs, errors)):.1%} (target: 15%)")


def judge_ablations() -> None:
    """The first is on FlashAttention-4 itself. The others' kernels are not at hand, so ours gets the same change."""
    problem = Problem.of(128, 8192, batch=1, heads=40)
    speedup = _fa4_cycles(problem) / _fa4_cycles(problem, allow_two_cta=False)
    print(f"FA4 with one CTA against a pair: published 1.205 times as fast, modelled {speedup:.3f}")
    with closing(open_provider(jobs=1)) as provider:
        for name, (problem, knob, new, old, published) in ABLATIONS.items():
            configs = (provider.complete("sm100", problem.spec, {knob: value}) for value in (new, old))
            folders = (provider.fetch(Variant("sm100", problem.spec, config)).folder for config in configs)
            changed, usual = (time_ours(folder, problem)[0].cycles for folder in folders)
            print(f"{name}: published {published} times as fast, modelled {usual / changed:.3f}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["ablations"]:
        judge_ablations()
    elif sys.argv[1:]:
        judge_nightly(Path(sys.argv[1]))
    else:
        judge_microbenchmarks()
