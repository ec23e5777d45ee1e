"""Lets runs be found by when they were created."""

from alembic import op

revision = "run_times"
down_revision = "authority"


def upgrade() -> None:
    op.create_index("ix_runs_by_time", "runs", ["created", "seq"])
