"""Decides gateway calls. One transaction decides, counts and logs a call before it is sent."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from strongroom_attestation.policy import rules
from strongroom_attestation.policy.evaluate import Policy
from strongroom_attestation.policy.question import Question, Verdict
from strongroom_attestation.policy.request import CALL_COUNTS, CHOSEN, Action, CallFacts
from strongroom_host.broker.core.catalog import blocks, destinations, identities
from strongroom_host.broker.core.policy import counts, decisions, refusals
from strongroom_host.broker.core.records.catalog import Secret, StoredDestination
from strongroom_host.broker.core.records.runs import Run, Tally
from strongroom_host.broker.core.runs import alerts, approvals, run_records
from strongroom_host.broker.core.runs.cage import Cage
from strongroom_host.broker.core.transaction import Transaction
from strongroom_host.gateway.outgoing import Outgoing
from strongroom_host.gateway.scanning import Patterns
from strongroom_proto.errors import Code, StrongroomError
from strongroom_wire import statement

MAX_REFUSALS = 50  # each refusal can leak a few bits to readers of the log
# So can each MCP message that the gateway answers itself. The limit grows with the calls, because
# some clients repeat their handshake for every call.
MAX_HANDLED, HANDLED_PER_CALL = 100, 10
# A run's receipt holds every decision, and readers limit its size. This is enough for the most
# calls with the most inputs. Ancestors and parent runs add decisions, and so leave fewer calls.
MAX_DECISIONS = 68_000
REMOVED = Code.DESTINATION_REFUSED, "The destination has been removed."

_ENDED = Code.CANCELLED, "The run had already ended."
_NOT_YET_KNOWN = (CHOSEN[Action.CALL] - {"tool"}) | {"approved", "call_counts", *CALL_COUNTS}
_UNNAMED = CallFacts("dest-none")


@dataclass(repr=False)
class Attempt:
    """One call, with what the gateway has worked out about it so far."""

    number: int
    sent: bytes
    outgoing: Outgoing | None = None
    patterns: Patterns = ()  # the patterns that it was scanned with
    redacted: Collection[str] = ()
    approval: str = ""  # the id of the approval that it waited for
    logged: bool = False  # whether its decision is in the log


@dataclass(frozen=True)
class Permit:
    secrets: list[Secret]  # the destination's, which may now be opened


@dataclass(frozen=True)
class Rescan:
    patterns: Patterns
    redact: Collection[str] = ()


@dataclass(frozen=True)
class Wait:
    approval: str


@dataclass(frozen=True)
class Denial:
    error: StrongroomError
    ends_the_run: bool = False

    def raise_if_final(self) -> StrongroomError:
        if self.ends_the_run:
            raise self.error
        return self.error


def permitted_tools(tx: Transaction, run: Question) -> list[dict[str, object]]:
    """The tools that policy might permit with some arguments. Each call is still decided."""

    def refusing(call: CallFacts, unknown: frozenset[str]) -> list[Policy]:
        verdicts = decisions.decide(tx, replace(run, action=Action.CALL, call=call))
        return [
            verdict.policy
            for verdict in verdicts
            if not verdict.policy.might_permit(verdict.request, unknown)
        ]

    if not tx.count(StoredDestination, has_tools=True):
        return []
    # A policy treats all destinations that it does not name alike. If it refuses an unnamed one,
    # only the destinations that it names need to be checked.
    named = [policy.destinations for policy in refusing(_UNNAMED, _NOT_YET_KNOWN | {"tool"})]
    known, found = destinations.Registered(tx), list[dict[str, object]]()
    for server in known.with_tools(among=min(named, key=len, default=None)):
        if refusing(call := CallFacts(server.settings.id), _NOT_YET_KNOWN | {"tool"}):
            continue
        for name, tool in server.tools.items():
            if known.with_tool(name) == server and not refusing(
                replace(call, tool=tool.name), _NOT_YET_KNOWN
            ):
                schema = json.loads(tool.input_schema)
                found.append(
                    {"name": name, "description": tool.description, "input_schema": schema}
                )
    return found


def decide(
    tx: Transaction, cage: Cage, attempt: Attempt, outgoing: Outgoing, facts: CallFacts
) -> Permit | Rescan | Wait | Denial:
    family, size = _family(tx, cage), facts.request_bytes
    if len(family) <= len(cage.parents) or not identities.is_live(tx, family[0].caller_id):
        return Denial(StrongroomError(*_ENDED), True)
    try:
        blocks.require_owners_live(tx, family[0].datasets)
    except StrongroomError as refusal:
        return Denial(refusal, True)
    if not (stored := tx.find(StoredDestination, facts.destination)):
        return deny(tx, cage, attempt, StrongroomError(*REMOVED))
    try:
        destinations.require_private(tx, outgoing.destination.settings)
        blocks.require_owners_live(tx, stored.secret_ids)
    except StrongroomError as refusal:
        return deny(tx, cage, attempt, refusal)
    run = run_records.release_facts(family[0])
    spent = [
        {scope: counts_after(tx, asked, scope, member.tally, size) for scope in asked.run_numbers}
        for asked, member in zip((run, *run.parents), family, strict=True)
    ]
    approved = bool(attempt.approval) and approvals.is_granted_for(
        tx, attempt.approval, cage.commit(attempt.number, "outgoing", outgoing.text)
    )
    question = _with_counts(
        run, spent, action=Action.CALL, time=tx.now, call=facts, approved=approved
    )
    verdicts = decisions.decide(tx, question)
    if attempt.number > (most := MAX_DECISIONS // len(verdicts)):
        message = f"Each call of this run needs {len(verdicts)} decisions, so it can make {most}."
        return Denial(StrongroomError(Code.CALL_LIMIT, message), True)
    if not all(verdict.answer.permitted or _might_permit(verdict) for verdict in verdicts):
        # Some policy refuses this destination whatever is sent. Decide again without the content,
        # so that such a policy cannot learn the content by testing it.
        blank = [
            {scope: _without_sizes(by_scope[scope]) for scope in by_scope} for by_scope in spent
        ]
        question = _with_counts(question, blank, call=CallFacts(facts.destination))
        verdicts = decisions.decide(tx, question)
        return _refuse(tx, cage, attempt, question, verdicts, verdicts)
    if (patterns := rules.patterns(verdict.policy for verdict in verdicts)) != attempt.patterns:
        return Rescan(patterns)
    if kinds := rules.redactions(verdicts).difference(attempt.redacted):
        return Rescan(patterns, kinds)
    if decisions.needs_approval(tx, question, verdicts):
        salt = statement.call_salt(cage.salt, attempt.number, "outgoing")
        return Wait(approvals.ask(tx, cage.run_id, Action.CALL, salt, outgoing.text))
    if not decisions.permitted(verdicts):
        return _refuse(
            tx, cage, attempt, question, verdicts, decisions.verdicts_safe_to_log(verdicts)
        )
    if suspension := alerts.check(tx, cage.run_id, size):
        return Denial(suspension, True)
    permit = Permit(destinations.secrets_of(tx, facts.destination))
    _spend(tx, family, verdicts, size)
    recorded = record(tx, cage, attempt, question)
    tx.log("gateway.permitted", **recorded, **decisions.for_the_log(tx, verdicts))
    return permit


def handle(tx: Transaction, cage: Cage, attempt: Attempt) -> Denial | None:
    """Logs an MCP message that the gateway answers itself.

    Nothing is sent, so no policy is asked.
    """
    if len(family := _family(tx, cage)) <= len(cage.parents):
        return Denial(StrongroomError(*_ENDED), True)
    if (tally := family[-1].tally).handled >= MAX_HANDLED + HANDLED_PER_CALL * tally.calls:
        message = (
            f"A run may send at most {MAX_HANDLED} MCP messages that call no tool, and "
            f"{HANDLED_PER_CALL} more for each permitted call."
        )
        hint = "Keep one MCP session open, and ping or list its tools less often."
        return deny(tx, cage, attempt, StrongroomError(Code.DESTINATION_REFUSED, message, hint))
    tx.update(family[-1], tally=tally.replace(handled=tally.handled + 1))
    tx.log("gateway.handled", **record(tx, cage, attempt, None))
    return None


def counts_after(
    tx: Transaction, run: Question, scope: str, tally: Tally, size: int
) -> dict[str, int]:
    """The counts after a call of this size. Run counts stay as they were at the release."""
    amounts, in_run = {"calls": 1, "bytes": size}, tally.counters.get(scope, {})
    own = counts.own_after(tx, scope, run.caller, run.enclave.measurement, amounts)
    return {
        **counts.shared_after(tx, scope, run.caller, run.enclave.agent, amounts),
        "calls_in_run": tally.calls + 1,
        "bytes_in_run": tally.bytes + size,
        **{tag: count + in_run.get(tag, 0) for tag, count in own.items()},
        **run.counts[scope],
    }


def deny(
    tx: Transaction,
    cage: Cage,
    attempt: Attempt,
    error: StrongroomError,
    asked: Question | None = None,
) -> Denial:
    recorded = record(tx, cage, attempt, asked)
    tx.log("gateway.denied", **recorded, **decisions.refusal_for_the_log(tx, error))
    suspension = count_refusal(tx, cage)
    return Denial(suspension or error, bool(suspension))


def count_refusal(tx: Transaction, cage: Cage) -> StrongroomError | None:
    """Counts a refused call. Returns an error if the run must end."""
    family = [
        tx.update(member, tally=member.tally.replace(refusals=member.tally.refusals + 1))
        for member in _family(tx, cage)
    ]
    if not tx.find(Run, cage.run_id):
        return None
    suspension = alerts.check(tx, cage.run_id, None)
    if not suspension and family[-1].tally.refusals >= MAX_REFUSALS:
        message = f"The run was stopped after {MAX_REFUSALS} of its calls were refused."
        suspension = StrongroomError(Code.CALL_LIMIT, message, "See `strongroom log list`.")
        run_records.fail(tx, cage.run_id, suspension)
    return suspension


def record_replies(
    tx: Transaction, cage: Cage, replies: Sequence[tuple[int, bytes, str, str]]
) -> None:
    """Logs and stores replies. Nothing waits for this, so several replies share a transaction.

    A call that was cancelled while it was being decided may not be in the log. Its reply is
    skipped.
    """
    run = run_records.get(tx, cage.run_id)
    replies = [reply for reply in replies if reply[0] in run.unanswered]
    for number, reply, commitment, problem in replies:
        if not run_records.is_erased(tx, run):
            tx.keep(("reply", run.id, number), reply)
        reason = {"reason": problem} if problem else {}
        tx.log("gateway.answered", run=run.id, call=number, reply=commitment, **reason)
    left = tuple({*run.unanswered}.difference(reply[0] for reply in replies))
    run_records.update(tx, run.id, unanswered=left, kept_replies=run.kept_replies + len(replies))


def _without_sizes(counts: dict[str, int]) -> dict[str, int]:
    return {name: 0 if name.startswith("bytes") else count for name, count in counts.items()}


def _with_counts(run: Question, spent: Sequence[counts.Counts], **facts: Any) -> Question:
    parents = [
        replace(parent, counts=by_scope)
        for parent, by_scope in zip(run.parents, spent[1:], strict=True)
    ]
    return replace(run, counts=spent[0], parents=parents, **facts)


def _might_permit(verdict: Verdict) -> bool:
    """Whether the policy could permit the call with other content, or with an approval."""
    return verdict.policy.might_permit(verdict.request, CHOSEN[Action.CALL] | {"approved"})


def _refuse(
    tx: Transaction,
    cage: Cage,
    attempt: Attempt,
    asked: Question,
    verdicts: list[Verdict],
    logged: list[Verdict],
) -> Denial:
    refusing = min(
        (verdict for verdict in verdicts if not verdict.answer.permitted), key=_might_permit
    )
    refusal = decisions.PolicyRefusal(Code.POLICY_REFUSED, *refusals.describe(tx, refusing))
    refusal.verdicts = logged
    return deny(tx, cage, attempt, refusal, asked)


def record(
    tx: Transaction, cage: Cage, attempt: Attempt, asked: Question | None
) -> dict[str, object]:
    """Stores the request for the transcript, and returns the commitments for its log entry."""
    run, number = run_records.get(tx, cage.run_id), attempt.number
    parts, said = {"request": attempt.sent}, dict[str, object]()
    if attempt.outgoing:
        to = attempt.outgoing.destination.settings
        parts["outgoing"] = attempt.outgoing.text
        said = {"destination": to.id, "url": to.url}
    if asked and asked.call:
        spent = [member.counts for member in (asked, *asked.parents)]
        parts["facts"] = statement.canonical({"call": vars(asked.call), "counts": spent})
    if not run_records.is_erased(tx, run):
        sizes = json.dumps({name: len(part) for name, part in parts.items()}).encode()
        tx.keep(("request", run.id, number), b"".join([sizes, b"\n", *parts.values()]))
    unanswered = *run.unanswered, number
    run_records.update(tx, run.id, unanswered=unanswered, kept_requests=run.kept_requests + 1)
    said |= {name: cage.commit(number, name, part) for name, part in parts.items()}
    return said | {"run": run.id, "call": number}


def _family(tx: Transaction, cage: Cage) -> list[Run]:
    """The run and the runs that called it, nearest first, without any that has ended."""
    return [*filter(None, (tx.find(Run, member.run_id) for member in (cage, *cage.parents)))]


def _spend(tx: Transaction, family: list[Run], verdicts: list[Verdict], size: int) -> None:
    every: counts.Counts = {}
    for height, member in enumerate(family):
        tally, in_run = member.tally, dict(member.tally.counters)
        charges = counts.charged(verdict for verdict in verdicts if verdict.height == height)
        for scope, tags in charges.items():
            every[scope] = every.get(scope, {}) | tags
            own = {tag: count for tag, count in tags.items() if counts.is_of_one_run(tag)}
            in_run[scope] = in_run.get(scope, {}) | own
        tally = tally.replace(calls=tally.calls + 1, bytes=tally.bytes + size, counters=in_run)
        tx.update(member, tally=tally)
    counts.spend_on_a_call(tx, run_records.release_facts(family[0]), every, size)
