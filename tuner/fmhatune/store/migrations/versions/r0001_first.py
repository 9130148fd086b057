"""The first schema."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, Boolean, CheckConstraint, Column, Float, ForeignKey, Integer, Text

revision = "0001"
down_revision = None


def _required(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names.split()]


def _optional(kind: Any, names: str) -> list[Column[Any]]:
    return [Column(name, kind) for name in names.split()]


def upgrade() -> None:
    op.create_table(
        "runs",
        Column("id", Text, primary_key=True),
        *_required(Text, "started_at"),
        *_required(Integer, "hd seq seq_k batch heads kv_heads"),
        *_required(Text, "dtype"),
        *_required(Boolean, "causal lse"),
        Column("window", Text, quote=True),
        *_optional(Float, "softcap"),
        *_required(Boolean, "varlen"),
        *_required(Text, "arch source_hash dsl_version fmhatune_version"),
        *_optional(Text, "gpu driver timing label family torch_version cudnn_version"),
        *_required(Integer, "seed"),
    )
    op.create_table(
        "results",
        Column("id", Text, primary_key=True),
        Column("run_id", Text, ForeignKey("runs.id"), nullable=False, index=True),
        *_required(Text, "created_at updated_at config status evidence"),
        *_optional(Float, "tflops time_us score_us estimated_tflops rel_error"),
        *_optional(Float, "low_us high_us gain gain_low gain_high joules"),
        *_optional(Boolean, "tied"),
        *_required(Integer, "smem_bytes tmem_columns"),
        *_optional(Integer, "registers spill_bytes"),
        *_optional(Text, "detail"),
        CheckConstraint("status IN ('ok', 'wrong', 'crashed', 'timeout', 'build_failed')", name="known_status"),
        CheckConstraint("evidence IN ('measured', 'emulated', 'compiled')", name="known_evidence"),
        CheckConstraint(
            "(status = 'ok' AND evidence = 'measured') OR coalesce(tflops, time_us, score_us, low_us, high_us) IS NULL",
            name="only_checked_on_a_gpu_has_throughput",
        ),
    )
    op.create_table(
        "peers",
        Column("id", Text, primary_key=True),
        Column("run_id", Text, ForeignKey("runs.id"), nullable=False, index=True),
        *_required(Text, "name status"),
        *_optional(Float, "tflops time_us rel_error speedup speedup_low speedup_high"),
        *_optional(Text, "detail"),
        CheckConstraint("status = 'ok' OR coalesce(tflops, time_us) IS NULL", name="only_checked_has_throughput"),
    )
    op.create_table(
        "timings",
        Column("id", Text, primary_key=True),
        Column("run_id", Text, ForeignKey("runs.id"), nullable=False),
        Column("race", Text, nullable=False, index=True),
        *_required(Text, "stage"),
        Column("result_id", Text, ForeignKey("results.id"), index=True),
        Column("peer_id", Text, ForeignKey("peers.id")),
        *_required(JSON, "samples_us sm_clock_mhz power_w throttle_reasons"),
        *_required(Integer, "other_processes"),
        CheckConstraint("(result_id IS NULL) != (peer_id IS NULL)", name="one_contender"),
    )
