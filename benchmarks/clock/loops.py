"""Microbenchmarks as loops of PTX, which a GPU and the timing model can both run.

A loop's cost is the slope of the kernel's cycles over its number of rounds, so no kernel reads a clock. A body finds
these registers set: `%t` the thread, `%warp`, `%group` its warpgroup, `%round`, `%s` the start of shared memory,
`%bar` four mbarriers of one arrival each, `%g` the buffer, `%map` a tensor map of it, `%first` for thread 0, and the
floats `%f0` to `%f63`, `%a` and `%b`.
"""

from collections.abc import Callable
from dataclasses import dataclass

FLOATS = 64
ROW_BYTES = 128  # Of the tensor map's boxes.


@dataclass(frozen=True)
class Loop:
    """`bodies` has one for each warpgroup, or one for all. An empty body leaves its warpgroup idle."""

    bodies: tuple[str, ...]
    threads: int = 128
    blocks: int = 1
    cluster: int = 1
    smem: int = 200_000
    buffer_bytes: int = 8 << 20
    box_rows: int = 64
    before: str = ""
    after: str = ""
    rounds: tuple[int, int] = (200, 1200)


def repeat(count: int, text: Callable[[int], str]) -> str:
    return "\n".join(map(text, range(count)))


def registers(name: str, count: int, first: int = 0) -> str:
    return "{" + ", ".join(f"%{name}{first + n}" for n in range(count)) + "}"


def wait(barrier: str, parity: str = "%parity") -> str:
    """It traps after a while, so that a fault cannot hang the card."""
    test = f"mbarrier.try_wait.parity.shared.b64 done, [{barrier}], {parity}; @done bra READY;"
    retry = "add.u32 tries, tries, 1; setp.gt.u32 done, tries, 100000; @done trap; bra AGAIN;"
    return f"{{ .reg .pred done; .reg .b32 tries; {test} mov.u32 tries, 0; AGAIN: {test} {retry} READY: }}"


def _role(number: int, body: str, alone: bool) -> str:
    """What the body computes is stored, or ptxas would remove it."""
    floats = [n for n in range(FLOATS) if f"%f{n}," in body]
    sums = [n for n in range(128) if f"%acc{n}," in body or f"%acc{n}}}" in body]
    names = [*(f"%f{n}" for n in floats), *(f"%acc{n}" for n in sums)]
    return f"""
{"" if alone else f"setp.ne.u32 %p0, %group, {number}; @%p0 bra PAST{number};"}
{repeat(len(names), lambda n: f"ld.volatile.shared.f32 {names[n]}, [%mine+{4 * n}];")}
mov.u32 %round, 0;
LOOP{number}: .pragma "nounroll";
and.b32 %parity, %round, 1;
{body}
add.u32 %round, %round, 1; setp.lt.u32 %p0, %round, %rounds; @%p0 bra LOOP{number};
{repeat(len(names), lambda n: f"add.f32 %a, %a, {names[n]};")}
PAST{number}:"""


def ptx(loop: Loop, target: str) -> str:
    roles = [_role(number, body, len(loop.bodies) == 1) for number, body in enumerate(loop.bodies) if body]
    meet = "barrier.cluster.arrive; barrier.cluster.wait;" if loop.cluster > 1 else "bar.sync 0;"
    return f""".version 8.8
.target {target}
.address_size 64
.extern .shared .align 1024 .b8 smem[];
.visible .entry kernel(.param .align 64 .b8 p_map[128], .param .u64 p_buffer, .param .u32 p_rounds)
.reqntid {loop.threads} {f".reqnctapercluster {loop.cluster}" if loop.cluster > 1 else ""} {{
.reg .pred %p<4>, %first; .reg .b64 %g, %map, %d<8>; .reg .f32 %f<{FLOATS}>, %e<{FLOATS}>, %acc<128>, %a, %b;
.reg .b32 %r<128>, %t, %warp, %group, %round, %rounds, %parity, %s, %bar, %mine, %x;
cvta.param.u64 %map, p_map; ld.param.u64 %g, [p_buffer]; ld.param.u32 %rounds, [p_rounds];
mov.u32 %t, %tid.x; shr.u32 %warp, %t, 5; shfl.sync.idx.b32 %warp, %warp, 0, 31, -1; shr.u32 %group, %warp, 2;
mov.u32 %bar, smem; add.u32 %s, %bar, 1024; mad.lo.u32 %mine, %t, 4, %s; setp.eq.u32 %first, %t, 0;
{repeat(4, lambda n: f"@%first mbarrier.init.shared.b64 [%bar+{8 * n}], 1;")}
st.shared.u32 [%mine], %mine; fence.proxy.async;
{meet}
ld.volatile.shared.f32 %a, [%mine]; ld.volatile.shared.f32 %b, [%mine]; mov.b32 %x, %a;
mov.u32 %round, 0;
{loop.before}
{"".join(roles)}
{loop.after}
{meet}
st.volatile.shared.f32 [%mine], %a; st.volatile.shared.u32 [%mine], %x;
ret;
}}"""
