"""What is to be computed, as plain data. Each field is declared here, once, for the whole tuner."""

from dataclasses import MISSING, dataclass, fields
from functools import cached_property
from typing import Any

from fmhatune_kernels.declaration import (
    HEAD_SIZE_STEP,
    MAX_HEAD_SIZE,
    MAX_LENGTH,
    SOFTCAP_RANGE,
    Window,
    checked_softcap,
    checked_window,
    declarations,
    declare,
)

# This module has offered the names from `declaration` since the first release.
__all__ = [
    "DTYPES",
    "EXTRAS",
    "FIELDS",
    "HEAD_SIZES",
    "HEAD_SIZE_STEP",
    "MAX_HEAD_SIZE",
    "MAX_LENGTH",
    "MAX_ROWS",
    "SOFTCAP_RANGE",
    "Problem",
    "Spec",
    "Window",
    "checked_softcap",
    "checked_window",
]

HEAD_SIZES = (64, 128, 256)  # the usual ones, which have default configs of their own
DTYPES = ("bf16", "fp16")
MAX_ROWS = 2**36
EXTRAS = ("window", "softcap", "varlen")  # the features of the first release, which share one list of arguments


@dataclass(frozen=True)
class Spec:
    """The fields of a problem that are compiled in. One kernel serves every problem of its spec.

    A truth value here says whether the problem's field is set. The value itself, such as a window's size, is an
    argument of the launch. The fields that have defaults are the spec's features.
    """

    hd: int
    dtype: str
    causal: bool
    window: bool = False
    softcap: bool = False
    varlen: bool = False
    sinks: bool = False
    hd_v: int | None = None  # None if it equals `hd`

    @property
    def operation(self) -> str:
        """The name of the operation that its kernels perform."""
        return "forward"

    @property
    def head_size_v(self) -> int:
        return self.hd_v or self.hd

    @property
    def features(self) -> list[str]:
        """The names of the features that are set."""
        return [each.name for each in fields(self) if each.default is not MISSING and getattr(self, each.name)]

    @property
    def later_features(self) -> list[str]:
        """Those of its features that the first release did not have."""
        return [name for name in self.features if name not in EXTRAS]

    @property
    def has_extras(self) -> bool:
        return self.window or self.softcap or self.varlen

    @property
    def usual_hd(self) -> int:
        """The usual head size that is next above this one, or is this one."""
        return min(hd for hd in HEAD_SIZES if hd >= self.hd)

    def to_json(self) -> dict[str, Any]:
        """Later features are left out unless they are set."""
        names = ("hd", "dtype", "causal", *EXTRAS, *self.later_features)
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        features = [name if getattr(self, name) is True else f"{name} {getattr(self, name)}" for name in self.features]
        return ", ".join([f"hd {self.hd}", self.dtype, "causal" if self.causal else "not causal", *features])


def _keys_before(rows: int, first: int, keys: int) -> int:
    """The sum, over the rows, of `first + row` held between 0 and `keys`."""

    def below(end: int) -> int:
        inside = min(max(end, 0), keys)
        return inside * (inside - 1) // 2 + max(end - keys, 0) * keys

    return below(first + rows) - below(first)


