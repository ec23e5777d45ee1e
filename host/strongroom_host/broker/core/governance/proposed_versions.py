"""Uploads to a dataset whose quorum is above 1. Each is a version only once enough owners sign.

A grant serves the latest version, so one owner who could upload alone would choose what the others
had granted. Until it passes, an upload's segments are stored under a number below 0.
"""

from strongroom_host.broker.core.catalog import blocks, dataset_versions, identities, pseudonyms
from strongroom_host.broker.core.catalog.proposals import Detail
from strongroom_host.broker.core.policy.policies import Governance
from strongroom_host.broker.core.records import Dataset, Proposal, Segment, Upload
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError


def describe(detail: Detail) -> str:
    shape = dataset_versions.Shape(**detail["shape"])
    held = f"{shape.file_count} file{'s' * (shape.file_count > 1)} and {shape.size} bytes"
    verb = "appends to" if shape.append else "takes the place of"
    how = f", which {verb} version {shape.follows}," * bool(shape.follows)
    said = f"Add version {shape.follows + 1}{how} with {held} in all."
    if hidden := detail.get("pseudonyms"):
        key = f" and the key {hidden['key_id']}" * bool(hidden["key_id"])
        said += f" It was made with {hidden['options']}{key}, as every version must be."
    return said


def plan(tx: Transaction, proposal: Proposal, now: Governance) -> Governance:
    blocks.require_intact(tx, proposal.dataset_id)
    if not identities.is_live(tx, proposal.proposer_id):
        raise StrongroomError(Code.CONFLICT, "The owner who uploaded it has been revoked.")
    latest = tx.get(Dataset, proposal.dataset_id).latest
    if latest and latest.number != proposal.detail["shape"]["follows"]:
        message = f"Version {latest.number} has been added since this was uploaded."
        raise StrongroomError(Code.CONFLICT, message, "Withdraw it, and upload it again.")
    pseudonyms.require_same(tx, tx.get(Dataset, proposal.dataset_id), proposal.pseudonyms)
    return now


def apply(tx: Transaction, proposal: Proposal, waiting: list[Segment]) -> None:
    shape = dataset_versions.Shape(**proposal.detail["shape"])
    added = dataset_versions.require_whole(waiting, proposal.digest)
    with tx.acting_as(proposal.proposer_id):
        dataset_versions.add_upload(
            tx, proposal.dataset_id, shape, proposal.pseudonyms, added, proposal=proposal.id
        )
    upload = tx.find(Upload, proposal.proposer_id, proposal.dataset_id)
    if upload and upload.proposal == proposal.id:
        tx.update(upload, proposal="", version=shape.follows + 1)
