"""Every table. No decision believes one: the comment on each says why it need not.

A change to one needs a migration.
"""

from sqlalchemy import BigInteger, Boolean, Index, Integer, LargeBinary, Table

from strongroom_host.broker.store.columns import Time, column, metadata, number

# The journal, which `journal` seals and checks. The authority is what its batches add up to.

log_head = Table(
    "log_head", metadata, number("id", primary_key=True), column("sealed", LargeBinary)
)
log_batches = Table(
    "log_batches", metadata, number("number", primary_key=True), column("sealed", LargeBinary)
)
log_snapshot = Table(
    "log_snapshot", metadata, number("number", primary_key=True), column("sealed", LargeBinary)
)
archive = Table(
    "archive", metadata, column("name", primary_key=True), column("sealed", LargeBinary)
)

# The log. The authority has its root, which is all that a broker signs, and clients check the rest.

log = Table(
    "log",
    metadata,
    number("seq", primary_key=True),
    column("kind"),
    column("time", Time, index=True),
    column("receipt", nullable=True, index=True),
    column("entry"),  # the leaf. The other columns, and the tags, are only for finding it
)
log_tags = Table(
    "log_tags",
    metadata,
    column("seq", BigInteger, primary_key=True),
    column("tag", primary_key=True),
    sqlite_with_rowid=False,
)
log_nodes = Table(
    "log_nodes", metadata, number("position", primary_key=True), column("hash", LargeBinary)
)
# Policies, schemas and collateral, which entries cite by SHA-256.
cited = Table("cited", metadata, column("sha256", primary_key=True), column("content"))

# What is wrapped. A value opens only in the place that a record names, or is under its digest.

# One row, or two during a rotation.
master_keys = Table(
    "master_keys",
    metadata,
    column("version", Integer, primary_key=True, autoincrement=False),
    column("custody"),
    column("custody_key"),
    column("protected", LargeBinary, nullable=True),  # null once nothing is wrapped under it
    column("created", Time),
    column("rewrapped", BigInteger),  # how many values a rotation has brought under it
)
# The first has keys and secrets, and the second what runs left.
wrapped_keys, run_contents = (
    Table(
        name,
        metadata,
        column("owner", primary_key=True),
        column("name", primary_key=True),
        column("wrapped", LargeBinary),
    )
    for name in ("wrapped_keys", "run_contents")
)
segments = Table(
    "segments",
    metadata,
    column("dataset_id", primary_key=True),
    column("version", Integer, primary_key=True),
    column("path", primary_key=True),
    column("part", Integer, primary_key=True),
    column("blob", index=True),
    column("offset", Integer),
    column("size", BigInteger),
    column("wrapped_secrets", LargeBinary),
)

# Indexes. They say where to look, and the record that is found there says who may see it.

runs = Table(
    "runs",
    metadata,
    number("seq", primary_key=True),
    column("id"),
    column("caller_id"),
    column("mrenclave"),
    column("session_id"),
    column("parent_id"),
    column("created", Time),
    column("state", Integer),
    column("cohort", index=True),
    column("collected", Boolean),  # what it left has been deleted
    Index("ix_runs_to_collect", "collected", "seq"),
    Index("ix_runs_by_caller", "caller_id", "seq"),
    Index("ix_runs_by_time", "created", "seq"),
)
run_datasets = Table(
    "run_datasets",
    metadata,
    column("dataset_id", primary_key=True),
    column("seq", BigInteger, primary_key=True),
    sqlite_with_rowid=False,
)
sessions = Table(
    "sessions",
    metadata,
    number("seq", primary_key=True),
    column("id"),
    column("caller_id", index=True),
    column("mrenclave"),
)
agent_packages = Table(
    "agent_packages",
    metadata,
    column("package", primary_key=True),
    column("mrenclave", primary_key=True),
    column("package_version", primary_key=True),
)

# Housekeeping. A wrong row here can waste space, or stop work, and nothing else.

image_charges = Table(
    "image_charges",
    metadata,
    column("identity_id", primary_key=True),
    column("sha256", primary_key=True),
    column("size", BigInteger),
    column("until", Time, nullable=True),  # null once a version of an agent has the file
)
# Blobs to delete, unless a segment names them.
discarded_blobs = Table("discarded_blobs", metadata, column("sha256", primary_key=True))
# Blobs that are, or may at any moment be, gone from the bucket.
dropped_blobs = Table(
    "dropped_blobs", metadata, column("sha256", primary_key=True), column("time", Time, index=True)
)
# How each broker of a cluster is. The authority says which brokers there are.
brokers = Table(
    "brokers",
    metadata,
    column("id", primary_key=True),
    column("beats", BigInteger),
    column("room", BigInteger, nullable=True),  # for runs. Null if it can take none at all
    column("workers", LargeBinary),  # the API's own messages
    column("pools", LargeBinary),
)