@dataclass(frozen=True)
class Problem:
    """Forward attention of (batch, seq, heads, hd) queries over (batch, seq_k, kv_heads, hd) keys and their values.

    Masks align to the bottom right: the last query faces the last key. In a `window`, a query sees the key that it
    faces, and so many to the left and the right of it. With `varlen` the batch is packed, and has the `lengths`.
    """

    hd: int = declare("head_size", "Head size: a multiple of 8, up to 256.")
    seq: int = declare("size", "Queries: 4096 or 4k. A list such as 1k,4k is several problems.")
    seq_k: int = declare("size", "Keys. Default: seq.")
    batch: int = declare("size", "Default: 16384 // seq, at least 1.")
    heads: int = declare("size", "Default: 2048 // hd.")
    kv_heads: int = declare("size", "Default: heads.")
    dtype: str = declare("choice", "Default: bf16.", "bf16", choices=DTYPES)
    causal: bool = declare("flag", "Mask, aligned bottom right.", False)
    lse: bool = declare("flag", "Also write each row's log-sum-exp.", False)
    window: Window | None = declare("window", "Keys seen on each side. -1 is no limit.", None)
    softcap: float | None = declare("cap", "Cap each score s to X tanh(s / X).", None)
    varlen: bool = declare("flag", "A packed batch, of lengths up to seq.", False)
    sinks: bool = declare("flag", "A logit for each head that joins the softmax and has no value.", False, later=True)
    hd_v: int | None = declare("head_size", "The head size of V and O. Default: hd.", None, later=True, follows="hd")

    def __post_init__(self) -> None:
        for name, declared in FIELDS.items():
            value = declared.checked(name, getattr(self, name), self.causal)
            same = declared.follows and value == getattr(self, declared.follows)
            object.__setattr__(self, name, None if same else value)
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if self.batch * self.heads * max(self.seq, 64) > MAX_ROWS:
            raise ValueError(f"the shape is too large: batch x heads x seq must not pass {MAX_ROWS}")
        if self.varlen and self.batch * max(self.seq, self.seq_k, 2**13) > MAX_LENGTH:
            raise ValueError(f"the shape is too large: a packed batch holds {MAX_LENGTH} tokens and 65536 sequences")

    @classmethod
    def of(
        cls,
        hd: int,
        seq: int,
        seq_k: int | None = None,
        batch: int | None = None,
        heads: int | None = None,
        kv_heads: int | None = None,
        **options: Any,
    ) -> "Problem":
        """Fills in what is left out so that there are 16,384 tokens and a model width of 2,048."""
        heads = max(2048 // max(hd, 1), 1) if heads is None else heads
        return cls(
            hd=hd,
            seq=seq,
            seq_k=seq if seq_k is None else seq_k,
            batch=max(16384 // max(seq, 1), 1) if batch is None else batch,
            heads=heads,
            kv_heads=heads if kv_heads is None else kv_heads,
            **options,
        )

    @cached_property
    def spec(self) -> Spec:
        values = ((each, getattr(self, each.name)) for each in _COMPILED_IN)
        return Spec(*(bool(value) if each.type is bool else value for each, value in values))  # type: ignore[arg-type]

    def value_of(self, name: str) -> Any:
        """A field's value, or that of the field that it follows."""
        value, follows = getattr(self, name), FIELDS[name].follows
        return getattr(self, follows) if value is None and follows else value

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """Of a packed batch's queries and keys. They fall in even steps from the longest, `seq` and `seq_k`."""
        return [(self.seq * n // self.batch, self.seq_k * n // self.batch) for n in range(self.batch, 0, -1)]

    @property
    def reach(self) -> Window:
        """How far a query sees to the left and the right, with a number even where there is no limit."""
        left, right = self.window or (-1, 0 if self.causal else -1)
        return (MAX_LENGTH if left < 0 else left), (MAX_LENGTH if right < 0 else right)

    def _pairs(self, seq: int, seq_k: int) -> int:
        left, right = self.reach
        return _keys_before(seq, seq_k - seq + right + 1, seq_k) - _keys_before(seq, seq_k - seq - left, seq_k)

    @property
    def pairs(self) -> int:
        """The unmasked query-key pairs of one head of the longest sequence."""
        return self._pairs(self.seq, self.seq_k)

    @property
    def flops(self) -> int:
        """Of the QK and PV GEMMs, over the pairs that the masks leave."""
        pairs = sum(self._pairs(*each) for each in self.lengths) if self.varlen else self.pairs * self.batch
        return 2 * (self.hd + self.spec.head_size_v) * self.heads * pairs

    @property
    def tensor_bytes(self) -> int:
        """The size of Q, K, V and O together."""
        sequences = self.batch + 1 if self.varlen else 2 * self.batch
        return (self.hd + self.spec.head_size_v) * sequences * (self.seq * self.heads + self.seq_k * self.kv_heads)

    @property
    def order(self) -> tuple[Any, ...]:
        """A key for sorting problems: by spec, and then by size."""
        compiled_in = tuple(getattr(self.spec, each.name) or 0 for each in _COMPILED_IN)
        return compiled_in, self.seq, self.seq_k, self.batch, self.heads, str(self)

    def to_json(self) -> dict[str, Any]:
        """Later fields are left out while they have their defaults."""
        values = {name: getattr(self, name) for name in FIELDS}
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
            if not (FIELDS[name].later and value == FIELDS[name].default)
        }

    def words(self) -> dict[str, str]:
        """Each field as it is typed, but for the features that the problem lacks."""
        return {
            name: ",".join(map(str, value)) if isinstance(value, list) else str(value).lower()
            for name, value in self.to_json().items()
            if value or name in ("causal", "lse")
        }

    def __str__(self) -> str:
        return " ".join(f"{name}={word}" for name, word in self.words().items())


FIELDS = declarations(Problem)
_COMPILED_IN = fields(Spec)
