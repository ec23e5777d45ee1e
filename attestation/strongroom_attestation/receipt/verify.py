"""Decides again what a broker decided, from its receipt. It does no I/O.

1. The entries are in the log, under a checkpoint by the trusted key, and tell one whole story.
2. The broker's root is Intel's, or is the simulated one that the trust file names. If the
   broker is sealed, its own quote and its stewards' cosignatures hold, as `sealed` lists.
3. The quote verifies as of the time, by the collateral of the time.
4. It is bound to the nonce and the enclave's keys, and is of the code that was asked for.
5. The enclave signed a statement of this run, this broker, this task, and these inputs, calls,
   outputs and pieces.
6. A disclosure, if given, opens the statement's commitments, and those of the pieces that left.
7. Each approval is signed, by someone other than the caller, for one commitment.
8. Each policy, asked again about the facts just proved, answers as logged and supports the outcome.
   A refusal is not decided again if the receipt withholds one of its policies.
"""

import json
from dataclasses import dataclass, field
from datetime import datetime
from importlib.metadata import version

from strongroom_attestation import key_release, schemas
from strongroom_attestation.dcap import pki
from strongroom_attestation.dcap.collateral import Collateral
from strongroom_attestation.dcap.quote import Report
from strongroom_attestation.dcap.verify import VerifiedQuote, verify_quote
from strongroom_attestation.log.replay import Entry
from strongroom_attestation.policy import rules
from strongroom_attestation.policy.evaluate import load
from strongroom_attestation.policy.question import Verdict
from strongroom_attestation.receipt import cage, lineage, mandates, pieces
from strongroom_attestation.receipt.decisions import Rehearing
from strongroom_attestation.receipt.documents import Disclosure, Trust, from_base64, invalid
from strongroom_attestation.receipt.logged import Logged, read_receipt
from strongroom_attestation.receipt.sealed import SealedBroker, verify_section
from strongroom_wire import handshake, statement
from strongroom_wire.frames import ProtocolError


@dataclass
class Verified:
    """Filled in by `verify_receipt`, which returns it only if every step passed."""

    logged: Logged
    simulated: bool = False
    sealed: SealedBroker | None = None
    steps: list[tuple[str, str]] = field(default_factory=list)
    quote: VerifiedQuote | None = None
    quote_bytes: bytes = b""
    verdicts: list[Verdict] = field(default_factory=list)  # those that were decided again
    not_reopened: dict[str, str] = field(default_factory=dict)  # each question, and why not
    outputs: dict[str, str] = field(default_factory=dict)  # the commitments that the enclave signed

    @property
    def outcome(self) -> str:
        return str(self.logged.entries[-1]["kind"].partition(".")[2])

    @property
    def exceptions(self) -> list[dict[str, str]]:
        """Those that were relied on. The operator's going along with an owner's is not one."""
        found = {
            (verdict.request.finding, verdict.policy.label(name)): reason
            for verdict in self.verdicts
            if verdict.request.finding and verdict.answer.permitted
            for name in verdict.answer.deciding
            if (reason := verdict.policy.annotations[name].get("reason"))
        }
        return [{"finding": key[0], "id": key[1], "reason": value} for key, value in found.items()]


