"""What must hold of a history. Each check yields a sentence for each breach."""

import hashlib
import json
from base64 import b64decode
from collections import Counter, defaultdict

from strongroom_attestation.log.replay import Replay
from strongroom_attestation.receipt.documents import Trust
from strongroom_proto.errors import StrongroomError

_ENDINGS = {
    "SUCCEEDED": "run.succeeded",
    "FAILED": "run.failed",
    "CANCELLED": "run.failed",
    "REFUSED": "run.refused",
}
# What a fault, a budget or a cancellation explains. Any other would send a person the wrong way.
_EXPECTED = {
    *("AGENT_CRASHED", "BROKER_UNREACHABLE", "BUSY", "CANCELLED", "DEADLINE_EXCEEDED"),
    *("INTERRUPTED", "NO_WORKER", "POLICY_REFUSED", "SESSION_ENDED", "STORAGE_FAILED"),
}


def one_final_state(history):
    endings = _by_run(history.logged(*_ENDINGS.values()))
    created = Counter(it["run"] for it in history.logged("run.created"))
    for run in sorted({*created, *history.runs, *(it["run"] for it in history.answers)}):
        record, logged = history.runs.get(run), endings[run]
        if not record or created[run] != 1:
            yield f"{run} was accepted, but has no record or not one run.created."
        elif record["state"] not in _ENDINGS:
            yield f"{run} never ended: it is {record['state']}."
        elif [(it["kind"], it.get("reason", "")) for it in logged] != [
            (_ENDINGS[record["state"]], record["reason"])
        ]:
            yield f"{run} is {record['state']}, but the log has {[it['kind'] for it in logged]}."
    for told in history.answers:
        if (record := history.runs.get(told["run"])) and _contradicts(told, record):
            yield f"A client was told {told}, but the run ended as {record}."


def _contradicts(told, record):
    if "state" in told:
        final = told["state"] in _ENDINGS
        return final and (told["state"], told["reason"]) != (record["state"], record["reason"])
    if "succeeded, but" in told["message"]:
        return record["state"] != "SUCCEEDED"
    if told["reason"] == "STORAGE_FAILED":  # it could not record why, so any failure will do
        return record["state"] == "SUCCEEDED"
    return told["reason"] != record["reason"]


def no_dataset_lost(history):
    sent = defaultdict(set)
    for it in history.uploads:
        sent[it["dataset"]].add(it["sha256"])
        version = f"{it['dataset']}@{it.get('version')}"
        if "version" in it and history.versions.get(version) != it["sha256"]:
            yield f"{version} was acknowledged, but now is {history.versions.get(version)}."
    written = {}
    for run, tag in history.tags().items():
        record, copies = history.runs.get(run, {}), history.requests[tag]["copies"]
        outputs, content = record.get("outputs", []), record.get("result", "") * copies
        written |= dict.fromkeys(outputs, hashlib.sha256(content.encode()).hexdigest())
        if len(outputs) != bool(content):
            yield f"{run} is {record.get('state')}, and has the outputs {outputs}."
    for told in (it for it in history.answers if "output" in it):
        if history.runs.get(told["run"], {}).get("outputs") != [told["output"]]:
            yield f"{told['run']} no longer has its output {told['output']}."
    for version, digest in written.items():
        if history.versions.get(version) != digest:
            yield f"The output {version} is not what its run wrote."
    for version, digest in history.versions.items():
        if version not in written and digest not in sent[version.partition("@")[0]]:
            yield f"{version} is {digest}, which nobody sent."


def no_result_lost(history):
    for told in history.answers:
        kept = history.runs.get(told["run"], {}).get("result")
        if "result" in told and kept != told["result"]:
            yield f"{told['run']} gave {told['result']}, but now gives {kept}."
    for run, tag in history.tags().items():
        record = history.runs.get(run, {})
        digest = history.digests[history.requests[tag]["dataset"]]
        if record.get("state") == "SUCCEEDED" and record["result"].split(".")[::2] != [tag, digest]:
            yield f"{run} has the result {record['result']}, which is not of its task and data."


def no_entry_lost(history):
    """With hashing of its own, so that it shares no mistake with the broker."""
    lines = [it for it in history.log if it.startswith("{")]
    receipts = [json.loads(it) for it in history.receipts]
    held = [(int(index), it) for index, it in history.entries.items()]
    held += [(it["index"], it["entry"]) for receipt in receipts for it in receipt["entries"]]
    for index, entry in held:
        if lines[index : index + 1] != [entry]:
            yield f"A client holds an entry {index} that the log does not."
    roots = _roots(lines)
    for note in {*history.checkpoints, *(it["checkpoint"] for it in receipts)}:
        _, size, root, *_ = note.splitlines()
        if roots.get(int(size)) != b64decode(root):
            yield f"The log does not extend the checkpoint of {size} entries."


