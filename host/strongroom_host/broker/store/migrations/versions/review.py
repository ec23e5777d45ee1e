"""Requests, proposals and the owners' signatures."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "review"
down_revision = "lifecycle"


def _column(name: str, kind: Any = sa.Text, to: str = "", **options: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, *[sa.ForeignKey(to)] if to else [], nullable=False, **options)


def upgrade() -> None:
    wide = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.create_table(
        "agent_uploads",
        _column("mrenclave", to="agent_versions.mrenclave", primary_key=True),
        _column("sha256"),
    )
    op.create_table(
        "grant_requests",
        _column("seq", wide, primary_key=True),
        _column("id"),
        _column("dataset_id", to="datasets.id", index=True),
        _column("asker_id", to="identities.id", index=True),
        _column("cedar"),
        _column("state"),
        _column("reason"),
        _column("created", sa.DateTime),
        sa.UniqueConstraint("id", "dataset_id"),
    )
    op.create_table(
        "proposals",
        _column("seq", wide, primary_key=True),
        _column("id", unique=True),
        _column("dataset_id", to="datasets.id", index=True),
        _column("proposer_id", to="identities.id"),
        _column("kind"),
        _column("detail", sa.JSON),
        _column("cedar"),
        _column("expires", sa.DateTime),
    )
    op.create_table(
        "proposal_signatures",
        _column("proposal_id", to="proposals.id", primary_key=True),
        _column("identity_id", to="identities.id", primary_key=True),
        _column("digest"),
        _column("certificate"),
        _column("signature", sa.LargeBinary),
    )
    op.create_table(
        "mandates",
        _column("scope", primary_key=True),
        _column("version", sa.Integer, primary_key=True),
        _column("sha256"),
    )
    op.create_table(
        "newcomers",
        _column("dataset_id", to="datasets.id", primary_key=True),
        _column("identity_id", to="identities.id", primary_key=True),
    )
