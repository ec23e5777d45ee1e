"""Rotations, and company identities."""

import sqlalchemy as sa
from alembic import op

revision = "keys"
down_revision = "1"


def upgrade() -> None:
    op.create_table(
        "rotations",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("old", sa.Text(), nullable=False),
        sa.Column("proof", sa.Text(), nullable=False),
        sa.Column("time", sa.DateTime(), nullable=False),
        sa.Column("retired", sa.Boolean(), nullable=False),
    )
    op.create_table(
        "old_certificates",
        sa.Column("sha256", sa.Text(), primary_key=True),
        sa.ForeignKeyConstraint(["sha256"], ["certificates.sha256"], ondelete="CASCADE"),
    )
    op.create_table(
        "company_subjects",
        sa.Column("company", sa.Text(), primary_key=True),
        sa.Column("subject", sa.Text(), primary_key=True),
        sa.Column("identity_id", sa.Text(), sa.ForeignKey("identities.id"), nullable=False),
        sa.UniqueConstraint("identity_id"),
    )
