"""A receipt's outside calls and approvals: that none is missing, and what each was."""

import json
from collections.abc import Mapping
from typing import Any

from strongroom_attestation.approval import Answer
from strongroom_attestation.log.replay import Entry
from strongroom_attestation.receipt.documents import Disclosure, from_base64, invalid
from strongroom_attestation.receipt.logged import Logged
from strongroom_wire import statement

PARTS = ("request", "outgoing", "facts", "reply")


def commitments(logged: Logged) -> dict[int, dict[str, str]]:
    """For each call, by its number, those of its parts."""
    calls: dict[int, dict[str, str]] = {}
    for entry in (entry for entry in logged.entries if entry["kind"].startswith("gateway.")):
        parts = calls.setdefault(entry["call"], {})
        if (entry["kind"] == "gateway.answered") != bool(parts) or "reply" in parts:
            raise invalid(
                f"Call {entry['call']} does not have exactly one decision followed by at most one "
                "reply."
            )
        parts |= {name: entry[name] for name in PARTS if name in entry}
    return calls


def require_whole(calls: Mapping[int, Mapping[str, str]], signed: str) -> None:
    pairs = [[calls[number]["request"], calls[number].get("reply", "")] for number in sorted(calls)]
    if sorted(calls) != list(range(1, len(calls) + 1)) or statement.transcript(pairs) != signed:
        raise invalid("The enclave signed for other outside calls than the log shows.")


def opened(calls: Mapping[int, Mapping[str, str]], given: Disclosure | None) -> dict[int, Any]:
    """The facts on which each call was decided, if this is a transcript."""
    if not given or not (given.calls or "transcript" in given.salts):
        return {}
    if len(salt := given.salts.get("transcript", b"")) != 32:
        raise invalid("The transcript lacks its salt.")
    for number, committed in calls.items():
        for name, commitment in committed.items():
            value = given.calls.get(number, {}).get(name)
            own_salt = statement.call_salt(salt, number, name)
            if value is None or statement.commit(own_salt, value) != commitment:
                raise invalid(f"That is not the {name} of call {number} of this run.")
    return {n: json.loads(given.calls[n]["facts"]) for n, call in calls.items() if "facts" in call}


def unproved(logged: Logged, given: Disclosure) -> list[str]:
    """What a transcript has beyond the receipt, as a reply can outlast a run that is stopped."""
    calls = commitments(logged)
    found = [
        f"the {name} of call {number}"
        for number, parts in given.calls.items()
        for name in parts
        if name not in calls.get(number, ())
    ]
    if found and logged.find("run.succeeded"):
        raise invalid(f"The receipt does not have {found[0]}.")
    return found


def approvals(logged: Logged) -> dict[tuple[str, str], Entry]:
    """Those that were granted, by action and commitment, each under its approver's signature."""
    asked, found = {entry["approval"]: entry for entry in logged.every("approval.requested")}, {}
    for entry in logged.every("approval.granted", "approval.denied"):
        request, granted = asked.pop(entry["approval"]), entry["kind"] == "approval.granted"
        action, commitment = request["action"], request["commitment"]
        answer = Answer(entry["approval"], logged.id, action, commitment, granted)
        signature = from_base64(entry["envelope"]["signatures"][0]["sig"])
        if answer.verified_envelope(entry["certificate"], signature) != entry["envelope"]:
            raise invalid("An approver's answer is not in the expected envelope.")
        if entry["actor"] == logged.entries[0]["actor"]:
            raise invalid("The caller approved their own run.")
        if granted:
            found[action, commitment] = entry
    return found
