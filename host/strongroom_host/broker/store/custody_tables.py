"""Master keys, and the secrets that live in Vault."""

from sqlalchemy import BigInteger, Integer, LargeBinary, Table

from strongroom_host.broker.store.columns import Time, column, metadata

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

secret_references = Table(
    "secret_references",
    metadata,
    column("secret_id", to="secrets.id", primary_key=True),
    column("path"),  # under the prefix that broker.toml gives. It begins with the owner's id
    column("field"),
)
