"""Run records: how a run ends, and who may see it. A record has no task and no result."""

from collections.abc import Mapping, Sequence
from typing import Any

from strongroom_attestation.log.activity import CHILDREN
from strongroom_attestation.log.fold import OpenReceipt, Ownership
from strongroom_attestation.policy.question import Input, Question, Verdict
from strongroom_host.broker.core.catalog import agents, blocks, identities
from strongroom_host.broker.core.policy import decisions
from strongroom_host.broker.core.records.catalog import Agent, Dataset
from strongroom_host.broker.core.records.runs import Cohort, Run
from strongroom_host.broker.core.runs import approvals, idempotency
from strongroom_host.broker.core.transaction import Transaction, lost, new_id, timestamp
from strongroom_proto import status
from strongroom_proto.errors import REFUSED, Code, StrongroomError, quoted
from strongroom_proto.v1 import run_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN, ROLE_AUDITOR, ROLE_AUTHOR

STOPPED = Code.INTERRUPTED, "The broker stopped during the run."

_HAD_BEGUN = "The run had begun, and may have made outside calls. Check before you run it again."


def update(tx: Transaction, run_id: str, /, **changes: object) -> None:
    """Does nothing if the run has ended, because its record never changes after that."""
    if run := tx.find(Run, run_id):
        tx.update(run, **changes)


def unfinished(tx: Transaction, run_id: str) -> Run:
    if not (run := tx.find(Run, run_id)):
        raise StrongroomError(Code.CANCELLED, "The run had already ended.")
    return run


def release_facts(run: Run) -> Question:
    """The facts on which keys were released to the run's enclave."""
    if not run.release:
        raise StrongroomError(Code.CANCELLED, "The run ended before it began.")
    return run.release


def fail(tx: Transaction, run_id: str, error: StrongroomError) -> None:
    if not (run := tx.find(Run, run_id)):
        return
    state = pb.RUN_STATE_REFUSED if error.code.exit_code == REFUSED else pb.RUN_STATE_FAILED
    kind = "run.refused" if state == pb.RUN_STATE_REFUSED else "run.failed"
    # The hint is the same whether or not the run made calls. Otherwise an agent could signal one
    # bit to its caller.
    hint = _HAD_BEGUN if run.release and error.code == Code.INTERRUPTED else error.hint
    tx.update(
        run,
        state=pb.RUN_STATE_CANCELLED if error.code == Code.CANCELLED else state,
        error={"reason": error.code.name, "message": error.message, "hint": hint},
    )
    approvals.lapse(tx, run_id)
    finish(tx, run_id, kind, decisions.refusal_for_the_log(tx, error))


def finish(tx: Transaction, run_id: str, last_kind: str, facts: Mapping[str, object]) -> None:
    """Logs the run's last entry, and moves its record to the archive."""
    run, below = tx.get(Run, run_id), tx.get(OpenReceipt, run_id).children
    tx.log(
        last_kind, run=run_id, **{CHILDREN: below.for_the_log()} if run.children else {}, **facts
    )
    tx.drop(run)
    idempotency.settle(tx, tx.archive(run.replace(ended=tx.now)))


def log_read(
    tx: Transaction, run: Run, part: str, verdicts: Sequence[Verdict], receipt: str = ""
) -> None:
    """Logs that the actor has read a stored part of the run."""
    facts = {"receipt": receipt or new_id("read"), "names": {tx.actor.id: tx.actor.name}}
    tx.log("run.read", run=run.id, part=part, **facts, **decisions.for_the_log(tx, verdicts))


def named_for_the_log(
    tx: Transaction,
    inputs: Mapping[str, Input],
    names: dict[str, str],
    binding_datasets: Sequence[Input] = (),
) -> dict[str, object]:
    """The ids are what counts.

    The current names are added for people who read a receipt years later.
    """
    ancestors = {
        dataset.dataset_id: dataset.version for dataset in binding_datasets if dataset.derived
    }
    return {
        "inputs": {name: [dataset.dataset_id, dataset.version] for name, dataset in inputs.items()},
        "names": {tx.actor.id: tx.actor.name, **names}
        | {
            dataset.dataset_id: dataset.dataset for dataset in (*inputs.values(), *binding_datasets)
        },
    } | ({"ancestors": ancestors} if ancestors else {})


def fail_unfinished(tx: Transaction) -> None:
    for run in tx.every(Run):
        fail(tx, run.id, StrongroomError(*STOPPED))


def get(tx: Transaction, run_id: str) -> Run:
    if not (run := tx.recall(Run, run_id)):
        raise lost(f"the record of {run_id}")
    return run


