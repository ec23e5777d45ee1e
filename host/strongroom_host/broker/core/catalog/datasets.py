"""Datasets, their owners, and finding their versions."""

import re

from strongroom_attestation.log.fold import Ownership
from strongroom_attestation.policy.question import Input
from strongroom_host.broker.core import paging
from strongroom_host.broker.core.catalog import blocks, identities, names, pseudonyms, withdrawals
from strongroom_host.broker.core.records.catalog import Dataset, DatasetVersion
from strongroom_host.broker.core.transaction import (
    Transaction,
    lost,
    new_id,
    require_room,
    timestamp,
)
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.v1 import dataset_pb2 as pb
from strongroom_wire.age.keys import Identity

MAX_DATASETS = 100_000  # per creator
_KIND = names.Kind.DATASET


def named(tx: Transaction, name: str) -> Dataset:
    """The dataset with this id or current name. To use its data, call `named_unambiguously`."""
    if dataset := tx.find(Dataset, name) or tx.find_by(Dataset, name=name):
        return dataset
    raise names.unknown(tx, Dataset, "dataset", name)


def named_unambiguously(tx: Transaction, name: str) -> Dataset:
    """The dataset that the actor wants to read, write or request.

    If another dataset once had this name, only an owner who created or adopted the new dataset may
    use the name. Everyone else must give the id.
    """
    dataset = named(tx, name)
    if name == dataset.id or not names.is_reused(tx, _KIND, name):
        return dataset
    ownership = tx.get(Ownership, dataset.id)
    if tx.actor.id in ownership.owners and tx.actor.id not in ownership.newcomers:
        return dataset
    hint = (
        f"Ask the owner you expect for the dataset's id, which `strongroom dataset show {name}` "
        f"prints. Give that id instead of the name, as in --input {name}=ID."
    )
    raise names.reused(_KIND, name, hint)


def owned(tx: Transaction, name: str) -> Dataset:
    if tx.actor.id not in (owners := owners_of(tx, (dataset := named(tx, name)).id)):
        whom = " and ".join(identities.name_of(tx, owner) for owner in owners)
        raise StrongroomError(Code.ACCESS_REFUSED, f"The dataset '{name}' belongs to {whom}.")
    return dataset


def owners_of(tx: Transaction, scope: str) -> list[str]:
    """The ids of a dataset's owners. Empty for a secret or the operator."""
    return sorted(ownership.owners) if (ownership := tx.find(Ownership, scope)) else []


def quorum_of(tx: Transaction, scope: str) -> int:
    return ownership.quorum if (ownership := tx.find(Ownership, scope)) else 1


def owned_by(tx: Transaction, identity_id: str) -> list[str]:
    return [ownership.id for ownership in tx.where(Ownership, owners=identity_id)]


def resolve(tx: Transaction, reference: str) -> Input:
    """The version that the actor wants to use. Raises if it is destroyed, withdrawn or closed."""
    blocks.require_intact(tx, named_unambiguously(tx, reference.partition("@")[0]).id)
    blocks.require_open(tx, exact(tx, which := look_up(tx, reference)))
    return which


def look_up(tx: Transaction, reference: str) -> Input:
    """Finds NAME@NUMBER, or for NAME alone the newest version that is not withdrawn.

    An id can replace the name.
    """
    name, pinned, number = reference.partition("@")
    latest = latest_number(dataset := named(tx, name))
    if pinned and not re.fullmatch("[1-9][0-9]{0,8}", number):
        message = f"{quoted(number)} is not a version number."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, f"Write it like {name}@2.")
    if not 0 < int(number or latest) <= latest:
        message = f"The dataset '{name}' has no version {number or 'yet'}."
        raise StrongroomError(Code.NOT_FOUND, message, f"See `strongroom dataset show {name}`.")
    if not (meant := int(number or withdrawals.newest_unwithdrawn(tx, dataset))):
        message = f"Every version of '{name}' was withdrawn."
        raise StrongroomError(Code.WITHDRAWN, message, "Ask its owner to add a new version.")
    return Input(dataset.id, dataset.name, meant)


def latest_number(dataset: Dataset) -> int:
    """The highest version number, even if that version is withdrawn. 0 if there is none."""
    return dataset.latest.number if dataset.latest else 0


def current(tx: Transaction, dataset: Dataset) -> DatasetVersion | None:
    """The newest version that is not withdrawn, which is what NAME alone refers to."""
    number = withdrawals.newest_unwithdrawn(tx, dataset)
    return exact(tx, Input(dataset.id, dataset.name, number)) if number else None


def exact(tx: Transaction, which: Input) -> DatasetVersion:
    latest = tx.get(Dataset, which.dataset_id).latest
    if latest and latest.number == which.version:
        return latest
    if version := tx.recall(DatasetVersion, which.dataset_id, which.version):
        return version
    raise lost(f"the record of {which.dataset}@{which.version}")


