"""A place for what the timing model says of a result, and for the read bandwidth of its card."""

from alembic import op
from sqlalchemy import JSON, Column, Float, ForeignKey, Text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("results", Column("read_gb_per_s", Float))
    op.create_table(
        "explanations",
        Column("id", Text, ForeignKey("results.id"), primary_key=True),
        Column("updated_at", Text, nullable=False),
        Column("modelled", JSON, nullable=False),
    )
