"""Names that have stood for more than one thing.

Revoking an identity, destroying a dataset, or removing a secret or a destination frees its name,
and whoever takes it next may be someone else. People and programs would go on using that name as
before. So a name that has changed its meaning is no longer enough, and an id must be given.
"""

import re
from enum import StrEnum

from strongroom_attestation.log.fold import Identity
from strongroom_host.broker.core.records import Agent, Dataset, Name, StoredDestination
from strongroom_host.broker.core.transaction import Transaction, not_found
from strongroom_proto.errors import Code, StrongroomError

_SUGGESTED_AMONG = 1000  # among more, the search for a like name would hold up other callers


class Kind(StrEnum):
    """With what a name of that kind stands for."""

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
    """Called whenever a name is given."""
    if is_id(kind, name):
        message = f"'{name}' has the form of an id, so it cannot be the name of a new {kind}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Choose another name.")
    known = tx.find(Name, kind.value, name) or Name(kind.value, name, ())
    if meaning not in known.meanings and len(known.meanings) < 2:  # a third would tell nothing
        tx.put(known.replace(meanings=(*known.meanings, meaning)))


def is_reused(tx: Transaction, kind: Kind, name: str) -> bool:
    return bool((known := tx.find(Name, kind.value, name)) and len(known.meanings) > 1)


def identities_called(tx: Transaction, name: str) -> list[str]:
    """The ids of all who have or had that name, revoked or not. An id stands for itself."""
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
