"""`dataset get`: plaintext files, for a caller whom every policy that binds them permits.

Every download is decided again before each piece, so it stops when its permission is revoked.
"""

from dataclasses import replace

from strongroom_attestation.policy.question import Question
from strongroom_attestation.policy.request import NO_AGENT, Action, EnclaveFacts, MachineFacts
from strongroom_host.broker.core.catalog import datasets, identities, withdrawals
from strongroom_host.broker.core.policy import decisions
from strongroom_host.broker.core.records.catalog import DatasetVersion
from strongroom_host.broker.core.runs import lineage, run_records
from strongroom_host.broker.core.transaction import Transaction, new_id
from strongroom_proto.v1 import dataset_pb2 as pb

Header = pb.ReadDatasetResponse.Header


def begin(tx: Transaction, reference: str) -> tuple[Header, DatasetVersion, Question]:
    identities.require_live(tx, getter := tx.actor.id)
    version = datasets.exact(tx, which := datasets.resolve(tx, reference))
    binding_datasets, run_id = lineage.with_ancestors(tx, [which]), version.run_id
    enclave = EnclaveFacts(NO_AGENT, "", "", 0, 0, False, tx.constants.simulated)
    machine: MachineFacts | None = MachineFacts("", (), False, 0, "")
    if run_id:
        writer = run_records.release_facts(run_records.get(tx, run_id))
        enclave, machine = writer.enclave, writer.machine
    question = decisions.question_for_release(
        tx, Action.GET, getter, binding_datasets, enclave, machine
    )
    question = replace(question, output_name=lineage.output_name(tx, version))
    verdicts = decisions.require(tx, question)
    tx.require_master_key()
    tx.log(
        "dataset.read",
        receipt=(receipt := new_id("read")),
        **({"sources": {"dataset": run_id}} if run_id else {}),
        **run_records.named_for_the_log(tx, {"dataset": which}, {}, binding_datasets),
        **decisions.for_the_log(tx, verdicts),
    )
    header = Header(
        version=which.version,
        folder=version.folder,
        run_id=run_id,
        simulated=tx.constants.simulated,
        receipt_id=receipt,
    )
    return header, version, question


def require_still_permitted(tx: Transaction, question: Question) -> None:
    """Decides a download's original question again, with the current policies and time."""
    decisions.require(tx, replace(question, time=tx.now))
    withdrawals.require_none_withdrawn(tx, question.inputs, question.time)
