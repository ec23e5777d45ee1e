"""Which columns a dataset hides, and under which key. The first upload fixes both for good.

The broker cannot tell a token from a name. It refuses an upload that does not say that it hid those
columns with that key, which is what a forgotten option or an older client sends.

Each upload brings a table of its tokens' values. That is stored as segments of the dataset, so it
is backed up, moved, rewrapped and erased with the rest. But their `version` is one that no version
has, and a digest of their own vouches for them, so nothing that reads a version finds them.
"""

from collections.abc import Sequence

from strongroom_attestation.policy.question import Input
from strongroom_host.broker.core.catalog import proposals
from strongroom_host.broker.core.records import Dataset, Pseudonyms, Segment, Upload
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto import pseudonyms as formats
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import dataset_pb2 as pb

TABLES = -(1 << 31)  # plus a version's number, the `version` under which its table is stored


def version_of(stored: int) -> int:
    """The version that a segment belongs to, be it of a file or of a table."""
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
    """Under a quorum they are fixed when the first upload passes. Until then, that one binds."""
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
    """Whoever calls this has called `require_same`, and checked that enough owners want it."""
    if given and not (dataset := tx.get(Dataset, dataset_id)).pseudonyms:
        tx.update(dataset, pseudonyms=given)
        facts = {"columns": given.columns, "dropped": given.dropped, "key_id": given.key_id}
        tx.log("pseudonyms.fixed", dataset=dataset_id, **facts)


def require_writable(tx: Transaction, dataset: Dataset) -> None:
    """By a run, which has no key, and may have read names elsewhere."""
    if in_force(tx, dataset):
        message = f"'{dataset.name}' is pseudonymised, so only its owners' uploads can add to it."
        hint = "Write to another dataset. Tokens that are kept there can still be revealed."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)


def versions_to_keep(tx: Transaction, sources: Sequence[Input]) -> dict[str, tuple[int, ...]]:
    """Only a reveal asks which they were, and a dataset that feeds itself would gather many."""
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
    """An upload's segments: those of its files, and those of its table."""
    files = [each for each in added if not is_of_a_table(pseudonyms, each.path)]
    table = [each for each in added if is_of_a_table(pseudonyms, each.path)]
    if pseudonyms and pseudonyms.columns and not (files and table):
        message = f"A pseudonymised upload needs files, and its table as {formats.TABLE_PATH}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Use `strongroom dataset add`.")
    return files, table
