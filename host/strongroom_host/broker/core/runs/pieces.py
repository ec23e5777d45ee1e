"""The pieces that an agent emits.

They count as the first part of the result, and are released in batches.

Each batch is decided as if all the pieces so far were the result. Once a policy needs the whole
result to decide, no more pieces are released. Unreleased pieces do not count towards the result.
"""

from contextlib import suppress
from dataclasses import dataclass, field

from strongroom_attestation.policy import early
from strongroom_attestation.policy.question import Question, Verdict
from strongroom_attestation.policy.request import Action
from strongroom_host.broker.core.catalog import blocks, identities
from strongroom_host.broker.core.policy import decisions
from strongroom_host.broker.core.records.runs import Run, Streamed
from strongroom_host.broker.core.runs import release, run_records
from strongroom_host.broker.core.runs.plans import Plan
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_wire import statement

PIECES = "pieces"


@dataclass(frozen=True)
class Batch:
    data: bytes = field(repr=False)  # framed pieces
    detected: frozenset[str]  # kinds found in this batch, or spanning it and its neighbours


def release_batch(tx: Transaction, plan: Plan, batch: Batch) -> bool:
    """Logs and stores the batch for the caller to read. False if no more pieces can be released."""
    run = tx.find(Run, plan.id)
    if not run or not (before := run.streamed) or before.is_withheld:
        return False
    identities.require_live(tx, tx.actor.id)
    after = before.replace(
        batches=before.batches + 1,
        size=before.size + len(batch.data),
        detected=tuple(sorted(batch.detected.union(before.detected))),
    )
    verdicts = decisions.decide(tx, question := _question(tx, run, after))
    if any(map(early.needs_the_whole, verdicts)):
        tx.update(run, streamed=before.replace(is_withheld=True))
        tx.log("pieces.withheld", run=run.id)
        return False
    release.raise_if_refused(tx, question, verdicts, with_pieces=True)
    tx.update(run, streamed=after)
    tx.keep((PIECES, run.id, after.batches), batch.data)
    tx.log(
        "pieces.released",
        run=run.id,
        batch=after.batches,
        commitment=statement.commit_to_batch(plan.salts[PIECES], after.batches, batch.data),
        **decisions.for_the_log(tx, verdicts),
    )
    return True


def release_batch_or_fail(tx: Transaction, plan: Plan, batch: Batch) -> bool | StrongroomError:
    """A refusal is returned, and not raised, so that the end of the run commits."""
    try:
        return release_batch(tx, plan, batch)
    except decisions.PolicyRefusal as refusal:
        run_records.fail(tx, plan.id, refusal)
        return refusal


def verdicts_on_reading(tx: Transaction, run: Run) -> list[Verdict] | None:
    """The verdicts, if current policies let the run's caller read the released pieces.

    Else None.
    """
    if not run.streamed or run.caller_id != tx.actor.id:
        return None
    verdicts = decisions.decide(tx, _question(tx, run, run.streamed))
    whole = (
        decisions.decide(tx, release.question_for_result(tx, run, run.result)) if run.result else []
    )
    if not decisions.permitted([*verdicts, *whole]) or any(map(early.needs_the_whole, verdicts)):
        return None
    with suppress(StrongroomError):  # the caller can still learn how the run ended
        identities.require_live(tx, tx.actor.id)
        blocks.require_unerased(tx, run)
        blocks.require_unblocked(tx, verdicts)
        return verdicts
    return None


def was_stopped(tx: Transaction, run: Run) -> bool:
    """Whether a person stopped the run. A slow caller must then get no more of its pieces."""
    reason = run.error["reason"] if run.error else ""
    if reason == Code.POLICY_REFUSED.name and run.release:
        again = decisions.later_question(
            tx, run.release, Action.RUN, approved=Action.RUN in run.approved
        )
        return not decisions.permitted(decisions.decide(tx, again))
    return reason in (
        Code.CANCELLED.name,
        Code.SUSPENDED.name,
        Code.DESTROYED.name,
        Code.WITHDRAWN.name,
    )


def _question(tx: Transaction, run: Run, streamed: Streamed) -> Question:
    facts = {"result_bytes": streamed.size, "result_detected": [*streamed.detected]}
    return decisions.later_question(tx, run_records.release_facts(run), Action.RESULT, **facts)