def readable(tx: Transaction, which: Input) -> DatasetVersion:
    """The version, if it may still be read. Call this before unwrapping its keys."""
    blocks.require_intact(tx, which.dataset_id)
    blocks.require_open(tx, version := exact(tx, which))
    return version


def uploaded(version: DatasetVersion, what: str) -> DatasetVersion:
    """Raises if a run wrote the version, because the owners of its inputs also govern it."""
    if version.run_id:
        message = (
            f"Version {version.number} was written by {version.run_id}, so it cannot be {what}."
        )
        hint = (
            "The policies of that run's inputs still govern it. Read it with an agent, or with "
            "`strongroom dataset get`."
        )
        raise StrongroomError(Code.ACCESS_REFUSED, message, hint)
    return version


def create_dataset(tx: Transaction, request: pb.CreateDatasetRequest) -> pb.CreateDatasetResponse:
    name = limits.check_name(request.name, "dataset")
    if request.key_type not in pb.KeyType.values():
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            f"The key type {request.key_type} is not known.",
            f"Use one of {', '.join(pb.KeyType.keys())}.",
        )
    if tx.find_by(Dataset, name=name) or tx.find(Dataset, name):
        raise StrongroomError(Code.ALREADY_EXISTS, f"There is already a dataset named '{name}'.")
    require_room(tx.count(Dataset, creator_id=tx.actor.id), MAX_DATASETS, "datasets")
    key = Identity.generate(post_quantum=request.key_type != pb.KEY_TYPE_X25519)
    dataset = Dataset(
        id=new_id("ds"),
        seq=tx.next_number("dataset"),
        name=name,
        creator_id=tx.actor.id,
        recipient=key.recipient().encode(),
        created=tx.now,
        backups_before=tx.last_number("backup"),
    )
    names.record(tx, _KIND, name, dataset.id)
    tx.keep(tx.put(dataset).place, key.encode().encode())
    tx.log("dataset.created", dataset=dataset.id, name=name)
    return pb.CreateDatasetResponse(dataset=describe(tx, dataset.id))


def another_key(dataset: Dataset) -> Identity:
    """A new key of the same type as the dataset's key."""
    return Identity.generate(post_quantum=dataset.recipient.startswith("age1pq1"))


def replace_key(tx: Transaction, dataset: Dataset) -> None:
    """Gives the dataset a new key for later uploads.

    Existing versions stay readable, because each file is read with its own key.
    """
    key = another_key(dataset)
    tx.discard(dataset.place)
    changed = tx.update(dataset, recipient=key.recipient().encode(), key_nonce=new_id("key"))
    tx.keep(changed.place, key.encode().encode())


def get_dataset(tx: Transaction, request: pb.GetDatasetRequest) -> pb.GetDatasetResponse:
    return pb.GetDatasetResponse(dataset=describe(tx, named(tx, request.name).id))


def list_datasets(tx: Transaction, request: pb.ListDatasetsRequest) -> pb.ListDatasetsResponse:
    wanted = request.search.casefold()

    def matches(dataset: Dataset) -> bool:
        owners = (identities.name_of(tx, owner) for owner in owners_of(tx, dataset.id))
        in_a_name = wanted in dataset.name or any(wanted in owner for owner in owners)
        return in_a_name or wanted == dataset.id

    found, token = paging.page(filter(matches if wanted else None, tx.values(Dataset)), request)
    messages = [describe(tx, dataset.id) for dataset in found]
    return pb.ListDatasetsResponse(datasets=messages, next_page_token=token)


def describe(tx: Transaction, dataset_id: str) -> pb.Dataset:
    dataset = tx.get(Dataset, dataset_id)
    hidden, latest = pseudonyms.in_force(tx, dataset), current(tx, dataset)
    return pb.Dataset(
        id=dataset.id,
        name=dataset.name,
        owners=sorted(identities.name_of(tx, owner) for owner in owners_of(tx, dataset.id)),
        quorum=quorum_of(tx, dataset.id),
        keep_until=timestamp(dataset.keep_until),
        destroy_after=timestamp(dataset.destroy_after),
        destroy_time=timestamp(dataset.destroyed),
        keep_derived=dataset.keep_derived,
        recipient=dataset.recipient,
        create_time=timestamp(dataset.created),
        latest=describe_version(tx, latest) if latest else None,
        pseudonyms=pseudonyms.message(hidden) if hidden else None,
    )


def describe_version(tx: Transaction, version: DatasetVersion) -> pb.DatasetVersion:
    withdrawn = withdrawals.of(tx, version.dataset_id, version.number)
    closed = withdrawals.that_closes_version(tx, version)
    message = pb.DatasetVersion(
        number=version.number,
        create_time=timestamp(version.created),
        run_id=version.run_id,
        erase_time=timestamp(blocks.erasure_of(tx, version)),
        withdraw_time=timestamp(withdrawn.time if withdrawn else None),
        close_time=timestamp(closed.time if closed else None),
    )
    # Every role sees these sizes, and an agent could leak data by choosing them.
    if not version.run_id:
        message.folder, message.file_count = version.folder, version.file_count
        message.size_bytes = version.size
    return message
