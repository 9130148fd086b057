"""The microbenchmarks from which Hopper's constants in the timing model are read."""

from dataclasses import replace

from loops import FLOATS, ROW_BYTES, Loop, registers, repeat, wait

SMS = 132
BUFFER_BYTES = 1 << 30
SWIZZLED = 0x4000004000010000  # A matrix descriptor for rows of 128 bytes, less its address.
DESCRIBE = f"shr.u32 %r100, %s, 4; cvt.u64.u32 %d0, %r100; or.b64 %d0, %d0, {SWIZZLED}; add.u64 %d1, %d0, 1024;"
FRAGMENTS = repeat(4, lambda n: f"ld.volatile.shared.u32 %r{n}, [%mine];")
ROWS = "mad.lo.u32 %r101, %t, 16, %s; add.u32 %r101, %r101, 65536;"
PREPARE = DESCRIBE + FRAGMENTS + ROWS


def stream(text: str, count: int = FLOATS) -> str:
    """Independent instructions: X stands for each float in turn, and Y and Z for the next two."""

    def one(n: int) -> str:
        x, y, z = (f"%f{(n + ahead) % FLOATS}" for ahead in (0, 17, 34))
        return text.replace("X", x).replace("Y", y).replace("Z", z)

    return repeat(count, one)


def chain(text: str, count: int) -> str:
    return repeat(count, lambda _: text)


def products(count: int, columns: int, a_in_registers: bool = False, between: str = "") -> str:
    a, rest = (registers("r", 4), "1, 1, 1, 0") if a_in_registers else ("%d0", "1, 1, 1, 0, 0")
    shape = f"m64n{columns}k16.f32.bf16.bf16"
    one = f"wgmma.mma_async.sync.aligned.{shape} {registers('acc', columns // 2)}, {a}, %d1, {rest};"
    issue = f"wgmma.fence.sync.aligned; {chain(one, count)} wgmma.commit_group.sync.aligned;"
    return f"{issue} {between} wgmma.wait_group.sync.aligned 0;"


STREAMS = {
    "fmul": "mul.rn.f32 X, X, 0f3f7ff000;",
    "fadd": "add.rn.f32 X, X, Y;",
    "ffma": "fma.rn.f32 X, X, %b, %a;",
    "ffma3": "fma.rn.f32 X, X, Y, Z;",
    "fmnmx": "max.f32 X, X, Y;",
    "f2fp": "{ .reg .b32 w; cvt.rn.bf16x2.f32 w, X, Y; mov.b32 X, w; }",
    "ex2": "ex2.approx.ftz.f32 X, X;",
    "ffma+fmnmx": "fma.rn.f32 X, X, %b, %a; max.f32 Y, Y, Z;",
    "ffma+ex2": "fma.rn.f32 X, X, %b, %a; ex2.approx.ftz.f32 X, X;",
    "ffma+ex2+fadd+fmnmx": "max.f32 Z, Z, %b; fma.rn.f32 X, X, %b, %a; ex2.approx.ftz.f32 X, X; add.rn.f32 Y, Y, X;",
    "shfl": "shfl.sync.bfly.b32 X, X, 1, 31, -1;",
    "lds": "ld.volatile.shared.f32 X, [%mine];",
    "sts.128": "st.volatile.shared.v4.b32 [%r101], {%r0, %r1, %r2, %r3};",
    "stsm": "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%r101], {%r0, %r1, %r2, %r3};",
}
CHAINS = {
    "ffma": "fma.rn.f32 %a, %a, %b, %b;",
    "ex2": "ex2.approx.ftz.f32 %a, %a;",
    "shfl": "shfl.sync.bfly.b32 %x, %x, 1, 31, -1;",
    "lds": "ld.volatile.shared.u32 %x, [%x];",
    "vote": "setp.gt.f32 %p1, %a, %b; vote.sync.any.pred %p1, %p1, -1; selp.f32 %a, %b, %a, %p1;",
    "ldg from L1": "cvt.u64.u32 %d2, %r99; add.u64 %d2, %d2, %g; ld.global.ca.u32 %r99, [%d2]; add.u32 %x, %x, %r99;",
    "ldg from L2": "cvt.u64.u32 %d2, %r99; add.u64 %d2, %d2, %g; ld.global.cg.u32 %r99, [%d2]; add.u32 %x, %x, %r99;",
}
# About as many cycles as `products(16, 128)` takes, for each of two warpgroups that run beside it.
BESIDE = {"fmul": 512, "fadd": 512, "ffma": 512, "ffma3": 256, "fmnmx": 256, "f2fp": 256, "ex2": 64}
BESIDE |= {"ffma+fmnmx": 192, "ffma+ex2": 64, "ffma+ex2+fadd+fmnmx": 64, "lds": 64, "stsm": 16}