def verify_receipt(data: bytes, trust: Trust, disclosure: Disclosure | None = None) -> Verified:
    try:
        # 1
        found = Verified(logged := read_receipt(data, trust.log_key))
        count, size = len(logged.entries), logged.checkpoint.size
        origin = trust.log_key.origin
        found.steps.append(("log", f"{count} of its {size} entries, signed by {origin}"))
        if len(logged.checkpoint.signer.history) < len(trust.log_key.history):
            found.steps.append(
                ("log key", "has since been retired; if it may have been stolen, give --log too")
            )

        # 2
        if (root := logged.entries[0]["root"]) not in trust.roots:
            raise invalid(f"The broker's root {root} is not Intel's, and the trust file lacks it.")
        found.simulated = root != pki.INTEL_ROOT.hex()
        found.steps.append(("root", "simulated" if found.simulated else "Intel's"))
        _sealed(found, trust)

        # 3, 4
        appraised = (entry for entry in logged.entries if "collateral" in entry)
        quotes = {entry["index"]: _quote(found, entry) for entry in appraised}
        # 5, 6
        calls = cage.commitments(logged)
        committed = _statement(found, trust, calls)
        result_bytes = _disclosed(found, committed, disclosure)
        pieces.require_in_order(logged, "pieces" in committed)
        emitted = pieces.opened(logged, committed.get("pieces"), disclosure)
        found.steps += pieces.in_words(logged, committed.get("pieces"), disclosure)
        facts = cage.opened(calls, disclosure)
        if disclosure and disclosure.calls:
            beyond = "".join(f", but for {item}" for item in cage.unproved(logged, disclosure))
            found.steps.append(("transcript", f"is of these {len(calls)} calls{beyond}"))
        # 7
        if approvals := cage.approvals(logged):
            found.steps.append(("approvals", f"{len(approvals)} signed, each for one request"))
        found.steps += mandates.steps(logged)
        # 8
        hearing = Rehearing(logged, committed, approvals, result_bytes, facts, emitted)
        if disclosure and "result" in disclosure.values:
            hearing.result_fits = _schemas_that_fit(found, disclosure.values["result"])
        _decisions(found, hearing, quotes)
    except (LookupError, TypeError, ValueError, AttributeError, ProtocolError) as error:
        raise invalid(
            f"The receipt has a log entry that is malformed or inconsistent: {error}."
        ) from None
    return found


def _sealed(found: Verified, trust: Trust) -> None:
    if found.logged.sealed is None:
        if trust.ca:
            message = (
                "The trust file is for a sealed broker, but the receipt has no `sealed` section."
            )
            raise invalid(message, "That section was removed. Get the receipt again.")
        return
    found.sealed = broker = verify_section(found.logged, trust)
    enclave = "a SIMULATED enclave" if found.simulated else "an enclave"
    where = f"in {enclave}, on a machine that was {broker.quote.tcb.status}"
    found.steps.append(("sealed broker", f"{broker.measurement} had this log, {where}"))
    names, size = ", ".join(broker.cosigned), broker.checkpoint.size
    cosigned = f"{names} cosigned the log's first {size} entries at {pki.iso(broker.time)}"
    found.steps.append(("stewards", cosigned))


def _quote(found: Verified, entry: Entry) -> tuple[VerifiedQuote, Report]:
    logged, first = found.logged, found.logged.entries[0]
    attested = logged.find("enclave.attested")
    evidence = json.loads(logged.cited[attested["evidence"]]) | attested if attested else first
    data, nonce = from_base64(evidence["quote"]), bytes.fromhex(evidence["nonce"])
    # A refusal is logged a moment after it is decided.
    decided = [decision["request"]["context"]["time"] for decision in entry.get("decisions", ())]
    at = datetime.fromisoformat([*decided, entry["time"]][0])
    collateral = Collateral(**json.loads(logged.cited[entry["collateral"]]))
    quote = verify_quote(data, collateral, [bytes.fromhex(first["root"])], at)

    if evidence is first:
        bound = key_release.report_data(nonce, from_base64(first["public_key"]), first["resource"])
    else:
        keys = (from_base64(evidence[name]) for name in ("kem_key", "signing_key"))
        bound = handshake.report_data(nonce, *keys)
    report = quote.report
    if not isinstance(report, Report) or report.report_data != bound:
        raise invalid("The quote is not bound to the logged nonce and keys.")
    if report.mrenclave.hex() != first["mrenclave"]:
        raise invalid("The quote is for other code than the run asked for.")
    if not found.quote:
        genuine = f"genuine at {pki.iso(at)}, on a machine that was {quote.tcb.status}"
        found.steps.append(("quote", genuine))
        found.steps.append(("binding", f"to the nonce, the keys and {first['mrenclave']}"))
    found.quote, found.quote_bytes = quote, data
    return quote, report


