"""Launches of small kernels written by hand.

A body finds each tensor's address in the register of its name, and these set: `%t` the thread, `%warp`, `%rank` in the
cluster, `%s` the start of shared memory, `%mine` the thread's word in it, `%first` for thread 0 and `%lead` for warp 0.
"""

import struct

import torch

from fmhatune import emulator

SEEDS = range(6)


def launch(body, threads=32, cluster=1, blocks=None, smem=1024, maps=None, directives="", **tensors):
    maps = maps or {}
    params = [f".param .u64 p_{name}" for name in tensors] + [f".param .align 64 .b8 p_{name}[128]" for name in maps]
    loads = [f".reg .b64 %{name}; ld.param.u64 %{name}, [p_{name}];" for name in tensors]
    loads += [f".reg .b64 %{name}; cvta.param.u64 %{name}, p_{name};" for name in maps]
    ptx = f""".version 8.8
.target sm_100a
.address_size 64
.extern .shared .align 1024 .b8 smem[];
.visible .entry kernel({", ".join(params)}) {directives} {{
.reg .pred %p<8>, %first, %lead; .reg .b16 %h<8>; .reg .b32 %r<160>, %t, %warp, %rank, %s, %mine; .reg .b64 %d<8>;
{" ".join(loads)}
mov.u32 %t, %tid.x; shr.u32 %warp, %t, 5; mov.u32 %rank, %cluster_ctarank; mov.u32 %s, smem;
mad.lo.u32 %mine, %t, 4, %s; setp.eq.u32 %first, %t, 0; setp.eq.u32 %lead, %warp, 0;
{body}
}}"""
    values = [struct.pack("Q", tensor.data_ptr()) for tensor in tensors.values()] + list(maps.values())
    buffers = tuple(emulator.Buffer(name, tensor.data_ptr(), tensor) for name, tensor in tensors.items())
    return emulator.Launch(
        ptx, (blocks or cluster, 1, 1), (threads, 1, 1), (cluster, 1, 1), smem, tuple(values), buffers
    )


def findings(body, strict=False, **options):
    """Of each seed in turn."""
    made = launch(body, **options)
    return [emulator.run(made, seed, step_limit=1_000_000, strict=strict).findings for seed in SEEDS]


def clean(body, **options):
    assert findings(body, **options) == [[]] * len(SEEDS)


def always(kind, body, **options):
    """Asserts that every seed's first finding is of this kind, and gives one's message."""
    found = findings(body, **options)
    assert [[finding.kind for finding in each[:1]] for each in found] == [[kind]] * len(SEEDS), found
    return found[0][0].message


def apply(instruction, result, *operands, **options):
    """Runs instructions whose operands are named D, then A, B and C, with a thread for each. `result` is a dtype."""
    tensors = dict(zip("abc", operands, strict=False))
    out = torch.zeros(len(operands[0]), dtype=result)
    body = f".reg .b{8 * out.element_size()} D;"
    for name, tensor in tensors.items():
        bits = 8 * tensor.element_size()
        body += f".reg .b{bits} {name.upper()}; {element(name, bits // 8)} ld.global.b{bits} {name.upper()}, [%d7];"
    body += f"{instruction}; {element('out', out.element_size())} st.global.b{8 * out.element_size()} [%d7], D;"
    assert emulator.run(launch(body, threads=len(out), out=out, **tensors), **options).findings == []
    return out


def wait(barrier, parity=0):
    test = f"mbarrier.try_wait.parity.shared.b64 done, [{barrier}], {parity};"
    return f"{{ .reg .pred done; AGAIN: {test} @!done bra AGAIN; }}"


def element(tensor, size, index="%t"):
    """Leaves the address of an element in %d7."""
    return f"mad.wide.u32 %d7, {index}, {size}, %{tensor};"


def registers(first, count):
    return "{" + ", ".join(f"%r{first + n}" for n in range(count)) + "}"


def words(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def tensor_map(tensor, box, swizzle=0):
    """For a tensor of 16-bit elements. `box` is in torch's order of dimensions."""
    sizes, strides, box = (
        [*reversed(values), *[1] * (5 - len(values))] for values in (tensor.shape, tensor.stride(), box)
    )
    flags = 2 | (tensor.dim() - 1) << 4 | 10 << 7 | [0, 32, 64, 128].index(swizzle) << 13
    packed = struct.pack("<QI4II", tensor.data_ptr(), flags, *(stride // 8 for stride in strides[1:]), 0)
    packed += struct.pack("<5I3x5B", *(size - 1 for size in sizes), *(size - 1 for size in box))
    return packed.ljust(128, b"\0")


def swizzled(offsets, width):
    """Where bytes go: the number of each 16-byte piece is xored with the number of its 128-byte line."""
    return offsets ^ (offsets // 128 % max(width // 16, 1) * 16)
