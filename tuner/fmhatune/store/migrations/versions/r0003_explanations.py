"""A place for what the timing model says of a result."""

from alembic import op
from sqlalchemy import JSON, Column, ForeignKey, Text

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "explanations",
        Column("id", Text, ForeignKey("results.id"), primary_key=True),
        Column("updated_at", Text, nullable=False),
        Column("modelled", JSON, nullable=False),
    )
