"""Runs a launch in the native core, whose sources are in native/."""

import ctypes
import math
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_uint32, c_uint64, c_void_p
from dataclasses import fields
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fmhatune.emulator.launch import Buffer, Launch, span
from fmhatune.emulator.outcome import Counts, Finding, Footprint, Outcome
from fmhatune.emulator.toolchain import native_library, processor
from fmhatune.errors import UsageError

STEP_LIMIT = 200_000_000
MOST_AXES = 8
_SM_COUNT = 132  # An H100's, which has the fewest of the cards that are emulated.
_MOST_WARPS = 1 << 22
_ADDRESS_LIMIT = 1 << 60  # The windows of shared memory and the parameters start here.
_SOURCES = Path(__file__).with_name("native")
_FLAGS = (
    *("-std=c++20", "-O2", "-ftree-vectorize", "-march=native", "-shared", "-fPIC", "-fvisibility=hidden"),
    *("-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"),
)

_Report = ctypes.CFUNCTYPE(None, c_char_p, c_char_p)
Deliver = ctypes.CFUNCTYPE(None, c_void_p, c_uint64)
_Interrupted = ctypes.CFUNCTYPE(ctypes.c_bool)


class _Buffer(ctypes.Structure):
    """As in native/launch.h, like the next."""

    _fields_ = (
        ("name", c_char_p),
        ("address", c_uint64),
        ("data", c_void_p),
        ("span", c_uint64),
        ("run", c_uint64),
        ("rank", c_uint64),
        ("sizes", c_uint64 * MOST_AXES),
        ("strides", c_uint64 * MOST_AXES),
    )


class _Request(ctypes.Structure):
    _fields_ = (
        ("ptx", c_char_p),
        ("ptx_size", c_uint64),
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("cluster", c_uint32 * 3),
        ("dynamic_shared", c_uint32),
        ("params", c_char_p),
        ("param_sizes", POINTER(c_uint32)),
        ("param_count", c_uint64),
        ("buffers", POINTER(_Buffer)),
        ("buffer_count", c_uint64),
        ("seed", c_uint64),
        ("step_limit", c_uint64),
        ("counts", c_void_p),
        ("strict", c_uint64),
        ("fuses", c_uint64),
        ("interrupted", _Interrupted),
        ("sm_count", c_uint64),
        ("ordered_sums", c_uint64),
        ("earlier_reads", c_void_p),
        ("earlier_writes", c_void_p),
        ("earlier_read_count", c_uint64),
        ("earlier_write_count", c_uint64),
    )


@cache
def library() -> ctypes.CDLL:
    """The native core. The first call on a machine compiles it."""
    return native_library("core.so", _SOURCES, _FLAGS, processor())


def _describe(buffer: Buffer) -> _Buffer:
    tensor = buffer.tensor
    if tensor.device.type != "cpu" or tensor.dim() > MOST_AXES:
        raise UsageError(f"buffer {buffer.name} must be a CPU tensor of at most {MOST_AXES} dimensions")
    item = tensor.element_size()
    size = span(tuple(tensor.shape), tensor.stride()) * item
    if not 0 <= buffer.address <= _ADDRESS_LIMIT - size:
        raise UsageError(f"buffer {buffer.name} cannot be at address {buffer.address}")
    run = reach = item
    axes: list[tuple[int, int]] = []
    for stride, count in sorted(
        (stride * item, count) for stride, count in zip(tensor.stride(), tensor.shape, strict=True)
    ):
        if count <= 1 or stride == 0:
            continue
        if stride < reach:  # A view that overlaps itself is given its whole span.
            run, axes = size, []
            break
        if stride == run and not axes:
            run *= count
        else:
            axes.insert(0, (count, stride))
        reach += (count - 1) * stride
    sizes, strides = (tuple(axis[n] for axis in axes) for n in range(2))
    return _Buffer(buffer.name.encode(), buffer.address, tensor.data_ptr(), size, run, len(axes), sizes, strides)


