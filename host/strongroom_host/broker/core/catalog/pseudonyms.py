"""Which columns a dataset hides, and under which key. The first upload fixes both permanently.

The broker cannot tell a token from a name. It can only refuse an upload that does not declare those
columns and that key, which catches a forgotten option or an older client.

Each upload includes a table from tokens to values. The table is stored as segments of the dataset,
so it is backed up, moved, rewrapped and erased with the rest. Those segments have a `version` that
no real version has, and their own digest, so code that reads a version never finds them.
"""

from collections.abc import Sequence

from strongroom_attestation.policy.question import Input
from strongroom_host.broker.core.catalog import proposals
from strongroom_host.broker.core.records.catalog import Dataset, Pseudonyms, Segment, Upload
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto import pseudonyms as formats
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import dataset_pb2 as pb

TABLES = -(1 << 31)  # a version's table is stored under the `version` TABLES + its number


def version_of(stored: int) -> int:
    """The version that a stored segment belongs to, whether it is part of a file or a table."""
    return stored - TABLES if stored < TABLES // 2 else stored


def of_header(header: pb.CreateDatasetVersionRequest.Header) -> Pseudonyms | None:
    if not header.HasField("pseudonyms"):
        return None
    formats.check(given := header.pseudonyms)
    columns = dict(sorted(given.columns.items()))
    return Pseudonyms(columns, tuple(sorted(given.dropped)), given.key_id)


def message(pseudonyms: Pseudonyms) -> pb.Pseudonyms:
    return pb.Pseudonyms(
        columns=pseudonyms.columns, dropped=pseudonyms.dropped, key_id=pseudonyms.key_id
    )


def in_force(tx: Transaction, dataset: Dataset) -> Pseudonyms | None:
    """The pseudonym settings that uploads must use.

    With a quorum, they are fixed when the first upload is approved. Until then, a pending upload's
    settings apply.
    """
    if dataset.pseudonyms or dataset.latest:
        return dataset.pseudonyms
    pending = [proposal.pseudonyms for proposal in proposals.of_dataset(tx, dataset.id)]
    pending += [upload.pseudonyms for upload in tx.where(Upload, dataset_id=dataset.id)]
    return next(filter(None, pending), None)


def require_same(tx: Transaction, dataset: Dataset, given: Pseudonyms | None) -> None:
    if not (fixed := in_force(tx, dataset)):
        if given and dataset.latest:
            raise formats.has_plain_versions(dataset.name)
        return
    formats.require_same_columns(
        dataset.name, message(fixed), message(given) if given else pb.Pseudonyms()
    )
    if given != fixed:
        raise StrongroomError(
            Code.WRONG_KEY,
            f"The tokens of '{dataset.name}' are made with the key {fixed.key_id}, and this "
            "upload's are not.",
            "Give that key with --pseudonym-key.",
        )


def fix(tx: Transaction, dataset_id: str, given: Pseudonyms | None) -> None:
    """Fixes the dataset's pseudonym settings, if it has none yet.

    The calling code must have called `require_same`, and checked that enough owners agree.
    """
    if given and not (dataset := tx.get(Dataset, dataset_id)).pseudonyms:
        tx.update(dataset, pseudonyms=given)
        facts = {"columns": given.columns, "dropped": given.dropped, "key_id": given.key_id}
        tx.log("pseudonyms.fixed", dataset=dataset_id, **facts)


def require_writable(tx: Transaction, dataset: Dataset) -> None:
    """Raises if the dataset is pseudonymised.

    A run may not write to such a dataset: it has no pseudonym key, and may have read real names
    elsewhere.
    """
    if in_force(tx, dataset):
        message = f"'{dataset.name}' is pseudonymised, so only its owners' uploads can add to it."
        hint = "Write to another dataset. Tokens that are kept there can still be revealed."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)


def versions_to_keep(tx: Transaction, sources: Sequence[Input]) -> dict[str, tuple[int, ...]]:
    """The exact source versions to record, for pseudonymised sources only.

    Only a reveal needs them, and a dataset that is its own input would collect very many.
    """
    return {
        source.dataset_id: source.several
        for source in sources
        if source.several and tx.get(Dataset, source.dataset_id).pseudonyms
    }


def is_of_a_table(pseudonyms: Pseudonyms | None, path: str) -> bool:
    return bool(pseudonyms and pseudonyms.columns) and path == formats.TABLE_PATH


def split(
    pseudonyms: Pseudonyms | None, added: Sequence[Segment]
) -> tuple[list[Segment], list[Segment]]:
    """Splits an upload's segments into those of its files and those of its pseudonym table."""
    files = [segment for segment in added if not is_of_a_table(pseudonyms, segment.path)]
    table = [segment for segment in added if is_of_a_table(pseudonyms, segment.path)]
    if pseudonyms and pseudonyms.columns and not (files and table):
        message = f"A pseudonymised upload needs files, and its table as {formats.TABLE_PATH}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Use `strongroom dataset add`.")
    return files, table
