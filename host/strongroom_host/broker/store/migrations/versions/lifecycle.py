"""Destruction, and what a restore holds back."""

import sqlalchemy as sa
from alembic import op

revision = "lifecycle"
down_revision = "keys"


def upgrade() -> None:
    op.create_table(
        "erasures",
        sa.Column("dataset_id", sa.Text(), sa.ForeignKey("datasets.id"), primary_key=True),
        sa.Column("blobs", sa.JSON(), nullable=False),
    )
    op.create_table(
        "erased_runs",
        sa.Column("run_id", sa.Text(), sa.ForeignKey("runs.id"), primary_key=True),
        sa.Column(
            "dataset_id", sa.Text(), sa.ForeignKey("datasets.id"), primary_key=True, index=True
        ),
    )
    op.create_table(
        "holds",
        sa.Column("scope", sa.Text(), primary_key=True),
        sa.Column("backed_up", sa.DateTime(), nullable=False),
        sa.Column("restored", sa.DateTime(), nullable=False),
    )
    op.create_table(
        "confirmations",
        sa.Column("scope", sa.Text(), sa.ForeignKey("holds.scope"), primary_key=True),
        sa.Column("identity_id", sa.Text(), sa.ForeignKey("identities.id"), primary_key=True),
        sa.Column("digest", sa.Text(), nullable=False),
    )
