"""Master keys, and the secrets that live in Vault."""

import sqlalchemy as sa
from alembic import op

revision = "custody"
down_revision = "review"


def upgrade() -> None:
    op.create_table(
        "master_keys",
        sa.Column("version", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("custody", sa.Text(), nullable=False),
        sa.Column("custody_key", sa.Text(), nullable=False),
        sa.Column("protected", sa.LargeBinary()),
        sa.Column("created", sa.DateTime(), nullable=False),
        sa.Column("rewrapped", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "secret_references",
        sa.Column("secret_id", sa.Text(), sa.ForeignKey("secrets.id"), primary_key=True),
        sa.Column("path", sa.Text(), nullable=False),
        sa.Column("field", sa.Text(), nullable=False),
    )
