"""What is to be computed, as plain data."""

from dataclasses import asdict, dataclass
from typing import Any

HEAD_SIZES = (64, 128, 256)
DTYPES = ("bf16", "fp16")
# Kernels index rows and tiles with signed 32-bit integers, and add offsets to them.
MAX_LENGTH = 2**30
MAX_ROWS = 2**36


@dataclass(frozen=True)
class Spec:
    """The part of a problem that is compiled in. The rest is given at launch."""

    hd: int
    dtype: str
    causal: bool


@dataclass(frozen=True)
class Problem:
    """Forward attention of (batch, seq, heads, hd) queries over (batch, seq_k, kv_heads, hd) keys and values."""

    hd: int
    seq: int
    seq_k: int
    batch: int
    heads: int
    kv_heads: int
    dtype: str = "bf16"
    causal: bool = False
    lse: bool = False

    def __post_init__(self) -> None:
        if self.hd not in HEAD_SIZES:
            raise ValueError(f"hd {self.hd} is not supported: use {', '.join(map(str, HEAD_SIZES))}")
        for name in ("seq", "seq_k", "batch", "heads", "kv_heads"):
            if not 1 <= getattr(self, name) <= MAX_LENGTH:
                raise ValueError(f"{name} must be between 1 and {MAX_LENGTH}, not {getattr(self, name)}")
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype {self.dtype!r} is not supported: use {' or '.join(DTYPES)}")
        if self.batch * self.heads * max(self.seq, 64) > MAX_ROWS:
            raise ValueError(f"the shape is too large: batch x heads x seq must not pass {MAX_ROWS}")

    @classmethod
    def of(
        cls,
        hd: int,
        seq: int,
        seq_k: int | None = None,
        batch: int | None = None,
        heads: int | None = None,
        kv_heads: int | None = None,
        dtype: str = "bf16",
        causal: bool = False,
        lse: bool = False,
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
            dtype=dtype,
            causal=causal,
            lse=lse,
        )

    @property
    def spec(self) -> Spec:
        return Spec(self.hd, self.dtype, self.causal)

    @property
    def pairs(self) -> int:
        """The unmasked query-key pairs of one head. The causal mask aligns to the bottom right."""
        if not self.causal:
            return self.seq * self.seq_k
        rows = min(self.seq, self.seq_k)
        return rows * self.seq_k - rows * (rows - 1) // 2

    @property
    def flops(self) -> int:
        return 4 * self.hd * self.pairs * self.heads * self.batch

    @property
    def tensor_bytes(self) -> int:
        """The size of Q, K, V and O together."""
        return 4 * self.hd * self.batch * (self.seq * self.heads + self.seq_k * self.kv_heads)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return " ".join(f"{name}={str(value).lower()}" for name, value in asdict(self).items())