def _roots(lines):
    def node(left, right):
        return hashlib.sha256(b"\1" + left + right).digest()

    roots, peaks = {}, []
    for size, line in enumerate(lines, 1):
        root, width = hashlib.sha256(b"\0" + line.encode()).digest(), 1
        while not size & width:
            root, width = node(peaks.pop(), root), width * 2
        peaks.append(root)
        for it in reversed(peaks[:-1]):
            root = node(it, root)
        roots[size] = root
    return roots


def no_key_unlogged(history):
    tags = history.tags()
    released = Counter(tags.get(it["run"]) for it in history.logged("run.released"))
    for tag, executions in _executions(history).items():
        if len(executions) > released[tag]:
            yield f"{executions} could read their data, on {released[tag]} logged releases."
    for it in set(history.keys) - {it["receipt"] for it in history.logged("key.released")}:
        yield f"A client holds the key of {it}, which is not in the log."
    permitted = Counter(tags.get(it["run"]) for it in history.logged("gateway.permitted"))
    for tag, count in Counter(_tag(it["proof"]) for it in history.calls).items():
        if count > permitted[tag]:
            yield f"{count} calls of {tag} arrived, but the log permits {permitted[tag]}."


def no_budget_overspent(history):
    def dataset(tag):
        return history.requests[tag]["dataset"]

    tags, spent = history.tags(), Counter()
    for it in history.proofs():
        spent["runs", dataset(_tag(it)), "by the agents' proofs"] += 1
    for it in history.calls:
        spent["calls_in_month", dataset(_tag(it["proof"])), f"at the server in {it['month']}"] += 1
        spent["calls_in_run", dataset(_tag(it["proof"])), f"at the server from {it['proof']}"] += 1
    for it in history.logged("run.released"):
        spent["runs", dataset(tags[it["run"]]), "in the log"] += 1
    for it in history.logged("gateway.permitted"):
        spent["calls_in_month", dataset(tags[it["run"]]), f"in the log in {it['time'][:7]}"] += 1
    for (what, name, where), count in spent.items():
        if count > (most := history.budgets[name].get(what, count)):
            yield f"{name} has a budget of {most} {what}, but there are {count} {where}."


def nothing_repeated(history):
    """A request without a key is sent once, so this holds for each, however often it is retried."""
    for tag, executions in _executions(history).items():
        if executions[1:]:
            yield f"{tag} was carried out more than once: {executions}."
    tags = history.tags()
    for tag, count in Counter(tags.get(it["run"]) for it in history.logged("run.released")).items():
        if count > 1:
            yield f"{tag} was released {count} times."
    for call, count in Counter((it["proof"], it["number"]) for it in history.calls).items():
        if count > 1:
            yield f"The call {call} arrived {count} times."


def log_verifies(history):
    key = Trust.read(history.trust.encode()).log_key
    try:
        replay = Replay(key, [key.open(it) for it in {*history.checkpoints}])
        for line in history.log:
            replay.read(line.encode())
        replay.finish()
    except StrongroomError as error:
        yield f"The log does not replay: {error}"
    code, said = history.verified["code"], history.verified["said"]
    if code or said["unfinished"] or said["receipts"] < len(history.runs):
        yield f"`verify` of all {len(history.runs)} runs' receipts ended with {code}: {said}"


def recovers_cleanly(history):
    yield from history.mishaps
    for name, output in history.outputs.items():
        for sign in ("Traceback", "\n  Raised "):  # the second is all that an enclave says of one
            if sign in output:
                yield f"{name} printed: {output[output.index(sign) :][:3000]}"
    said = {(it["code"], it["message"]) for it in history.errors}
    said |= {(it["reason"], "in a run's record") for it in history.runs.values() if it["reason"]}
    expected = _EXPECTED | {"STEWARDS_MISSING"} if history.forks else _EXPECTED
    for code, message in sorted(said):
        if code not in expected:
            yield f"No fault explains {code}: {message}"


def no_fork_recorded(history):
    """No fault is dishonest, so none may look to a steward like an operator who cheats."""
    for steward, problems in history.forks.items():
        for problem in problems:
            yield f"{steward} recorded a fork: {problem}"


def _tag(proof):
    return proof.partition(".")[0]


def _executions(history):
    found = defaultdict(list)
    for it in history.proofs():
        found[_tag(it)].append(it)
    return found


def _by_run(entries):
    found = defaultdict(list)
    for it in entries:
        found[it["run"]].append(it)
    return found


ALL = (
    *(one_final_state, no_dataset_lost, no_result_lost, no_entry_lost, no_key_unlogged),
    *(no_budget_overspent, nothing_repeated, log_verifies, recovers_cleanly, no_fork_recorded),
)


def breaches(history):
    return {check.__name__: found for check in ALL if (found := [*check(history)])}
