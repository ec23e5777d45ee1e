"""The view of a run's record that one identity gets.

The stored record is the same for everyone. An author is shown less, and the exception that ended
the run is added only if policy permits. A parent agent and a session's record always get the stored
record, never one of these views.
"""

from contextlib import suppress

from strongroom_attestation.policy.question import OPERATOR
from strongroom_host.broker.core.catalog import blocks, identities
from strongroom_host.broker.core.records.runs import Run
from strongroom_host.broker.core.runs import run_content, run_records
from strongroom_host.broker.core.runs.release import Failure
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import run_pb2 as pb

_WITH_A_TRACEBACK = {Code.AGENT_FAILED.name, Code.RESULT_INVALID.name}
# The messages of these codes are only about the agent. Others can name a dataset, a person or a
# policy.
_AGENT_FAILURES = {
    *_WITH_A_TRACEBACK,
    *(Code.AGENT_IMPORT_FAILED.name, Code.AGENT_CRASHED.name, Code.TIME_LIMIT.name),
    *(Code.MEMORY_LIMIT.name, Code.PROCESS_LIMIT.name, Code.DISK_LIMIT.name),
}


def _for_an_author(run: pb.Run) -> pb.Run:
    """Rounds times down to the minute, because an agent can encode data in how long it takes."""
    shown = pb.Run(
        id=run.id,
        state=run.state,
        agent=run.agent,
        mrenclave=run.mrenclave,
        simulated=run.simulated,
        backend=run.backend,
    )
    shown.create_time.FromSeconds(run.create_time.seconds // 60 * 60)
    shown.end_time.FromSeconds(run.end_time.seconds // 60 * 60)
    if run.error.reason in _AGENT_FAILURES:
        shown.error.CopyFrom(run.error)
    elif run.error.reason:
        shown.error.reason = run.error.reason
        shown.error.message = f"The run ended with the code {run.error.reason}."
        shown.error.hint = "The run's caller can see the full error."
    return shown


def _traceback_hint(tx: Transaction, record: Run, run: pb.Run, in_full: bool) -> str:
    """A hint that says whether the traceback can be read.

    Clients then need not try, and be logged as refused.
    """
    refusals = run_content.refusals_of_diagnostics(tx, record)
    if not refusals:
        return f"See `strongroom runs logs {run.id}`."
    closed = "Its traceback may hold data, so `strongroom runs logs` needs a permit."
    options = f"--agent {run.agent}@{run.mrenclave[:16]} --tracebacks"
    if not in_full:
        reader = identities.for_a_command(tx, tx.actor.id)
        command = f"strongroom grant DATASET {options} --to {reader}"
        return f"{closed} The data's owners can give you one: {command}"
    if any(
        verdict.answer.deciding or (verdict.scope == OPERATOR and verdict.subject)
        for verdict in refusals
    ):
        return f"{closed} A forbid, or the operator's policy, prevents any such permit."
    commands = dict.fromkeys(
        f"strongroom grant {verdict.subject.dataset} {options}"
        if verdict.subject
        else f"strongroom grant {options}"
        for verdict in refusals
    )
    who = "An owner" if refusals[0].subject else "An admin"
    return (
        f"{closed} {who} can grant one to themselves, or to others with --to: {'; '.join(commands)}"
    )


def view(tx: Transaction, run: Run, failure: Failure | None) -> pb.Run:
    """The actor must be allowed to see the run.

    Pass `failure` only if policy permits showing it.
    """
    shown, in_full = run_records.to_message(tx, run), run_records.in_full(tx, run)
    if not in_full:
        shown = _for_an_author(shown)
    if not run.release or shown.error.reason not in _AGENT_FAILURES:
        return shown
    if failure:
        shown.failure.CopyFrom(pb.Run.Failure(**vars(failure)))
        place = f" at {failure.file}, line {failure.line}" if failure.file else ""
        shown.error.message = f"{shown.error.message.rstrip('.')} ({failure.exception}{place})."
    with suppress(StrongroomError):
        blocks.require_unerased(tx, run)
        if (error := shown.error).reason in _WITH_A_TRACEBACK:
            own_hint = "" if error.hint == Code[error.reason].hint else error.hint
            error.hint = f"{own_hint} {_traceback_hint(tx, run, shown, in_full)}".strip()
    return shown
