"""Uploads to a dataset whose quorum is above 1. Each becomes a version when enough owners sign.

A grant applies to the latest version. If one owner could upload alone, they would choose the data
that the other owners had granted. A proposed upload's segments are stored under a negative version
number.
"""

from strongroom_attestation.policy.question import Input
from strongroom_host.broker.core.catalog import (
    blocks,
    dataset_versions,
    datasets,
    identities,
    pseudonyms,
    withdrawals,
)
from strongroom_host.broker.core.catalog.dataset_versions import Layer
from strongroom_host.broker.core.catalog.proposals import Detail
from strongroom_host.broker.core.policy.policies import Governance
from strongroom_host.broker.core.records.catalog import Dataset, DatasetVersion, Segment, Upload
from strongroom_host.broker.core.records.governance import Proposal
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError


def describe(detail: Detail) -> str:
    shape = dataset_versions.Shape(**detail["shape"])
    contents = f"{shape.file_count} file{'s' * (shape.file_count > 1)} and {shape.size} bytes"
    verb = "appends to" if shape.append else "takes the place of"
    how = f", which {verb} version {shape.follows - shape.skipped}," * bool(shape.follows)
    said = f"Add version {shape.follows + 1}{how} with {contents} in all."
    if replaced := detail.get("replaced"):
        files = f"{replaced['files']} file{'s' * (replaced['files'] > 1)}"
        said += f" It replaces {files} of {replaced['size']} bytes."
    if hidden := detail.get("pseudonyms"):
        key = f" and the key {hidden['key_id']}" * bool(hidden["key_id"])
        said += f" It was made with {hidden['options']}{key}, as every version must be."
    return said


def plan(tx: Transaction, proposal: Proposal, before: Governance) -> Governance:
    blocks.require_intact(tx, proposal.dataset_id)
    if not identities.is_live(tx, proposal.proposer_id):
        raise StrongroomError(Code.CONFLICT, "The owner who uploaded it has been revoked.")
    latest = tx.get(Dataset, proposal.dataset_id).latest
    if latest and latest.number != proposal.detail["shape"]["follows"]:
        message = f"Version {latest.number} has been added since this was uploaded."
        raise StrongroomError(Code.CONFLICT, message, "Withdraw the proposal, and upload it again.")
    shape = dataset_versions.Shape(**proposal.detail["shape"])
    if shape.append and (
        gone := withdrawals.of(tx, proposal.dataset_id, after := shape.follows - shape.skipped)
    ):
        message = withdrawals.refusal(tx, gone, after).message
        raise StrongroomError(Code.CONFLICT, message, "Withdraw the proposal, and upload it again.")
    pseudonyms.require_same(tx, tx.get(Dataset, proposal.dataset_id), proposal.pseudonyms)
    return before


def extended_by(tx: Transaction, proposal: Proposal) -> DatasetVersion | None:
    shape = dataset_versions.Shape(**proposal.detail["shape"])
    name = tx.get(Dataset, proposal.dataset_id).name
    which = Input(proposal.dataset_id, name, shape.follows - shape.skipped)
    return datasets.exact(tx, which) if shape.append else None


def layer_of(tx: Transaction, proposal: Proposal, added: list[Segment]) -> Layer:
    """The layer that the proposal adds. Call it with checked segments, outside the write lock."""
    extended = extended_by(tx, proposal)
    return dataset_versions.layer_of(added, proposal.pseudonyms, extended, proposal.replaced)


def apply(tx: Transaction, proposal: Proposal, layer: Layer) -> None:
    shape = dataset_versions.Shape(**proposal.detail["shape"])
    facts = shape, proposal.pseudonyms, layer, proposal.waiting
    with tx.acting_as(proposal.proposer_id):
        dataset_versions.add_upload(tx, proposal.dataset_id, *facts, proposal=proposal.id)
    upload = tx.find(Upload, proposal.proposer_id, proposal.dataset_id)
    if upload and upload.proposal == proposal.id:
        tx.update(upload, proposal="", version=shape.follows + 1)
