"""The tables as they are today. `migrations/` makes them, and a test holds the two together."""

from typing import Any

from sqlalchemy import (
    JSON,
    Boolean,
    CheckConstraint,
    Column,
    Float,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    text,
)

from fmhatune_kernels.problem import FIELDS

metadata = MetaData()


class _Window(TypeDecorator[tuple[int, ...]]):
    """A window, stored as it is typed: LEFT,RIGHT."""

    impl, cache_ok = Text, True

    def process_bind_param(self, value: tuple[int, ...] | None, dialect: object) -> str | None:
        return ",".join(map(str, value)) if value else None

    def process_result_value(self, value: str | None, dialect: object) -> tuple[int, ...] | None:
        return tuple(map(int, value.split(","))) if value else None


PROBLEM_COLUMNS = [name for name, declared in FIELDS.items() if not declared.later]
_BY_KIND = {"size": Integer, "head_size": Integer, "choice": Text, "flag": Boolean, "window": _Window, "cap": Float}


def _problem_column(name: str) -> Column[Any]:
    kind: Any = _BY_KIND[FIELDS[name].kind]
    return Column(name, kind, nullable=FIELDS[name].default is None, quote=True)


runs = Table(
    "runs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("started_at", Text, nullable=False),
    *(_problem_column(name) for name in PROBLEM_COLUMNS),
    Column("features", Text),
    *(Column(name, Text, nullable=False) for name in ("arch", "source_hash", "dsl_version", "fmhatune_version")),
    *(Column(name, Text) for name in ("gpu", "driver", "timing", "label", "family", "torch_version", "cudnn_version")),
    Column("seed", Integer, nullable=False),
    Column("long_turns", Boolean),
)

# `Result.rank` as one number. SQLite uses an index on an expression only where a query has the very same one.
RANK_SQL = (
    "CASE WHEN status != 'ok' THEN 1e12 WHEN low_us IS NOT NULL THEN time_us"
    " WHEN time_us IS NOT NULL THEN 1e10 + coalesce(score_us, time_us) ELSE 1e11 - coalesce(estimated_tflops, 0) END"
)

results = Table(
    "results",
    metadata,
    Column("id", Text, primary_key=True),
    Column("run_id", Text, ForeignKey("runs.id"), nullable=False, index=True),
    *(Column(name, Text, nullable=False) for name in ("created_at", "updated_at", "config", "status", "evidence")),
    *(Column(name, Float) for name in ("tflops", "time_us", "score_us", "estimated_tflops", "rel_error")),
    *(Column(name, Float) for name in ("low_us", "high_us", "gain", "gain_low", "gain_high", "joules")),
    Column("tied", Boolean),
    *(Column(name, Integer, nullable=False) for name in ("smem_bytes", "tmem_columns")),
    *(Column(name, Integer) for name in ("registers", "spill_bytes")),
    Column("detail", Text),
    Column("read_gb_per_s", Float),
    CheckConstraint("status IN ('ok', 'wrong', 'crashed', 'timeout', 'build_failed')", name="known_status"),
    CheckConstraint("evidence IN ('measured', 'emulated', 'compiled')", name="known_evidence"),
    CheckConstraint(
        "(status = 'ok' AND evidence = 'measured') OR coalesce(tflops, time_us, score_us, low_us, high_us) IS NULL",
        name="only_checked_on_a_gpu_has_throughput",
    ),
    Index("ix_results_rank", "run_id", text(f"({RANK_SQL})")),
)

peers = Table(
    "peers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("run_id", Text, ForeignKey("runs.id"), nullable=False, index=True),
    *(Column(name, Text, nullable=False) for name in ("name", "status")),
    *(Column(name, Float) for name in ("tflops", "time_us", "rel_error", "speedup", "speedup_low", "speedup_high")),
    Column("detail", Text),
    CheckConstraint("status = 'ok' OR coalesce(tflops, time_us) IS NULL", name="only_checked_has_throughput"),
)

timings = Table(
    "timings",
    metadata,
    Column("id", Text, primary_key=True),
    Column("run_id", Text, ForeignKey("runs.id"), nullable=False),
    Column("race", Text, nullable=False, index=True),
    Column("stage", Text, nullable=False),
    Column("result_id", Text, ForeignKey("results.id"), index=True),
    Column("peer_id", Text, ForeignKey("peers.id")),
    *(Column(name, JSON, nullable=False) for name in ("samples_us", "sm_clock_mhz", "power_w", "throttle_reasons")),
    Column("other_processes", Integer, nullable=False),
    CheckConstraint("(result_id IS NULL) != (peer_id IS NULL)", name="one_contender"),
)

explanations = Table(
    "explanations",
    metadata,
    Column("id", Text, ForeignKey("results.id"), primary_key=True),
    Column("updated_at", Text, nullable=False),
    Column("modelled", JSON, nullable=False),
)
