"""Tracks names that have been reused.

Revoking an identity, destroying a dataset, or removing a secret or a destination frees its name,
and someone else may take it. People and programs would keep using the name without noticing. So a
reused name is no longer accepted alone, and an id must be given.
"""

import re
from enum import StrEnum

from strongroom_attestation.log.fold import Identity
from strongroom_host.broker.core.records.catalog import Agent, Dataset, Name, StoredDestination
from strongroom_host.broker.core.transaction import Transaction, not_found
from strongroom_proto.errors import Code, StrongroomError

_SUGGESTED_AMONG = 1000  # with more names, searching for a similar one would delay other callers


class Kind(StrEnum):
    """The kinds of name. Each comment says what must change for a name to count as reused."""

    IDENTITY = "identity"  # its id, or a company's subject
    DATASET = "dataset"  # its id
    SECRET = "secret"  # noqa: S105  # its owner, who could as well replace the value
    DESTINATION = "destination"  # its URL, or on a sealed broker its id


_ID_PREFIXES = {
    Kind.IDENTITY: "id",
    Kind.DATASET: "ds",
    Kind.SECRET: "secret",
    Kind.DESTINATION: "dest",
}


def is_id(kind: Kind, reference: str) -> bool:
    return bool(re.fullmatch(_ID_PREFIXES[kind] + "-[0-9a-f]{20}", reference))


def record(tx: Transaction, kind: Kind, name: str, meaning: str) -> None:
    """Records what a name refers to. Call it whenever a name is assigned."""
    if is_id(kind, name):
        message = f"'{name}' has the form of an id, so it cannot be the name of a new {kind}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Choose another name.")
    known = tx.find(Name, kind.value, name) or Name(kind.value, name, ())
    if meaning not in known.meanings and len(known.meanings) < 2:  # two already prove reuse
        tx.put(known.replace(meanings=(*known.meanings, meaning)))


def is_reused(tx: Transaction, kind: Kind, name: str) -> bool:
    return bool((known := tx.find(Name, kind.value, name)) and len(known.meanings) > 1)


def identities_called(tx: Transaction, name: str) -> list[str]:
    """The ids of all identities with this name or id, including revoked ones."""
    people = [*tx.where(Identity, names=name), *filter(None, [tx.find(Identity, name)])]
    return [person.id for person in people if name in (person.name, person.id)]


def unknown(
    tx: Transaction, kind: type[Agent | Dataset | StoredDestination], noun: str, name: str
) -> StrongroomError:
    known = tx.values(kind) if tx.count(kind) <= _SUGGESTED_AMONG else ()
    return not_found(noun, name, (record.name for record in known))


def reused(kind: Kind, name: str, hint: str) -> StrongroomError:
    message = (
        f"The name '{name}' once belonged to another {kind}, so it may not be the one that you "
        "mean."
    )
    return StrongroomError(Code.INVALID_ARGUMENT, message, hint)
