"""A mark on the runs whose finals had long turns, which keeps older studies apart, and an index of each run's best."""

from alembic import op
from sqlalchemy import Boolean, Column, text

revision = "0004"
down_revision = "0003"

_RANK = (
    "CASE WHEN status != 'ok' THEN 1e12 WHEN low_us IS NOT NULL THEN time_us"
    " WHEN time_us IS NOT NULL THEN 1e10 + coalesce(score_us, time_us) ELSE 1e11 - coalesce(estimated_tflops, 0) END"
)


def upgrade() -> None:
    op.add_column("runs", Column("long_turns", Boolean))
    op.create_index("ix_results_rank", "results", ["run_id", text(f"({_RANK})")])