def is_erased(tx: Transaction, run: Run) -> bool:
    """Whether the run is erased.

    Its enclave may still send until its channel closes, but nothing more may be stored.
    """
    return bool((cohort := tx.find(Cohort, run.cohort)) and cohort.erased_by)


def why_it_ended(tx: Transaction, run_id: str) -> StrongroomError:
    return failure(to_message(tx, get(tx, run_id)))


def visible(tx: Transaction, run_id: str) -> Run:
    """The run, if the actor may see all of it. Otherwise the same error as for an unknown run."""
    run, is_in_full = visible_or_authored(tx, run_id)
    if not is_in_full:
        raise _unknown(run_id)
    return run


def visible_or_authored(tx: Transaction, run_id: str) -> tuple[Run, bool]:
    """The run, and whether the actor may see its whole record and not only an author's view."""
    run = tx.recall(Run, run_id)
    if run and (in_full(tx, run) or is_authored(tx, run)):
        return run, in_full(tx, run)
    raise _unknown(run_id)


def _unknown(run_id: str) -> StrongroomError:
    message = f"There is no run {quoted(run_id)} that this identity may see."
    return StrongroomError(Code.NOT_FOUND, message, "See `strongroom runs list`.")


def require_stoppable(tx: Transaction, run_id: str) -> None:
    if not _concerns_the_actor(tx, visible(tx, run_id)) and not tx.actor.has(ROLE_ADMIN):
        message = "Only a run's caller, an owner of its data or an admin can cancel it."
        raise StrongroomError(Code.ACCESS_REFUSED, message)


def inputs_of(tx: Transaction, run: Run) -> dict[str, Input]:
    """The run's inputs, with the datasets' current names."""
    return {
        name: Input(dataset_id, tx.get(Dataset, dataset_id).name, version)
        for name, (dataset_id, version) in sorted(run.inputs.items())
    }


def describe(tx: Transaction, run_id: str) -> pb.Run:
    return to_message(tx, visible(tx, run_id))


def failure(run: pb.Run) -> StrongroomError:
    if not run.HasField("error"):
        message = "The broker could not record the run, so it went no further."
        return StrongroomError(Code.STORAGE_FAILED, message, run_id=run.id)
    return status.error_of(run)


def in_full(tx: Transaction, run: Run) -> bool:
    """Whether the actor may see the run's whole record."""
    return tx.actor.has(ROLE_ADMIN, ROLE_AUDITOR) or _concerns_the_actor(tx, run)


def is_authored(tx: Transaction, run: Run) -> bool:
    """Whether the run has ended, and the actor is an author of its agent."""
    is_an_author = tx.actor.has(ROLE_AUTHOR) and tx.actor.id in tx.get(Agent, run.agent_id).authors
    return is_an_author and not run.unfinished


def _concerns_the_actor(tx: Transaction, run: Run) -> bool:
    return run.caller_id == tx.actor.id or any(
        tx.actor.id in tx.get(Ownership, dataset_id).owners for dataset_id in run.datasets
    )


def to_message(tx: Transaction, run: Run) -> pb.Run:
    written = sorted(
        (blocks.name_of(tx, dataset_id), dataset_id, n) for dataset_id, n in run.written.items()
    )
    fields: dict[str, Any] = {"state": run.state, "error": run.error, **run.worker}
    message = pb.Run(
        id=run.id,
        caller=identities.name_of(tx, run.caller_id),
        agent=agents.name_of(tx, run.agent_id),
        mrenclave=run.mrenclave,
        simulated=tx.constants.simulated,
        awaiting=[approval.id for approval in approvals.awaited(tx, run.id)],
        alerts=run.alerts.values(),
        parent_id=run.parents[0] if run.parents else "",
        child_ids=run.children,
        session_id=run.session_id,
        outputs=[f"{name}@{number}" for name, _, number in written],
        outputs_by_id=[f"{dataset_id}@{number}" for _, dataset_id, number in written],
        create_time=timestamp(run.created),
        end_time=timestamp(run.ended),
        **fields,
    )
    for name, dataset in inputs_of(tx, run).items():
        message.inputs.add(
            name=name,
            dataset=dataset.dataset,
            dataset_id=dataset.dataset_id,
            version=dataset.version,
        )
    if machine := run.release and run.release.machine:
        message.attestation.tcb_status = machine.tcb_status
        message.attestation.machine = machine.machine
        message.attestation.advisories.extend(machine.advisories)
    return message