def _arithmetic() -> dict[str, Loop]:
    loops = {"empty": Loop(("add.u32 %x, %x, %t;",))}
    for name, text in STREAMS.items():
        for warps in (1, 2, 3):
            loops[f"64 {name}, {warps} warps a scheduler"] = Loop((stream(text),), 128 * warps, before=PREPARE)
    for name, text in CHAINS.items():
        loops[f"16 dependent {name}"] = Loop((chain(text, 16),), 32, before="mov.u32 %r99, 0;")
    for count in (512, 1024, 1792, 3072, 6144, 12288):
        body = stream(STREAMS["fmul"], count)
        loops[f"{count} instructions"] = Loop((body,), blocks=SMS, rounds=(10, 60))
        loops[f"{count} instructions, once"] = Loop((body,), blocks=SMS, rounds=(1, 2))
    return loops


def _barriers() -> dict[str, Loop]:
    def arrive(barrier: str, thread: int) -> str:
        return f"setp.eq.u32 %p1, %t, {thread}; @%p1 mbarrier.arrive.shared.b64 _, [{barrier}];"

    remote = "mov.u32 %r98, %cluster_ctarank; xor.b32 %r98, %r98, 1; mapa.shared::cluster.u32 %r98, %bar, %r98;"
    signal_peer = "@%first mbarrier.arrive.shared::cluster.b64 _, [%r98+{}];"
    with_peer = "".join(signal_peer.format(offset) + wait(f"%bar+{offset}") for offset in (0, 8))
    turns = ("bar.sync 1, 256; bar.arrive 2, 256;", "bar.arrive 1, 256; bar.sync 2, 256;")
    handover = (arrive("%bar", 0) + wait("%bar+8"), wait("%bar") + arrive("%bar+8", 128))
    first_warps = "and.b32 %r98, %warp, 3; setp.ne.u32 %p1, %r98, 0; @%p1 ret;"
    return {
        "8 bar.sync": Loop((chain("bar.sync 1, 128;", 8),)),
        "named barriers, there and back": Loop(turns, 256),
        "8 waits that pass": Loop((chain(wait("%bar", "1"), 8),)),
        "8 waits that pass, 3 warps a scheduler": Loop((chain(wait("%bar", "1"), 8),), 384),
        "arrive and wait": Loop((arrive("%bar", 0) + wait("%bar"),), 32),
        "mbarriers, there and back": Loop(handover, 256, before=first_warps),
        "2 mbarriers across a cluster": Loop((with_peer,), 32, blocks=2, cluster=2, before=remote),
        "cluster barrier": Loop(("barrier.cluster.arrive; barrier.cluster.wait;",), blocks=2, cluster=2),
        "proxy fence": Loop(("fence.proxy.async.shared::cta;",)),
        "8 stsm, proxy fence": Loop((stream(STREAMS["stsm"], 8) + "fence.proxy.async.shared::cta;",), before=PREPARE),
    }


