"""One table of constants for each architecture. Times are in an SM's cycles, and rates in bytes a cycle.

Hopper's come from an H200: the words in brackets name loops of benchmarks/clock/hopper_loops.py. Blackwell's are other
people's measurements, and docs/model-accuracy.md gives each source in full. Where none was found, Hopper's stands.
"""

from dataclasses import dataclass, replace

from fmhatune.errors import UsageError


@dataclass(frozen=True)
class Machine:
    arch: str
    card: str
    sms: int
    mhz: float  # Under a load on the tensor cores.

    taken_branch: int
    constant_latency: int
    special_latency: int
    exp_interval: int  # For a warp. The other special functions take 8.
    shared_latency: int
    l1_latency: int
    l2_latency: int
    dram_latency: int
    least_shared_share: float  # What loads and stores get of shared memory while an MMA wants it all.

    barrier_latency: int
    arrive_latency: int
    poll_latency: int
    wake_up: int  # What a poll takes on top if it has had to wait.
    remote_signal: int
    cta_fence: int
    device_fence: int

    mma_queue: int
    mma_latency: int
    mma_operand_latency: float  # More, for each pass of shared memory that A takes.
    mma_issue_share: float  # Of a scheduler's slots, for the accumulator's trips to the registers.
    special_beside_mma: float  # How much slower the special functions then are.
    warp_mma_interval: float  # Of mma.sync at m16n8k16.

    tma_latency: int  # From L2.
    first_copy: int  # More for a launch's first, whose tensor map must be fetched.
    tma_store_latency: int  # Until shared memory has been read.
    load_bytes: float  # Of one SM, as is the next.
    store_bytes: float
    l2_load_bytes: float  # Of the whole GPU, as is the next.
    l2_store_bytes: float
    dram_bytes_per_second: float
    l2_capacity: int  # In bytes.

    line_fetch: float  # For a line of instructions that the SM has not cached.
    cta_turnover: int
    launch: int

    # The same on both architectures, by cicuvc's notes.
    operand_release: int = 6  # Until a load or a store has read its registers.
    special_queue: int = 1  # Instructions that may wait for the special-function unit.
    load_store_queue: int = 8  # Of each scheduler.
    store_backlog: int = 200  # The cycles of stores that the SM's queue holds: about 30 of 200 bytes.
    cached_instructions: int = 2048
    instruction_line: int = 8

    # Blackwell's alone.
    pair_latency: int = 0
    pair_operand_cost: float = 1.0  # Of reading A from shared memory, against a single CTA's.
    least_mma_interval: int = 0
    tmem_load_latency: int = 0
    tmem_store_latency: int = 0
    cancel_latency: int = 0


HOPPER = Machine(
    arch="sm90",
    card="H200",
    sms=132,
    mhz=1750,  # In bursts of attention. Under sustained load it falls to about 1,650.
    taken_branch=5,  # [empty]
    constant_latency=27,  # [64 fmul], whose loop loads its bound
    special_latency=17,  # [dependent ex2]
    exp_interval=8,  # [64 ex2]
    shared_latency=23,  # [dependent lds], [dependent shfl]
    l1_latency=32,  # [dependent ldg from L1]
    l2_latency=270,  # [dependent ldg from L2]
    dram_latency=750,  # [TMA loads of 1 KB from DRAM], at this clock
    least_shared_share=0.06,  # [ss n64 beside stsm]
    barrier_latency=20,  # [bar.sync], [named barriers]
    arrive_latency=13,  # [arrive and wait], [mbarriers, there and back]
    poll_latency=35,  # [waits that pass]
    wake_up=20,
    remote_signal=80,  # [mbarriers across a cluster]
    cta_fence=8,  # [proxy fence]
    device_fence=220,  # [cluster barrier]
    mma_queue=6,  # [n128 over 128 ffma]; one fewer with A in shared memory
    mma_latency=35,  # [1 rs]
    mma_operand_latency=0.6,  # [1 ss]
    mma_issue_share=0.5,  # [beside fmnmx], [beside fmul]
    special_beside_mma=1.33,  # [beside ex2]
    warp_mma_interval=6,  # [mma.sync]
    tma_latency=320,  # [TMA loads of 1 KB from L2]
    first_copy=460,  # [a launch's first TMA load]
    tma_store_latency=30,  # [TMA store of 1 KB]
    load_bytes=110,  # [TMA loads from L2, 1 SMs]
    store_bytes=32,  # [TMA store, 1 SMs], [stg.128, 1 SMs]
    l2_load_bytes=7100,  # The geometric mean of [from L2, 132 SMs] and [from L2, the same for 16 SMs].
    l2_store_bytes=2300,  # [TMA store, 132 SMs]
    dram_bytes_per_second=4.6e12,  # [TMA loads from DRAM]
    l2_capacity=50 << 20,  # The data sheet
    line_fetch=22,  # [3072 instructions]
    cta_turnover=300,  # [11 waves]
    launch=1350,  # [1 waves]
)

BLACKWELL = replace(
    HOPPER,
    arch="sm100",
    card="B200",
    sms=148,
    mhz=1650,  # Published speeds of attention imply 1,560 to 1,710.
    line_fetch=24,  # cicuvc, b200_icache_topology
    mma_queue=6,  # cicuvc, b200_mio_admission_depth
    mma_latency=37,  # SemiAnalysis, umma_latency
    mma_operand_latency=1.0,  # The same
    pair_latency=38,  # The same: 34 at M = 256, and 42 at M = 128
    pair_operand_cost=1.06,  # SemiAnalysis, umma_throughput
    least_mma_interval=18,  # The same
    mma_issue_share=0,  # The accumulator is in tensor memory.
    special_beside_mma=1,
    warp_mma_interval=8,  # rsim, a B300
    tmem_load_latency=20,  # FlashGPU-Sim and rsim: 43 for a dependent load, of which 23 go to making its address
    tmem_store_latency=14,  # rsim, a B300
    cancel_latency=224,  # FlashGPU-Sim
    cta_turnover=1200,  # FlashGPU-Sim
    l2_latency=300,  # rsim, a B300
    dram_latency=770,  # SemiAnalysis, tma2d_throughput, at this clock
    tma_latency=250,  # rsim, a B300
    load_bytes=122,  # The same
    l2_load_bytes=10200,  # FlashGPU-Sim
    l2_store_bytes=5000,  # No figure was found. It is half of that, as on Hopper.
    dram_bytes_per_second=7.26e12,  # SemiAnalysis, tma2d_throughput
    l2_capacity=126 << 20,  # The data sheet
)

BLACKWELL_ULTRA = replace(BLACKWELL, arch="sm103", card="B300", exp_interval=4)  # rsim

_MACHINES = {machine.arch: machine for machine in (HOPPER, BLACKWELL, BLACKWELL_ULTRA)}


def machine_for(arch: str) -> Machine:
    """`arch` is such as sm100, or a PTX target such as sm_100a."""
    name = arch.replace("_", "").rstrip("af")
    if name not in _MACHINES:
        raise UsageError(f"the timing model knows {', '.join(_MACHINES)}, and not {arch}")
    return _MACHINES[name]
