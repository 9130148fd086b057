"""How a prefill kernel's work is cut up and dealt, as plain data and arithmetic. The estimate evaluates it too."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from fmhatune_kernels.device.tile_order import PYTHON_OPS, IntegerOps
from fmhatune_kernels.family import GENERATOR, Knob
from fmhatune_kernels.problem import Spec
from fmhatune_kernels.signature import Argument, Signature

NAME = "prefill"
FEATURES = frozenset({"window", "softcap", "varlen", "sinks", "hd_v", "cache"})
SHORT_ROWS = 64
MOST_SPLITS = 64
LONG_SPLITS = 32  # the most that are tried for a long sequence: one for each lane of the planner
LEAST_SPLIT_KEYS = 512
SHORT_ITEMS_PER_CTA = 4  # The more there are, the closer together the CTAs end, and the more there is to combine.
PARTIAL_TILES_PER_CTA = 4  # of room in the workspace
# What an item costs beside its steps, in keys: its change of work tile, and if it is split, its way through memory.
_ITEM_KEYS, _SPLIT_KEYS = 64, 256

WORK_SLOTS = 4  # work items that a CTA holds in shared memory
WORK_WORDS = 13
WORK_RING_BYTES = WORK_SLOTS * (4 * WORK_WORDS + 16) + 16  # with their mbarriers, and one that asks for the next
ENTRY_WORDS = 12
HEADER_WORDS = 8

GENERATOR_KNOB = Knob(GENERATOR, (NAME,), "Packs a KV group's heads into a tile, splits keys, and deals work by length")
DEALING_KNOBS = (
    Knob("splits", (0, 1, 2, 8), "Splits of each sequence's keys. With 0 the lengths on the device decide", fine=True),
    Knob("decode_percent", (25, 38, 50), "Share of the CTAs that take short sequences before long ones", fine=True),
)
DEALING_DEFAULTS = {"splits": 0, "decode_percent": 38}


@dataclass(frozen=True)
class Dealing:
    """The sizes and choices by which one variant's work is dealt."""

    spec: Spec
    tile_m: int
    tile_n: int
    splits: int
    decode_percent: int

    @property
    def combines(self) -> bool:
        return self.splits != 1

    @property
    def partial_rows_per_cta(self) -> int:
        return PARTIAL_TILES_PER_CTA * self.tile_m if self.combines else 1

    @property
    def workspace(self) -> Signature:
        """A cache's launch may name no count of sequences, but it has no more with a query than it has queries."""
        entries = ("batch", "seq") if self.spec.cache else ("starts",) if self.spec.varlen else ("batch",)
        rows = ("sm_count", self.partial_rows_per_cta)
        return (
            Argument("plan_header", "workspace", "int32", (HEADER_WORDS,)),
            Argument("plan_entries", "workspace", "int32", (*entries, ENTRY_WORDS)),
            Argument("partial_o", "workspace", "float32", (*rows, self.spec.head_size_v), aligned=True),
            Argument("partial_stats", "workspace", "float32", (*rows, 2)),
        )

    def short_split_steps(self, load: "Load", ctas: Any) -> Any:
        """The most steps of a short sequence's item, before it is held to `least_split_steps`."""
        return load.all_steps / (ctas * SHORT_ITEMS_PER_CTA)

    @property
    def least_split_steps(self) -> int:
        return -(-LEAST_SPLIT_KEYS // self.tile_n)

    def launch_steps(self, load: "Load", splits: Any, ctas: Any, ops: IntegerOps = PYTHON_OPS) -> Any:
        """About how many steps the launch lasts if its longest work tile has so many `splits`.

        It lasts as long as its longest item, as an even share of all steps, and as its rounds of the shortest item.
        """
        rounds = ops.unsigned_divide(load.long_tiles * splits + ctas - 1, ctas)
        bound = ops.maximum(ops.maximum(load.longest, rounds * load.shortest) / splits, load.all_steps / ctas)
        return bound + rounds * ops.select(splits > 1, _SPLIT_KEYS, _ITEM_KEYS) / self.tile_n

    def has_room(self, load: "Load", splits: Any, ctas: Any) -> Any:
        """Whether that many splits of the longest work tile leave room in the workspace for short sequences too."""
        return load.long_steps * splits <= load.longest * ctas * (PARTIAL_TILES_PER_CTA - 1)


class Load(NamedTuple):
    """The work of a launch before it is split, in steps. `longest` and `shortest` are work tiles of long sequences."""

    all_steps: Any
    long_steps: Any
    long_tiles: Any
    longest: Any
    shortest: Any
