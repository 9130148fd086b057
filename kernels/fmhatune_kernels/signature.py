"""The arguments of a kernel, by name and role. It is plain data, which artifacts and exports record."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from fmhatune_kernels.problem import Spec

Role = Literal["input", "output", "workspace", "scalar", "unused"]
Size = int | str
BLOCK_ROWS, MAX_PADDED_TILE = 64, 128  # See `padded_blocks`.


@dataclass(frozen=True)
class Argument:
    """One argument of a kernel's entry point.

    An input is only read. Every element of an output is written. A workspace holds nothing before a call, and its
    contents mean nothing after it. An unused argument is always None.

    A size in `shape` is a number that is compiled in, or a name. Sizes of one name are equal, and a scalar's name
    stands for its value. A tensor's last stride is 1. If it is `aligned`, its address and its other strides are
    multiples of 16 bytes, as TMA needs. A tensor with a `condition` is touched only if that scalar is not 0, and may
    have any shape otherwise. A call may leave out such an input together with its scalar. An input with `updated_if`
    is written in place when that scalar is not 0.
    """

    name: str
    role: Role
    dtype: str = "int32"
    shape: tuple[Size, ...] = ()
    aligned: bool = False
    condition: str | None = None
    updated_if: str | None = None

    @property
    def is_tensor(self) -> bool:
        return self.role in ("input", "output", "workspace")


Signature = tuple[Argument, ...]


def with_role(signature: Signature, *roles: Role) -> Signature:
    return tuple(argument for argument in signature if argument.role in roles)


def signature_to_json(signature: Signature) -> list[dict[str, Any]]:
    return [{**asdict(argument), "shape": list(argument.shape)} for argument in signature]


def signature_from_json(recorded: Iterable[dict[str, Any]] | None, spec: Spec) -> Signature:
    """Reads a recorded signature. Files of the first release have none, and their kernels take `first_signature`."""
    if recorded is None:
        return first_signature(spec)
    return tuple(Argument(**{**entry, "shape": tuple(entry["shape"])}) for entry in recorded)


def first_signature(spec: Spec) -> Signature:
    """The forward kernel's arguments in the first release. Deployed kernels take exactly these, so they are fixed."""
    plain = (
        Argument("q", "input", spec.dtype, ("batch", "seq", "heads", spec.hd), aligned=True),
        Argument("k", "input", spec.dtype, ("batch", "seq_k", "kv_heads", spec.hd), aligned=True),
        Argument("v", "input", spec.dtype, ("batch", "seq_k", "kv_heads", spec.head_size_v), aligned=True),
        Argument("o", "output", spec.dtype, ("batch", "seq", "heads", spec.head_size_v), aligned=True),
        Argument("lse", "output", "float32", ("batch", "heads", "seq"), condition="store_lse"),
        Argument("scale", "scalar", "float32"),
        Argument("store_lse", "scalar"),
        Argument("sm_count", "scalar"),
    )
    if not spec.has_extras:
        return plain
    starts = (
        Argument(name, "input", "int32", ("starts",)) if spec.varlen else Argument(name, "unused")
        for name in ("starts_q", "starts_k")
    )
    window = (Argument("left", "scalar"), Argument("right", "scalar"))
    return (*plain, *window, Argument("softcap", "scalar", "float32"), *starts)


def forward_signature(spec: Spec) -> Signature:
    """The forward kernel's arguments today. A feature that needs one more appends it here."""
    sinks = (Argument("sinks", "input", "float32", ("heads",)),) if spec.sinks else ()
    return (*first_signature(spec), *sinks)


def cache_signature(spec: Spec) -> Signature:
    """The arguments of a forward kernel that reads a cache. It can also serve a call that has none.

    K and V are pools of pages. Unless the call is `paged`, sequence i has page i alone. Unless it `has_lengths`, every
    sequence is full. A `packed` call has a batch of 1. With `append`, `k_new` and `v_new` are laid out like Q, and are
    first written after each sequence's `lengths` keys. A dense batch may append more or fewer rows than it has queries.

    An e4m3 pool has a tensor with a scale for each head or one for all, or else a number.
    """
    q, _, _, *outputs_and_scalars = first_signature(replace(spec, window=True, varlen=False))[:-2]
    stored, hd_v = spec.kv_dtype or spec.dtype, spec.head_size_v

    def pool(name: str, hd: int) -> Argument:
        return Argument(name, "input", stored, ("pages", "page_size", "kv_heads", hd), True, updated_if="append")

    def new(name: str, hd: int) -> Argument:
        return Argument(name, "input", spec.dtype, ("batch", "new", "kv_heads", hd), True, "append")

    def scale(name: str) -> Signature:
        values = Argument(name, "input", "float32", ("scales",), condition=f"has_{name}")
        return values, Argument(f"has_{name}", "scalar"), Argument(f"{name}_number", "scalar", "float32")

    return (
        q,
        pool("k", spec.hd),
        pool("v", hd_v),
        *outputs_and_scalars,
        Argument("starts_q", "input", "int32", ("starts",), condition=None if spec.varlen else "packed"),
        Argument("starts_k", "input", "int32", ("starts",)) if spec.varlen else Argument("starts_k", "unused"),
        *forward_signature(spec)[len(first_signature(spec)) :],
        Argument("lengths", "input", "int32", ("sequences",), condition="has_lengths"),
        Argument("page_table", "input", "int32", ("sequences", "table_pages"), condition="paged"),
        new("k_new", spec.hd),
        new("v_new", hd_v),
        *(argument for name in ("k_scale", "v_scale") if spec.kv_dtype for argument in scale(name)),
        *(Argument(name, "scalar") for name in ("packed", "has_lengths", "paged", "append")),
    )


def backward_signature(spec: Spec) -> Signature:
    """The backward kernel's arguments. The gradient of X is `dx`, and `o` and `lse` are what the forward pass gave.

    The LSE has a gradient only if the call `has_dlse`. `row_blocks` and `key_blocks` are `padded_blocks` of the queries
    and of the keys, by which a family sizes its workspace.
    """
    forward = {argument.name: argument for argument in forward_signature(replace(spec, window=True))}
    inputs = [replace(forward[name], role="input", condition=None) for name in ("q", "k", "v", "o", "lse")]
    differentiable = ("q", "k", "v", "sinks") if spec.sinks else ("q", "k", "v")
    return (
        *inputs,
        replace(forward["o"], name="do", role="input"),
        replace(forward["lse"], name="dlse", role="input", condition="has_dlse"),
        *(replace(forward[name], name=f"d{name}", role="output") for name in differentiable),
        *(argument for argument in forward.values() if argument.name not in ("q", "k", "v", "o", "lse", "store_lse")),
        *(Argument(name, "scalar") for name in ("has_dlse", "row_blocks", "key_blocks")),
    )


def padded_blocks(rows: int, sequences: int) -> int:
    """How many blocks of `BLOCK_ROWS` hold a tensor's rows, when each of its sequences is padded to whole tiles.

    A dense batch counts as one sequence. A tile may have any number of rows up to `MAX_PADDED_TILE`.
    """
    return -(-(rows + sequences * MAX_PADDED_TILE) // BLOCK_ROWS)


def takes_cache(signature: Signature) -> bool:
    return any(argument.name == "page_table" for argument in signature)


_BY_OPERATION = {"forward": forward_signature, "backward": backward_signature}


def signature_of(spec: Spec) -> Signature:
    """The arguments that every kernel of the spec takes. A family's workspace comes after them."""
    return cache_signature(spec) if spec.cache else _BY_OPERATION[spec.operation](spec)
