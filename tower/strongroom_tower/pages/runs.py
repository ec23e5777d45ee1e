"""Runs, and receipts, which are verified here each time that they are shown."""

import re
from typing import Any

from strongroom._audit import broker_log
from strongroom._broker.lists import STATES
from strongroom._runs import run_calls
from strongroom_attestation.receipt import findings
from strongroom_attestation.receipt.verify import verify_receipt
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.v1 import run_pb2 as pb
from strongroom_tower import links, lists
from strongroom_tower.outages import is_outage
from strongroom_tower.pages import log
from strongroom_tower.visit import Download, Page, Visit

_MOST_EVENTS = 200


def listing(visit: Visit) -> Page:
    return lists.filtered(visit, "runs", "Runs", _matching, states=[*STATES])


def _matching(visit: Visit) -> dict[str, Any]:
    if (state := visit.get("state")) and state not in STATES:
        message = f"There is no state {quoted(state)}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Choose one from the list.")
    found = visit.broker.runs.ListRuns(
        pb.ListRunsRequest(
            agent=visit.get("agent"),
            dataset=visit.get("dataset"),
            caller=visit.get("caller"),
            state=STATES.get(state, pb.RUN_STATE_UNSPECIFIED),
            **lists.period(visit),
            **visit.paging,
        )
    )
    return {"runs": found.runs, "after": found.next_page_token}


def show(visit: Visit, run_id: str) -> Page:
    run = visit.broker.runs.GetRun(pb.GetRunRequest(id=run_id)).run
    ended = run.HasField("end_time")
    in_full = bool(run.caller)  # an author is shown only how it ended
    proof = _proof(visit, run.id) if in_full and ended and visit.may("receipts") else {}
    if proof.get("error") and proof["error"].code == Code.NOT_FOUND and _as_admin_only(visit, run):
        proof = {}
    if proof.get("found") and (differing := _differences(visit, run, proof)):
        message = (
            "The receipt disagrees with the broker's record, above, on the "
            f"{' and the '.join(differing)}."
        )
        proof = {
            "id": run.id,
            "error": StrongroomError(Code.PROOF_INVALID, message),
            "invalid": True,
        }
    events, more = proof.get("events", []), ""
    if in_full and not events and visit.may("log"):
        events, more = log.newest(visit, receipt=run.id, page_size=_MOST_EVENTS)
        events.reverse()
    events = log.folded(events)
    if more and events[1:]:  # its repeats may go back further
        del events[0]
    return Page(
        "run",
        f"Run of {run.agent}",
        live=_retry(proof) if ended else 1,
        ended=ended,
        run=run,
        openable=links.openable_runs(visit, [run.parent_id, *run.child_ids]),
        proof=proof,
        events=events[-_MOST_EVENTS:],
        cut=bool(more or events[_MOST_EVENTS:]),
    )


def receipt(visit: Visit, receipt_id: str) -> Page:
    proof = _proof(visit, receipt_id)
    return Page("receipt", "Receipt", live=_retry(proof), proof=proof)


def receipt_file(visit: Visit, receipt_id: str) -> Download:
    data = run_calls.receipt(visit.broker, receipt_id)
    return Download(f"{re.sub('[^a-z0-9-]', '', receipt_id)}.json", data)


def _as_admin_only(visit: Visit, run: pb.Run) -> bool:
    """Whether that role may be all that shows the reader this run. It gives no receipt."""
    roles = visit.tower.roles
    return "admin" in roles and "auditor" not in roles and run.caller != visit.tower.identity.name


def _retry(proof: dict[str, Any]) -> int:
    """The seconds after which to ask again for a receipt that an outage kept away."""
    return 2 if proof.get("error") and is_outage(proof["error"]) else 0


def _differences(visit: Visit, run: pb.Run, proof: dict[str, Any]) -> list[str]:
    """What the page shows beside "verified" must be what was verified."""
    facts, first = proof["facts"], proof["found"].logged.entries[0]
    state = pb.RunState.Name(run.state).removeprefix("RUN_STATE_").lower()
    inputs = {(given.dataset_id, given.version) for given in run.inputs}
    cancelled = log.is_cancellation(proof["found"].logged.entries[-1])
    # A company's rules can rename the caller, and the record has today's name.
    me, caller_id = visit.tower.identity, facts["caller_id"]
    today = me.name if caller_id == me.id else visit.tower.names(caller_id)
    same = {
        "outcome": state == ("cancelled" if cancelled else facts["outcome"]),
        "code": (facts["agent"].partition(" ")[0], facts["mrenclave"])
        == (run.agent, run.mrenclave),
        "caller": run.caller.removesuffix(" (revoked)")
        in (facts["caller"], today.removesuffix(" (revoked)")),
        "data": {*map(tuple, first["inputs"].values())} == inputs,
        "machine": run.attestation.machine in ("", facts["machine"]),
    }
    return [name for name, holds in same.items() if not holds]


def _proof(visit: Visit, receipt_id: str) -> dict[str, Any]:
    trust = visit.tower.trust or broker_log.brokers_trust(visit.broker)
    try:
        found = verify_receipt(run_calls.receipt(visit.broker, receipt_id), trust)
        if found.logged.id != receipt_id:
            raise StrongroomError(Code.PROOF_INVALID, "The broker returned a different receipt.")
    except StrongroomError as error:
        invalid = error.code in (Code.PROOF_INVALID, Code.LOG_REWRITTEN, Code.ATTESTATION_REFUSED)
        return {"id": receipt_id, "error": error, "invalid": invalid}
    names = {
        key: name for entry in found.logged.entries for key, name in entry.get("names", {}).items()
    }
    return {
        "id": receipt_id,
        "error": None,
        "found": found,
        "steps": [
            (step, re.sub("([0-9a-f]{16})[0-9a-f]{48}", r"\1", said)) for step, said in found.steps
        ],
        "facts": findings.facts(found),
        "word": findings.brokers_word(found),
        "broker": found.sealed and findings.broker_facts(found.sealed),
        "stewards_word": findings.STEWARDS_WORD,
        "advice": findings.sealed_advice(found.simulated),
        "pinned": visit.tower.trust and trust.fingerprint,
        "events": [
            log.described(visit, {**entry, "names": names}) for entry in found.logged.entries
        ],
    }
