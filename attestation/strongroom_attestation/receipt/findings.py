"""A verified receipt in words, for the terminal and for reports alike."""

from collections.abc import Iterable
from typing import Any

from strongroom_attestation.dcap.pki import iso
from strongroom_attestation.log.activity import Activity
from strongroom_attestation.log.replay import Entry
from strongroom_attestation.receipt import lineage, pieces
from strongroom_attestation.receipt.sealed import SealedBroker
from strongroom_attestation.receipt.verify import Verified

UNWITNESSED = "the times, and that the broker has shown everyone the same history of its log"
WORD = [
    "that the agent's quote was fresh, and that the broker had no newer collateral",
    "that the log has every run, and that these policies were the ones in force",
    "names, who the caller was, who the owners were, and how many runs the caller had had",
    "that the datasets with these ids hold what their owners sealed",
]
WORD_BEYOND_THE_LOG = [
    WORD[0],
    "that the log has every run",
    "the names of datasets and agents, and that each identity held its own key",
    WORD[3],
]
WORKERS_WORD = "The backend and the jail are the worker's claim."
STEWARDS_WORD = [
    "the times",
    "that the log has one history, unless they accepted a restore, which `broker.restored` records",
]
_EVENTS = {
    "broker.unlocked": "The stewards unlocked the broker",
    "broker.restored": "The broker was restored",
    "run.created": "The run was asked for",
    "enclave.attested": "An enclave proved its code",
    "enclave.rejected": "An enclave's proof was rejected",
    "run.released": "The task and the keys went to the enclave",
    "gateway.permitted": "A call went out",
    "gateway.delegated": "The agent called another agent",
    "run.joined": "That agent's datasets came to bind this run",
    "outputs.written": "What the agent wrote was kept",
    "dataset.read": "A dataset was downloaded",
    "gateway.handled": "The gateway answered an MCP client itself",
    "gateway.denied": "A call was refused",
    "gateway.answered": "The agent had its reply",
    "alert.raised": "An alert was raised",
    "approval.requested": "The run paused for an approver",
    "approval.shown": "An approver saw the request",
    "approval.granted": "An approver signed for it",
    "approval.denied": "An approver denied it",
    "approval.lapsed": "The request for approval ended unanswered",
    "pieces.released": "Pieces went to the caller",
    "pieces.withheld": "A policy needs the whole result, so no more pieces left",
    "run.stated": "The enclave signed its outcome",
    "run.succeeded": "The result went to the caller",
    "run.failed": "The run failed",
    "run.refused": "The run was refused",
    "run.read": "A stored part of a run was read",
    "pseudonyms.fixed": "The columns that a dataset hides were fixed",
    "pseudonyms.revealed": "The tokens in a result were revealed",
    "key.released": "The keys went to an enclave outside the jail",
    "key.refused": "A release to an outside enclave was refused",
    "call.refused": "A call was refused",
}


def facts(found: Verified) -> dict[str, Any]:
    entries, quote = found.logged.entries, found.quote
    first, earlier = entries[0], found.logged.earlier
    inputs = dict.fromkeys(map(tuple, first.get("inputs", {}).values()))
    names = {key: value for entry in entries for key, value in entry.get("names", {}).items()}
    bound = lineage.binding_datasets(found.logged) if "inputs" in first else []
    derived_from = [dataset.dataset_id for dataset in bound if dataset.derived]
    approvals = found.logged.every("approval.granted")
    written = (found.logged.find("outputs.written") or {}).get("versions", {})
    worker = (found.logged.find("run.released") or {}).get("worker") or {}

    def described(versions: Iterable[Any]) -> list[str]:
        return [f"{names[dataset]}@{version} ({dataset})" for dataset, version in versions]

    return {
        "id": found.logged.id,
        "outcome": found.outcome,
        "reason": entries[-1].get("reason", ""),
        "asked_for": " ".join(first.get(key, "") for key in ("method", "part", "run")).strip()
        * ("method" in first),
        "time": f"{first['time'][:19]}Z",
        "caller": names.get(first["actor"], ""),
        "caller_id": first["actor"],
        "agent": names.get(first.get("agent"), "an outside enclave" * ("resource" in first)),
        "mrenclave": first.get("mrenclave", ""),
        "data": described(inputs),
        "also_bound_by": [f"{names[dataset]} ({dataset})" for dataset in derived_from],
        "data_written_by": list(dict.fromkeys(first.get("sources", {}).values())),
        "session": found.logged.session,
        "earlier_calls": earlier.runs if earlier else None,
        "latest_earlier_calls": list(earlier.latest) if earlier else [],
        "called_by": [parent["run"] for parent in first.get("parents", ())[:1]],
        "called": [entry["child"] for entry in found.logged.every("gateway.delegated")],
        "wrote": described(written.values()),
        "machine": quote.platform.ppid.hex() if quote else "",
        "tcb_status": quote.tcb.status if quote else "",
        "advisory_ids": list(quote.tcb.advisories) if quote else [],
        "backend": worker.get("backend", ""),
        "jail": worker.get("jail", ""),
        "permitted_by": permits(found),
        "approved_by": list(dict.fromkeys(entry["names"][entry["actor"]] for entry in approvals)),
        "alerts": [entry["problem"] for entry in found.logged.every("alert.raised")],
        "what_left": what_left(found),
    }


