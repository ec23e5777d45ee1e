"""The tables of destruction, and of what a restore holds back."""

from sqlalchemy import JSON, Table

from strongroom_host.broker.store.columns import Time, column, metadata

# Destroyed datasets of which the broker's files may still hold some bytes.
erasures = Table(
    "erasures",
    metadata,
    column("dataset_id", to="datasets.id", primary_key=True),
    column("blobs", JSON),
)

erased_runs = Table(
    "erased_runs",
    metadata,
    column("run_id", to="runs.id", primary_key=True),
    column("dataset_id", to="datasets.id", primary_key=True, index=True),
)

holds = Table(
    "holds",
    metadata,
    column("scope", primary_key=True),  # a dataset's id, a secret's, or "operator"
    column("backed_up", Time),
    column("restored", Time),
)

confirmations = Table(
    "confirmations",
    metadata,
    column("scope", to="holds.scope", primary_key=True),
    column("identity_id", to="identities.id", primary_key=True),
    column("digest"),  # of what was shown
)
