"""Sessions, and the bounds of warm pools."""

import sqlalchemy as sa
from alembic import op

revision = "warm"
down_revision = "custody"


def upgrade() -> None:
    op.create_table(
        "sessions",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("id", sa.Text(), nullable=False, unique=True),
        sa.Column(
            "caller_id", sa.Text(), sa.ForeignKey("identities.id"), nullable=False, index=True
        ),
        sa.Column(
            "mrenclave", sa.Text(), sa.ForeignKey("agent_versions.mrenclave"), nullable=False
        ),
        sa.Column("inputs", sa.JSON(), nullable=False),
        sa.Column("created", sa.DateTime(), nullable=False),
        sa.Column("expires", sa.DateTime(), nullable=False),
        sa.Column("ended", sa.DateTime(), index=True),
        sa.Column("error", sa.JSON()),
    )
    op.create_table(
        "pools",
        sa.Column("agent_id", sa.Text(), sa.ForeignKey("agents.id"), primary_key=True),
        sa.Column("floor", sa.Integer(), nullable=False),
        sa.Column("ceiling", sa.Integer(), nullable=False),
    )