def broker_facts(broker: SealedBroker) -> dict[str, Any]:
    return {
        "measurement": broker.measurement,
        "settings": broker.settings,
        "machine": broker.quote.platform.ppid.hex(),
        "tcb_status": broker.quote.tcb.status,
        "advisory_ids": list(broker.quote.tcb.advisories),
        "stewards": [*map(str, broker.council.stewards)],
        "threshold": broker.council.threshold,
        "cosigned_by": list(broker.cosigned),
        "cosigned_at": iso(broker.time),
        "cosigned_entries": broker.checkpoint.size,
    }


def sealed_advice(simulated: bool) -> list[str]:
    """What a sealed broker's receipt leaves its reader to do, and to know."""
    advice = [
        "Compare the broker's measurement and the stewards' keys with those that the stewards "
        "publish: anyone can build an enclave and name stewards.",
        "The broker's quote is of the release that gave out the receipt. The log's "
        "`broker.unlocked` entries say which release served when.",
    ]
    if simulated:
        advice.append("The broker's enclave was SIMULATED, so its operator could make that quote.")
    return advice


def permits(found: Verified) -> list[str]:
    entries = found.logged.entries
    endings = ".released", ".read", ".revealed"
    releases = (entry for entry in entries if entry["kind"].endswith(endings))
    decisions = (decision for entry in releases for decision in entry["decisions"])
    return list(dict.fromkeys(by for decision in decisions for by in decision["by"]))


def what_left(found: Verified) -> str:
    logged = found.logged
    parts = _outgoing(logged.own)
    if batches := len(logged.every("pieces.released")):
        parts.append(f"{pieces.count_of(batches)} of pieces, to the caller")
    parts.append(_last_to_leave(found))
    if logged.find("gateway.delegated"):
        parts.append(f"from the agents that it called, {_summed(logged.children)}")
    if logged.session and not logged.earlier:
        parts.append(f"from any earlier calls of its session, {_summed(None)}")
    elif logged.earlier and (count := logged.earlier.runs):
        calls = f"{count} earlier call{'s' * (count > 1)}"
        parts.append(f"from {calls} of its session, {_summed(logged.earlier)}")
    return "; ".join(parts)


def _outgoing(activity: Activity) -> list[str]:
    calls = [f"{count} call{'s' * (count > 1)} to {url}" for url, count in activity.sent.items()]
    return calls + [f"{activity.shown} shown for approval"] * bool(activity.shown)


def _summed(activity: Activity | None) -> str:
    if not activity:
        return "whatever their own receipts show, as this one has no sum of it"
    return " and ".join(_outgoing(activity)) or "no outside call"


def _last_to_leave(found: Verified) -> str:
    last = found.logged.entries[-1]
    if last["kind"] == "run.read":
        return f"the {last['part']} of {last['run']}"
    if last["kind"] == "pseudonyms.revealed":
        return f"the values of the tokens in the result of {last['run']}"
    if last["kind"] == "key.released":
        return f"{last['resource']} itself, to an enclave outside the jail"
    if last["kind"] == "dataset.read":
        return "the dataset's files, in the clear"
    if found.outcome == "succeeded":
        called = "parents" in found.logged.entries[0]
        return f"a result, to the {'agent that called it' if called else 'caller'}"
    if found.logged.find("run.released"):
        return "an error code; the enclave had held the data"
    return "nothing"


def event(entry: Entry) -> str:
    """Of any entry, verified or not."""
    what = _EVENTS.get(entry["kind"]) or entry["kind"].replace(".", " ").capitalize()
    details = (entry[key] for key in ("action", "url", "reason", "problem") if key in entry)
    accepted = [f"accepted by {', '.join(entry['stewards'])}"] if "stewards" in entry else []
    return ": ".join([what, *map(str, details), *accepted])


def timeline(found: Verified) -> list[dict[str, Any]]:
    return [
        {
            "time": f"{entry['time'][:23].replace('T', ' ')} UTC",
            "event": event(entry),
            "log_entry": entry["index"],
        }
        for entry in found.logged.entries
    ]


def not_decided_again(found: Verified) -> list[str]:
    return [f"{question}, which {why}" for question, why in found.not_reopened.items()]


def brokers_word(found: Verified, with_log: bool = False) -> list[str]:
    word = [UNWITNESSED] * (not found.sealed) + (WORD_BEYOND_THE_LOG if with_log else WORD)
    if found.logged.find("gateway.permitted"):
        word.append("what the scanner found, the budgets' counts, and where each call really went")
    if lineage.relatives(found.logged):
        word.append("which datasets bound related runs, unless their receipts are --linked")
    if (found.logged.earlier or found.logged.children) and not with_log:
        word.append("what a session's earlier calls and other agents sent, unless given a --log")
    if withheld := ", ".join(sorted(found.logged.withheld)):
        word.append(
            "why it was refused: only their owners and auditors get the policies and the "
            f"signatures whose hashes are {withheld}"
        )
    if found.logged.find("approval.granted"):
        word.append("which approver each key belongs to")
    if not found.quote:
        word.append("all that is said of the enclave and the machine, as no quote was verified")
    return word


def restores(times: list[str]) -> list[str]:
    return [
        f"The broker was restored from a backup at {time}. Whatever happened between that backup "
        "and the restore is not in this log."
        for time in times
    ]