def _tensor_cores() -> dict[str, Loop]:
    loops = {}
    delay = chain(CHAINS["ffma"], 128)
    branch = "setp.num.f32 %p1, %a, %a; @%p1 bra OVER; nanosleep.u32 1; nanosleep.u32 2; OVER:"  # Holds the order.
    for source, in_registers in (("ss", False), ("rs", True)):
        for columns in (32, 64, 128, 256):
            for count, groups in ((1, 1), (8, 1), (16, 1), (8, 2)):
                body = products(count, columns, in_registers)
                loops[f"{count} {source} n{columns}, {groups} warpgroups"] = Loop((body,), 128 * groups, before=PREPARE)
        for count in (1, 2, 4, 6, 8, 16):
            body = products(count, 128, in_registers, "ld.volatile.shared.f32 %a, [%mine];" + delay + branch)
            loops[f"{count} {source} n128 over 128 ffma"] = Loop((body,), before=PREPARE)
        for groups in (2, 3):
            body = products(8, 128, in_registers) + "bar.warp.sync -1;" + delay.replace("%b;", "%acc0;") + branch
            loops[f"8 {source} n128 then 128 ffma, {groups} warpgroups"] = Loop((body,), 128 * groups, before=PREPARE)
        for name, count in BESIDE.items():
            for share in (1, 2):
                beside = stream(STREAMS[name], count * share // 2)
                bodies = (products(16, 128, in_registers), beside, beside)
                loops[f"16 {source} n128 beside {count * share} {name}"] = Loop(bodies, 384, before=PREPARE)
    for name in ("shfl", "lds"):
        bodies = (products(16, 64), chain(CHAINS[name], 32))
        loops[f"16 ss n64 beside 32 dependent {name}"] = Loop(bodies, 256, before=PREPARE)
    loops["16 ss n64 beside 16 stsm"] = Loop((products(16, 64), stream(STREAMS["stsm"], 16)), 256, before=PREPARE)
    for name in ("fmul", "fadd", "ffma+ex2", "ffma+ex2+fadd+fmnmx"):
        beside = stream(STREAMS[name], BESIDE[name]) + "bar.sync 1, 256;"
        bodies = (products(8, 128, True) + "bar.sync 1, 256;", beside)
        loops[f"8 rs n128 in step with {BESIDE[name]} {name}"] = Loop(bodies, 256, before=PREPARE)
    shape = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
    one = "{0} {1}, {{%r0, %r1, %r2, %r3}}, {{%r0, %r1}}, {1};"
    body = repeat(16, lambda n: one.format(shape, registers("acc", 4, 4 * n)))
    return loops | {"16 mma.sync, 2 warps a scheduler": Loop((body,), 256, before=PREPARE)}


def tile_place(rows: int, depth: int, tiles: int) -> str:
    """Each CTA goes through tiles of its own, `tiles` of them in all."""
    number = "mov.u32 %r90, %ctaid.x; mov.u32 %r91, %nctaid.x; mad.lo.u32 %r90, %round, %r91, %r90;"
    return f"{number} mul.lo.u32 %r90, %r90, {depth}; and.b32 %r90, %r90, {tiles - 1}; mul.lo.u32 %r90, %r90, {rows};"


def tma_load(rows: int, n: int) -> str:
    size, barrier = rows * ROW_BYTES, f"%bar+{8 * n}"
    copy = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    expect = f"@%first mbarrier.arrive.expect_tx.shared.b64 _, [{barrier}], {size};"
    return f"add.u32 %r92, %r90, {n * rows}; {expect} @%first {copy} [%s+{n * size}], [%map, {{0, %r92}}], [{barrier}];"


def _copies() -> dict[str, Loop]:
    def store(rows: int) -> str:
        copy = "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%map, {0, %r90}], [%s];"
        return f"@%first {copy} cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"

    loops = {}
    for memory, size, rounds in (("L2", 8 << 20, (1200, 2400)), ("DRAM", BUFFER_BYTES, (200, 1200))):
        for blocks in (1, SMS):
            for rows, depth in ((8, 1), (64, 1), (128, 1), (256, 1), (256, 4)):
                if memory == "DRAM" and blocks == 1:
                    continue  # Too little to leave the L2 between one run and the next.
                body = tile_place(rows, depth, size // rows // ROW_BYTES)
                body += repeat(depth, lambda n, rows=rows: tma_load(rows, n)) + repeat(
                    depth, lambda n: wait(f"%bar+{8 * n}")
                )
                name = f"{depth} TMA loads of {rows // 8} KB from {memory}, {blocks} SMs"
                loops[name] = Loop((body,), 32, blocks, box_rows=rows, rounds=rounds)
            for rows in (8, 128):
                body = tile_place(rows, 1, size // rows // ROW_BYTES) + store(rows)
                loops[f"TMA store of {rows // 8} KB to {memory}, {blocks} SMs"] = Loop(
                    (body,), 32, blocks, box_rows=rows
                )
            rows = "shr.u32 %r93, %t, 2; add.u32 %r93, %r93, %r90; and.b32 %r94, %t, 3; shl.b32 %r94, %r94, 4;"
            address = "cvt.u64.u32 %d3, %r94; mad.wide.u32 %d2, %r93, 128, %d3; add.u64 %d2, %d2, %g;"
            stores = repeat(8, lambda n: f"st.global.v4.b32 [%d2+{n % 2 * 64 + n // 2 * 4096}], {{0, 0, 0, 0}};")
            body = tile_place(128, 1, size // 128 // ROW_BYTES) + rows + address + stores
            loops[f"16 KB of stg.128 to {memory}, {blocks} SMs"] = Loop((body,), blocks=blocks)
    loads = repeat(4, lambda n: tma_load(256, n)) + repeat(4, lambda n: wait(f"%bar+{8 * n}"))
    for sharers in (4, 16, 64):
        body = tile_place(256, 4, 256).replace("%ctaid.x;", f"%ctaid.x; div.u32 %r90, %r90, {sharers};") + loads
        loops[f"4 TMA loads of 32 KB from L2, the same for {sharers} SMs"] = Loop((body,), 32, SMS, box_rows=256)
    body = tile_place(8, 1, 256) + tma_load(8, 0) + wait("%bar")
    loops["a launch's first TMA load from L2"] = Loop((body,), 32, SMS, box_rows=8, rounds=(1, 2))
    loads = repeat(4, lambda n: tma_load(128, n)) + repeat(4, lambda n: wait(f"%bar+{8 * n}"))
    for columns in (64, 128):
        bodies = (tile_place(128, 4, 64) + loads + "bar.sync 1, 128;", products(64 * 64 // columns, columns))
        loops[f"ss n{columns} for 2048 cycles beside 64 KB of TMA loads"] = Loop(
            bodies, 256, box_rows=128, before=PREPARE
        )
    return loops


def _launches() -> dict[str, Loop]:
    body = ("add.u32 %x, %x, %t;",)
    return {
        f"{waves} waves of {threads} threads{', in pairs' * (ctas - 1)}": Loop(
            body, threads, SMS * waves, ctas, rounds=(1, 2)
        )
        for threads, ctas in ((128, 1), (384, 1), (384, 2))
        for waves in (1, 11)
    }


def all_loops() -> dict[str, Loop]:
    """A GPC slows its own clock while its tensor cores work, so their loops run on every SM."""
    tensor_cores = {name: replace(loop, blocks=SMS) for name, loop in _tensor_cores().items()}
    copies = {
        name: replace(loop, buffer_bytes=BUFFER_BYTES) if "DRAM" in name else loop for name, loop in _copies().items()
    }
    return _arithmetic() | _barriers() | tensor_cores | copies | _launches()
