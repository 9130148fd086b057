"""What is to be computed, as plain data."""

from dataclasses import asdict, astuple, dataclass, fields
from numbers import Integral, Real
from typing import Any

MAX_HEAD_SIZE, HEAD_SIZE_STEP = 256, 8
HEAD_SIZES = (64, 128, 256)  # the usual ones, which have default configs of their own
DTYPES = ("bf16", "fp16")
# Kernels index rows and tiles with signed 32-bit integers, and add offsets to them.
MAX_LENGTH = 2**29
MAX_ROWS = 2**36
SOFTCAP_RANGE = (1e-6, 1e12)

Window = tuple[int, int]


@dataclass(frozen=True)
class Spec:
    """The part of a problem that is compiled in. The rest, a window's size and a cap's value too, comes at launch."""

    hd: int
    dtype: str
    causal: bool
    window: bool = False
    softcap: bool = False
    varlen: bool = False

    @property
    def operation(self) -> str:
        """The name of the operation that its kernels perform."""
        return "forward"

    @property
    def head_size_v(self) -> int:
        return self.hd

    @property
    def has_extras(self) -> bool:
        return self.window or self.softcap or self.varlen

    @property
    def usual_hd(self) -> int:
        """The usual head size that is next above this one, or is this one."""
        return min(hd for hd in HEAD_SIZES if hd >= self.hd)

    def __str__(self) -> str:
        extras = [name for name in ("window", "softcap", "varlen") if getattr(self, name)]
        return ", ".join([f"hd {self.hd}", self.dtype, "causal" if self.causal else "not causal", *extras])


def _is_whole(value: Any) -> bool:
    """NumPy's integers count, and truth values do not."""
    return isinstance(value, int | Integral) and not isinstance(value, bool)


def checked_flag(name: str, value: Any) -> bool:
    """Any other number may be meant for another library's argument in this place, such as flash-attn's scale."""
    if not (value is None or value == 0 or value == 1):
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def checked_window(window: Any, causal: bool) -> Window | None:
    """One spelling for each mask, so that equal problems compare equal."""
    if window is None:
        return None
    sides = list(window) if isinstance(window, tuple | list) else []
    if len(sides) != 2 or not all(side is None or (_is_whole(side) and side >= -1) for side in sides):
        raise ValueError(f"window must be (left, right), each 0 or more, or -1 for no limit, not {window!r}")
    left, right = (-1 if side is None or side >= MAX_LENGTH else int(side) for side in sides)
    return None if left == -1 and (causal or right == -1) else (left, 0 if causal else right)


def checked_softcap(softcap: Any) -> float | None:
    """0 is no cap, as in flash-attn."""
    number = isinstance(softcap, int | float | Real) and not isinstance(softcap, bool)
    if softcap is None or (number and softcap == 0):
        return None
    if not (number and SOFTCAP_RANGE[0] <= float(softcap) <= SOFTCAP_RANGE[1]):
        raise ValueError(f"softcap must be a number from {SOFTCAP_RANGE[0]:g} to {SOFTCAP_RANGE[1]:g}, not {softcap!r}")
    return float(softcap)


def _keys_before(rows: int, first: int, keys: int) -> int:
    """The sum, over the rows, of `first + row` held between 0 and `keys`."""

    def below(end: int) -> int:
        inside = min(max(end, 0), keys)
        return inside * (inside - 1) // 2 + max(end - keys, 0) * keys

    return below(first + rows) - below(first)


@dataclass(frozen=True)
class Problem:
    """Forward attention of (batch, seq, heads, hd) queries over (batch, seq_k, kv_heads, hd) keys and values.

    Masks align to the bottom right: the last query faces the last key. In a `window`, a query sees the key that it
    faces, and so many to the left and the right of it. With `varlen` the batch is packed, and has the `lengths`.
    """

    hd: int
    seq: int
    seq_k: int
    batch: int
    heads: int
    kv_heads: int
    dtype: str = "bf16"
    causal: bool = False
    lse: bool = False
    window: Window | None = None
    softcap: float | None = None
    varlen: bool = False

    def __post_init__(self) -> None:
        for name in ("hd", "seq", "seq_k", "batch", "heads", "kv_heads"):
            if not _is_whole(size := getattr(self, name)):
                raise ValueError(f"{name} must be a whole number, not {size!r}")
            object.__setattr__(self, name, int(size))
        for name in ("causal", "lse", "varlen"):
            object.__setattr__(self, name, checked_flag(name, getattr(self, name)))
        if self.hd % HEAD_SIZE_STEP or not 0 < self.hd <= MAX_HEAD_SIZE:
            raise ValueError(f"hd {self.hd} is not supported: use a multiple of {HEAD_SIZE_STEP} up to {MAX_HEAD_SIZE}")
        for name in ("seq", "seq_k", "batch", "heads", "kv_heads"):
            if not 1 <= getattr(self, name) <= MAX_LENGTH:
                raise ValueError(f"{name} must be between 1 and {MAX_LENGTH}, not {getattr(self, name)}")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype {self.dtype!r} is not supported: use {' or '.join(DTYPES)}")
        if self.batch * self.heads * max(self.seq, 64) > MAX_ROWS:
            raise ValueError(f"the shape is too large: batch x heads x seq must not pass {MAX_ROWS}")
        if self.varlen and self.batch * max(self.seq, self.seq_k, 2**13) > MAX_LENGTH:
            raise ValueError(f"the shape is too large: a packed batch holds {MAX_LENGTH} tokens and 65536 sequences")
        object.__setattr__(self, "window", checked_window(self.window, self.causal))
        object.__setattr__(self, "softcap", checked_softcap(self.softcap))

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

    @property
    def spec(self) -> Spec:
        return Spec(self.hd, self.dtype, self.causal, self.window is not None, self.softcap is not None, self.varlen)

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
        pairs = sum(self._pairs(*each) for each in self.lengths) if self.varlen else self.pairs * self.batch
        return 4 * self.hd * self.heads * pairs

    @property
    def tensor_bytes(self) -> int:
        """The size of Q, K, V and O together."""
        sequences = self.batch + 1 if self.varlen else 2 * self.batch
        return 2 * self.hd * sequences * (self.seq * self.heads + self.seq_k * self.kv_heads)

    @property
    def order(self) -> tuple[Any, ...]:
        """For sorting."""
        return astuple(self.spec), self.seq, self.seq_k, self.batch, self.heads, str(self)

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "window": self.window and list(self.window)}

    def words(self) -> dict[str, str]:
        """Each part as it is typed, but for the extras that the problem lacks."""
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        parts["window"] = self.window and "{},{}".format(*self.window)
        return {name: str(value).lower() for name, value in parts.items() if value or name in ("causal", "lse")}

    def __str__(self) -> str:
        return " ".join(f"{name}={word}" for name, word in self.words().items())
