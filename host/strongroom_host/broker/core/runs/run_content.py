"""Reading a run's stored content. Each read is decided and logged."""

from contextlib import suppress
from dataclasses import dataclass

from strongroom_attestation.policy.question import Question, Verdict
from strongroom_attestation.policy.request import AUTHOR, Action
from strongroom_host.broker.core.catalog import blocks, identities
from strongroom_host.broker.core.policy import decisions
from strongroom_host.broker.core.records.runs import LoggedRead, Run
from strongroom_host.broker.core.runs import pieces, release, run_records
from strongroom_host.broker.core.runs.release import DIAGNOSTICS, FAILURE, RESULT
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import run_pb2 as pb

_PARTS = {
    pb.RUN_PART_TRANSCRIPT: ("transcript", [Action.TRANSCRIPT]),
    pb.RUN_PART_DISCLOSURE: ("disclosure", []),
    pb.RUN_PART_RESULT: (RESULT, [Action.RESULT]),
    pb.RUN_PART_DIAGNOSTICS: (DIAGNOSTICS, [Action.DIAGNOSTICS]),
}


def asked_for(tx: Transaction, request: pb.ReadRunRequest) -> dict[str, str]:
    """The run and part to log for a refused read.

    An unknown run id is not logged, because it is arbitrary text from the asker.
    """
    with suppress(StrongroomError, KeyError):
        run, _ = run_records.visible_or_authored(tx, request.id)
        return {"run": run.id, "part": _PARTS[request.part][0]}
    return {}


def refusals_of_diagnostics(tx: Transaction, run: Run) -> list[Verdict]:
    """The verdicts that would refuse the actor the diagnostics of a released run."""
    is_own = run.caller_id == tx.actor.id
    actions = [Action.DIAGNOSTICS] if is_own else [Action.INSPECT, Action.DIAGNOSTICS]
    return [
        verdict
        for action in actions
        for verdict in decisions.decide(tx, _question(tx, run, action, DIAGNOSTICS))
        if not verdict.answer.permitted
    ]


def _require_open_to_an_author(tx: Transaction, run: Run) -> None:
    """Raises a generic refusal.

    The usual refusals name datasets and cite their policies, which an author may not see.
    """
    with suppress(StrongroomError):
        blocks.require_unerased(tx, run)
        if not run.release or not refusals_of_diagnostics(tx, run):
            return
    message = "Policy does not let the agent's authors read this run's prints and tracebacks."
    hint = "The data's owners can allow that with `strongroom grant --tracebacks`."
    raise StrongroomError(Code.POLICY_REFUSED, message, hint)


def _question(tx: Transaction, run: Run, action: Action, part: str) -> Question:
    """Tells `inspect` when only diagnostics are read, so that a permit can be limited to those."""
    of_diagnostics = action == Action.INSPECT and part in (DIAGNOSTICS, FAILURE)
    return decisions.later_question(
        tx, run_records.release_facts(run), action, finding=DIAGNOSTICS if of_diagnostics else ""
    )


@dataclass(frozen=True)
class Reading:
    """A read that was permitted and logged."""

    run: Run
    part: str
    with_result: bool  # this field and the next are for a disclosure
    with_pieces: bool = False


def permit(tx: Transaction, request: pb.ReadRunRequest, has_diagnostics: bool) -> Reading:
    """Decided by today's policy, so a revoked grant also closes what was stored under it."""
    if (which := request.part) not in _PARTS:
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            "Say which part of the run to read.",
            "Set `part` in the request.",
        )
    identities.require_live(tx, tx.actor.id)
    part, actions = _PARTS[which]
    if which == pb.RUN_PART_DIAGNOSTICS:
        run, in_full = run_records.visible_or_authored(tx, request.id)
        if not in_full:
            _require_open_to_an_author(tx, run)
    else:
        run = run_records.visible(tx, request.id)
    blocks.require_unerased(tx, run)
    own, opens_salts = run.caller_id == tx.actor.id, part not in (RESULT, DIAGNOSTICS)
    if which == pb.RUN_PART_DISCLOSURE:
        if not own:
            message = "Only the run's caller can get its disclosure."
            raise StrongroomError(Code.ACCESS_REFUSED, message, "See `strongroom transcript open`.")
        actions = [Action.RESULT] if run.result else []  # it could be guessed from its salt
        if run.parents:  # an agent wrote this run's task
            actions.append(Action.TRANSCRIPT)
    elif not run.release and (own or run_records.is_authored(tx, run)):
        actions = []  # an import's traceback, from before the enclave was given any data
    elif not own and not opens_salts:
        actions = [Action.INSPECT, *actions]
    if run.parents and part == RESULT:
        actions = [*actions, Action.TRANSCRIPT]  # the result is part of the parent's transcript
    exists = {RESULT: run.result, DIAGNOSTICS: has_diagnostics}.get(part, run.release)
    if not exists or (actions and not run.release):
        hint = "It may be unfinished, or have been stopped first: see `strongroom runs show`."
        raise StrongroomError(Code.NOT_FOUND, f"The run {run.id} has no {part}.", hint)
    verdicts = []
    # Decide `result` last. Its verdict can depend on the content, so only a reader who passes the
    # other checks may learn it.
    for action in sorted(actions, key=lambda action: action == Action.RESULT):
        question = _question(tx, run, action, part)
        if action == Action.RESULT and run.result:
            question = release.question_for_result(tx, run, run.result)
        verdicts += release.raise_if_refused(tx, question, decisions.decide(tx, question))
    tx.require_master_key()
    run_records.log_read(tx, run, part, verdicts)
    has_pieces = which == pb.RUN_PART_DISCLOSURE and run.streamed and run.streamed.batches
    if on_the_pieces := has_pieces and pieces.verdicts_on_reading(tx, run):
        run_records.log_read(tx, run, pieces.PIECES, on_the_pieces)
    return Reading(run, part, Action.RESULT in actions, bool(on_the_pieces))


def verdicts_on_the_failure(tx: Transaction, run: Run) -> list[Verdict] | None:
    """The verdicts, if current policies let the actor know which exception ended the run.

    Else None.

    The exception is shown with the run's record. Nobody asked for it, so leaving it out is not
    logged as a refusal.
    """
    if not run.has_failure or not run.release:
        return None
    if run.caller_id == tx.actor.id:
        questions = [_question(tx, run, Action.FAILURE, FAILURE)]
    elif run_records.is_authored(tx, run) and not tx.settings.sealed:
        # A sealed broker's admin could be an author.
        questions = [decisions.later_question(tx, run.release, Action.FAILURE, finding=AUTHOR)]
    else:
        actions = Action.INSPECT, Action.FAILURE
        questions = [_question(tx, run, action, FAILURE) for action in actions]
    verdicts = [verdict for asked in questions for verdict in decisions.decide(tx, asked)]
    with suppress(StrongroomError):  # the rest of the record can still be shown
        if decisions.permitted(verdicts):
            blocks.require_unerased(tx, run)
            blocks.require_unblocked(tx, verdicts)
            return verdicts
    return None


def log_failure_once(tx: Transaction, receipt: str, run: Run, verdicts: list[Verdict]) -> None:
    """Logs the read only once, because a run's record is fetched often.

    `receipt` stays the same for the same reader and policies.
    """
    if not tx.recall(LoggedRead, receipt):
        tx.archive(LoggedRead(receipt))
        run_records.log_read(tx, run, FAILURE, verdicts, receipt)