def _statement(found: Verified, trust: Trust, calls: dict[int, dict[str, str]]) -> dict[str, str]:
    """The commitments that a disclosure can open."""
    logged = found.logged
    if not (released := logged.find("run.released")):
        return {}
    if not (stated := logged.find("run.stated")):
        return {"task": released["task"]}
    first, (attested,) = logged.entries[0], logged.every("enclave.attested")
    envelope, key = stated["statement"], from_base64(attested["signing_key"])
    payload = from_base64(envelope["payload"])
    if statement.verified_envelope(key, payload, envelope["signatures"][0]["sig"]) != envelope:
        raise invalid("The enclave's statement is not in the expected envelope.")
    said = json.loads(payload)
    salt = bytes.fromhex(released["inputs_salt"])
    inputs = statement.commit(salt, statement.canonical(first["inputs"]))
    expected = {"run_id": logged.id, "broker_key": trust.broker_key, "task": released["task"]}
    for name, value in (expected | {"inputs": inputs}).items():
        if said[name] != value:
            raise invalid(f"The enclave signed for another {name.replace('_', ' ')}.")
    if found.outcome == "succeeded" and said["status"] not in ("json", "bytes"):
        raise invalid("The broker gave a result, but the enclave says that it had none.")
    cage.require_whole(calls, said["transcript"])
    if found.outcome == "succeeded":
        found.outputs = said["outputs"]
        lineage.require_written_as_signed(logged, found.outputs)
    made = f"exactly {len(calls)} outside calls"
    if logged.session or logged.find("gateway.delegated"):
        made = f"{len(calls)} calls in this run alone; `what left` adds those of related runs"
    signed = f"this run, task and inputs, and {made}"
    found.steps.append(("statement", f"signed by the enclave, for {signed}"))
    return {name: said[name] for name in ("task", "result", *["pieces"] * ("pieces" in said))}


def _disclosed(found: Verified, committed: dict[str, str], given: Disclosure | None) -> int | None:
    """The result's size, if it is disclosed."""
    if not given:
        return None
    if given.run != found.logged.id:
        raise invalid("The disclosure is for another run.")
    for name, value in given.values.items():
        # HMAC pads and hashes its key, so a salt of another length could stand for the same one.
        salt = given.salts.get(name, b"")
        if len(salt) != 32 or statement.commit(salt, value) != committed.get(name):
            raise invalid(f"That is not the {name} of this run.")
        found.steps.append((name, f"is the {len(value):,} bytes disclosed"))
    return len(given.values["result"]) if "result" in given.values else None


def _schemas_that_fit(found: Verified, result: bytes) -> dict[str, list[str]]:
    """For each policy that was asked about the result, the names of those of its schemas."""
    logged = found.logged
    (stated,), last = logged.every("run.stated"), logged.entries[-1]
    is_json = json.loads(from_base64(stated["statement"]["payload"]))["status"] == "json"
    fitting: dict[str, list[str]] = {}
    for digest in {decision["policy"] for decision in last["decisions"]} - logged.withheld:
        named = rules.schemas([load(logged.cited[digest], logged.cited[last["schema"]])])
        fitting[digest] = [name for name in named if is_json and schemas.fits(named[name], result)]
    if names := {name for names in fitting.values() for name in names}:
        found.steps.append(("result schema", f"it fits {len(names)} that the policies have"))
    return fitting


def _decisions(
    found: Verified, hearing: Rehearing, quotes: dict[int, tuple[VerifiedQuote, Report]]
) -> None:
    sums: dict[tuple[str, str], tuple[int, int]] = {}
    for entry in found.logged.entries:
        hearing.quote = quotes.get(entry["index"], hearing.quote)
        for action, permitted, again, of in hearing.hear(entry):
            key = f"policy: {action}", "permitted" if permitted else "refused"
            before = sums.get(key, (0, 0))
            sums[key] = before[0] + again, before[1] + of
    versions = {entry["cedar"] for entry in found.logged.entries if "cedar" in entry}
    others = sorted(versions - {version("cedarpy")})
    cedar = "".join(f", first by cedarpy {other}" for other in others)
    for (step, answer), (again, of) in sums.items():
        found.steps.append((step, f"{answer}; {again} of {of} decisions made again{cedar}"))
    found.verdicts, found.not_reopened = hearing.verdicts, hearing.not_reopened