def _warps(launch: Launch) -> tuple[int, int]:
    """The number of CTAs, and of warps in each."""
    for name, sizes in (("grid", launch.grid), ("block", launch.block), ("cluster", launch.cluster)):
        if len(sizes) != 3 or not all(0 < size < 1 << 31 for size in sizes):
            raise UsageError(f"a {name} cannot be {list(sizes)}")
    if not 0 <= launch.smem < 1 << 31:
        raise UsageError(f"a CTA cannot have {launch.smem} bytes of shared memory")
    ctas, warps = math.prod(launch.grid), -(-math.prod(launch.block) // 32)
    if ctas * warps > _MOST_WARPS:
        raise UsageError(f"a launch of {ctas * warps} warps is too large to emulate; the most is {_MOST_WARPS}")
    return ctas, warps


def blank_counts(launch: Launch) -> NDArray[np.int64]:
    """Where the core counts each warp's work: CTAs by warps by the fields of `Counts`."""
    return np.zeros((*_warps(launch), len(fields(Counts))), np.int64)


def _watch_signals(raised: list[BaseException]) -> Iterator[bool]:
    """The core resumes this now and then, which lets Python run its signal handlers, and stops if one raises.

    It is a generator because a handler runs before a function's first line, where nothing could catch what it raises.
    """
    try:
        while True:
            yield False
    except GeneratorExit:
        raise
    except BaseException as error:
        raised.append(error)
        yield True


def call_core(
    entry: str,
    launch: Launch,
    *more: object,
    seed: int = 0,
    step_limit: int = 0,
    counts: int = 0,
    strict: bool = False,
    fuse: bool = False,
    **settings: int,
) -> list[Finding]:
    """Calls a function of native/api.cpp on a launch, with `more` arguments.

    `counts` is an address, and `settings` are further fields of the request.
    """
    findings: list[Finding] = []

    def report(kind: bytes, message: bytes) -> None:
        text = "".join(letter if letter.isprintable() else "?" for letter in message.decode(errors="replace"))
        findings.append(Finding(kind.decode(), text))

    ptx = launch.ptx.encode(errors="replace")
    sizes = (c_uint32 * len(launch.params))(*map(len, launch.params))
    described = [_describe(buffer) for buffer in launch.buffers]
    buffers = (_Buffer * len(described))(*described)
    raised: list[BaseException] = []
    watcher = _watch_signals(raised)
    next(watcher)
    request = _Request(
        *(ptx, len(ptx), tuple(launch.grid), tuple(launch.block), tuple(launch.cluster), launch.smem),
        *(b"".join(launch.params), sizes, len(sizes), buffers, len(buffers)),
        *(seed % (1 << 64), min(step_limit, 1 << 62), counts, strict, fuse, _Interrupted(watcher.__next__)),
        **settings,
    )
    library()[entry](ctypes.byref(request), _Report(report), *more)
    if raised:
        raise raised[0]
    if findings and findings[0].kind == "malformed":
        raise UsageError(findings[0].message)
    return findings


def validate(launch: Launch) -> None:
    """Raises UsageError if the PTX does not parse, or the launch does not fit it."""
    _warps(launch)
    call_core("validate", launch)


def run(
    launch: Launch,
    seed: int = 0,
    step_limit: int = STEP_LIMIT,
    strict: bool = False,
    fuse: bool | None = None,
    *,
    after: Outcome | None = None,
    sm_count: int = _SM_COUNT,
    ordered_sums: bool = False,
) -> Outcome:
    """Runs the kernel, changing the launch's buffers in place.

    The seed fixes the order of warps and when asynchronous work finishes: at random if `seed % 3` is 0, as late as it
    can if 1, and at once if 2. `step_limit` bounds the work of each cluster, in warp instructions or their like.
    `strict` demands the fences and waits that the manual asks for and flash-attn-4 does without.
    `fuse` makes a multiplication and an addition one FMA where PTX allows it. By default it holds if `seed % 6 < 3`.
    `after` is the outcome of the launch before this one, which a programmatic launch must wait for.
    `sm_count` limits how many CTAs are resident, and so can wait for each other.
    `ordered_sums` makes floating-point atomics and reductions race unless they are ordered, as reproducible sums need.
    """
    if step_limit < 1:
        raise UsageError(f"the step limit must be positive, not {step_limit}")
    if not 0 < sm_count < 1 << 31:
        raise UsageError(f"a GPU cannot have {sm_count} SMs")
    counts = blank_counts(launch)
    if fuse is None:
        fuse = seed % 6 < 3
    earlier = after.unfinished if after and launch.programmatic else Footprint()
    delivered: list[bytes] = []
    outlasts_earlier = ctypes.c_bool()
    findings = call_core(
        "emulate",
        launch,
        Deliver(lambda data, size: delivered.append(ctypes.string_at(data, size))),
        ctypes.byref(outlasts_earlier),
        seed=seed,
        step_limit=step_limit,
        counts=counts.ctypes.data,
        strict=strict,
        fuse=fuse,
        sm_count=sm_count,
        ordered_sums=ordered_sums,
        earlier_reads=earlier.read.ctypes.data,
        earlier_writes=earlier.written.ctypes.data,
        earlier_read_count=len(earlier.read),
        earlier_write_count=len(earlier.written),
    )
    unfinished = Footprint(*(np.frombuffer(ranges, np.uint64).reshape(-1, 2) for ranges in delivered))
    if launch.programmatic and not outlasts_earlier:
        unfinished |= earlier
    return Outcome(findings, Counts(*np.moveaxis(counts, 2, 0)), unfinished)
