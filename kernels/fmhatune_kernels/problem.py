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
    "KV_DTYPES",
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
KV_DTYPES = ("fp8",)  # e4m3
_FP8_STEP = 16  # elements in the 16 bytes by which a row is copied
MAX_ROWS = 2**36
# Checking a problem takes six times its size, and the largest card has 288 GiB. A default batch whose K and V are
# larger than that allows is cut to the largest power of two that keeps them to the usual size.
_MOST_KV_BYTES, _USUAL_KV_BYTES = 48 * 2**30, 2 * 2**30
EXTRAS = ("window", "softcap", "varlen")  # the features of the first release, which share one list of arguments


@dataclass(frozen=True)
class Spec:
    """The fields of a problem that are compiled in. One kernel serves every problem of its spec.

    A truth value here says whether the problem's field is set. The value itself, such as a window's size, is an
    argument of the launch. The fields that have defaults are the spec's features.

    A kernel for a `cache` learns at each launch how the cache is paged and whether the queries are packed, so its spec
    has neither a page size nor `varlen`.
    """

    hd: int
    dtype: str
    causal: bool
    window: bool = False
    softcap: bool = False
    varlen: bool = False
    sinks: bool = False
    hd_v: int | None = None  # None if it equals `hd`
    cache: bool = False
    kv_dtype: str | None = None  # None if K and V have the `dtype`
    backward: bool = False
    deterministic: bool = False

    @property
    def operation(self) -> str:
        """The name of the operation that its kernels perform."""
        return "backward" if self.backward else "forward"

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
    """Attention of (batch, seq, heads, hd) queries over (batch, seq_k, kv_heads, hd) keys and their values.

    Masks align to the bottom right: the last query faces the last key. In a `window`, a query sees the key that it
    faces, and so many to the left and the right of it. With `varlen` the batch is packed, and has the `lengths`.
    With a `page_size` or a `kv_dtype`, K and V are in a cache whose lengths are on the device.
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
    page_size: int | None = declare("size", "K and V are in a paged cache, with N keys a page.", None, later=True)
    kv_dtype: str | None = declare("choice", "K and V are cached as e4m3.", None, choices=KV_DTYPES, later=True)
    decodes: int | None = declare(
        "size", "A mixed batch: N sequences decode over up to seq_k keys, and the others are prompts.", None, later=True
    )
    backward: bool = declare("flag", "The backward pass: the gradients of Q, K and V.", False, later=True)
    deterministic: bool = declare("flag", "A backward pass with the same bits on every run.", False, later=True)

    def __post_init__(self) -> None:
        for name, declared in FIELDS.items():
            value = declared.checked(name, getattr(self, name), self.causal)
            same = declared.follows and value == getattr(self, declared.follows)
            object.__setattr__(self, name, None if same else value)
        self._check_combination()
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if self.batch * self.heads * max(self.seq, 64) > MAX_ROWS:
            raise ValueError(f"the shape is too large: batch x heads x seq must not pass {MAX_ROWS}")
        if self.varlen and self.batch * max(self.seq, self.seq_k, 2**13) > MAX_LENGTH:
            raise ValueError(f"the shape is too large: a packed batch holds {MAX_LENGTH} tokens and 65536 sequences")

    def _check_combination(self) -> None:
        """Refuses features that cannot go together, and gives those that imply one another one spelling."""
        object.__setattr__(self, "varlen", self.varlen or self.decodes is not None)
        object.__setattr__(self, "deterministic", self.deterministic and self.backward)  # A forward pass always is.
        if (self.decodes or 0) > self.batch:
            raise ValueError(f"decodes ({self.decodes}) must not be more than the batch ({self.batch})")
        if self.backward and self.cache:
            raise ValueError("a cache has no backward pass: leave out page_size and kv_dtype")
        if self.kv_dtype and (self.hd % _FP8_STEP or self.value_of("hd_v") % _FP8_STEP):
            raise ValueError(f"an fp8 cache needs head sizes that are multiples of {_FP8_STEP}")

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
        """Fills in what is left out so that there are 16,384 tokens and a model width of 2,048.

        A batch is smaller if no card could hold that one. A mixed batch gets one prompt beside its decodes.
        """
        heads = max(2048 // max(hd, 1), 1) if heads is None else heads
        options |= {"seq_k": seq if seq_k is None else seq_k, "kv_heads": heads if kv_heads is None else kv_heads}
        if batch is None and (decodes := FIELDS["decodes"].checked("decodes", options.get("decodes"))):
            batch = decodes + 1
        if batch is None:
            batch = cls(hd=hd, seq=seq, batch=1, heads=heads, **options)._default_batch()
        return cls(hd=hd, seq=seq, batch=batch, heads=heads, **options)

    def _default_batch(self) -> int:
        """How many sequences like this problem's longest there are in a batch whose size was not given."""
        batch = max(16384 // self.seq, 1)
        kv_bytes = (1 if self.kv_dtype else 2) * (self.hd + self.spec.head_size_v) * self.kv_heads * self.seq_k
        full_sequences = (batch + 1) / 2 if self.varlen else batch
        if full_sequences * kv_bytes <= _MOST_KV_BYTES:
            return batch
        return 1 << (max(_USUAL_KV_BYTES // kv_bytes, 1).bit_length() - 1)

    @cached_property
    def spec(self) -> Spec:
        values = {each.name: getattr(self, each.name) for each in _COMPILED_IN}
        values |= {each.name: bool(values[each.name]) for each in _COMPILED_IN if each.type is bool}
        values["varlen"] = self.varlen and not self.cache
        return Spec(**values)

    @property
    def cache(self) -> bool:
        return self.page_size is not None or self.kv_dtype is not None

    def value_of(self, name: str) -> Any:
        """A field's value, or that of the field that it follows."""
        value, follows = getattr(self, name), FIELDS[name].follows
        return getattr(self, follows) if value is None and follows else value

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """Of a packed batch's queries and keys. They fall in even steps from the longest, `seq` and `seq_k`.

        A mixed batch starts with its `decodes`, whose keys fall in that way. Each prompt has `seq` queries and keys.
        """
        if self.decodes:
            decodes = [(1, -(-self.seq_k * n // self.decodes)) for n in range(self.decodes, 0, -1)]
            return decodes + [(self.seq, self.seq)] * (self.batch - self.decodes)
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
        """The size of Q and O, and of the keys and values that some query sees."""
        left, _ = self.reach

        def sequence_bytes(seq: int, seq_k: int) -> int:
            kv_bytes = (1 if self.kv_dtype else 2) * min(seq_k, seq + left) * self.kv_heads
            return (self.hd + self.spec.head_size_v) * (2 * seq * self.heads + kv_bytes)

        if self.varlen:
            return sum(sequence_bytes(*each) for each in self.lengths)
        return self.batch * sequence_bytes(self.seq, self.seq_k)

    @property
    def order(self) -> tuple[Any, ...]:
        """A key for sorting problems: by spec, and then by size."""
        compiled_in = tuple(getattr(self.spec, each.name) or 0 for each in _COMPILED_IN if each.name != "kv_dtype")
        compiled_in += (self.kv_dtype or "",)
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
