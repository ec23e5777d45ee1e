"""A question for a policy, in the terms of schema.cedarschema."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from functools import lru_cache
from typing import Any

from strongroom_attestation.dcap.quote import Report
from strongroom_attestation.dcap.verify import VerifiedQuote

NO_AGENT = "agent-none"  # of an enclave that someone else launched
AUTHOR = "author"  # the finding of a `failure` question, when an author of the agent asks


class Action(StrEnum):
    RUN = "run"
    RESULT = "result"
    DIAGNOSTICS = "diagnostics"
    FAILURE = "failure"
    INSPECT = "inspect"
    TRANSCRIPT = "transcript"
    RELEASE = "release"
    ACCEPT = "accept"
    CALL = "call"
    APPROVE = "approve"
    CONTINUE = "continue"
    DERIVE = "derive"
    WRITE = "write"
    GET = "get"
    DELEGATE = "delegate"
    REVEAL = "reveal"


PERIODS = ("hour", "day", "month")
RUN_COUNTS = tuple(f"runs_in_{period}" for period in PERIODS)
CALL_COUNTS = tuple(
    f"{what}_in_{period}" for what in ("calls", "bytes") for period in ("run", *PERIODS)
)
TOTAL_RUNS = "runs_in_total"  # which only a permit's own counter counts
TOTAL_REVEALS = "reveals_in_total"
# Of distinct tokens. Only permits' own counters count these.
REVEAL_COUNTS = (TOTAL_REVEALS, *(f"reveals_in_{period}" for period in PERIODS))
COUNTER_FACTS = {
    "runs": "run_counts",
    "calls": "call_counts",
    "bytes": "byte_counts",
    "reveals": "reveal_counts",
}
CALL_FACTS = frozenset({"destination", "call_counts", *CALL_COUNTS})
# The first release's receipts have a schema without these, and decisions that do not state them.
LATER_FACTS = frozenset({"run_approved", "result_detected", "output_name", *COUNTER_FACTS.values()})
# What the agent chose. The log has only commitments to these.
CHOSEN = {
    Action.RESULT: frozenset({"result_bytes", "result_fits", "result_detected"}),
    Action.CALL: frozenset(
        {
            "method",
            "path",
            "tool",
            "arguments",
            "numbers",
            "request_bytes",
            "detected",
            "byte_counts",
            *CALL_COUNTS[4:],
        }
    ),
}


@dataclass(frozen=True)
class EnclaveFacts:
    agent: str
    measurement: str
    signer: str
    product_id: int
    svn: int
    debug: bool
    simulated: bool


@dataclass(frozen=True)
class MachineFacts:
    tcb_status: str
    advisories: tuple[str, ...]
    tcb_explained: bool
    tcb_evaluation_number: int
    machine: str


_NO_MACHINE = MachineFacts("", (), False, 0, "")


@dataclass(frozen=True)
class CallFacts:
    destination: str
    detected: Sequence[str] = ()
    method: str = ""
    path: str = ""
    tool: str = ""
    arguments: Mapping[str, str] = field(default_factory=dict)
    numbers: Mapping[str, int] = field(default_factory=dict)
    request_bytes: int = 0


@dataclass(frozen=True)
class Request:
    principal: str
    action: Action
    dataset: str | None  # or a secret's id. None for a run on a task alone
    version: int
    caller: str
    time: datetime
    run_number: int
    result_bytes: int
    enclave: EnclaveFacts
    machine: MachineFacts | None  # None until there is a quote
    own_policy: bool  # False when the operator is asked about what an owner decides
    finding: str = ""
    counts: Mapping[str, int] = field(default_factory=dict)  # by fact, or by a counter's tag
    approved: bool = False
    result_fits: Sequence[str] = ()
    call: CallFacts | None = None
    derived: bool = False
    run_approved: bool = False
    result_detected: Sequence[str] = ()
    output_name: str = ""
    undeclared: frozenset[str] = frozenset()  # facts that the policy's schema does not have

    def to_cedar(self) -> dict[str, Any]:
        return {
            "principal": _entity("Caller", self.principal),
            "action": _entity("Action", self.action),
            "resource": _entity(*resource_of(self.dataset)),
            "context": self.context,
        }

    @property
    def context(self) -> dict[str, Any]:
        facts = {
            **vars(self.enclave),
            **vars(self.machine or _NO_MACHINE),
            **{name: self.counts.get(name, 0) for name in RUN_COUNTS},
            **self._of_the_call(),
            "agent": _entity("Agent", self.enclave.agent),
            "caller": _entity("Caller", self.caller),
            "time": cedar_time(self.time),
            "version": self.version,
            "derived": self.derived,
            "run_number": self.run_number,
            "result_bytes": self.result_bytes,
            "finding": self.finding,
            "approved": self.approved,
            "run_approved": self.run_approved or (self.approved and self.action == Action.RUN),
            "result_fits": list(self.result_fits),
            "result_detected": list(self.result_detected),
            "run_counts": _entity("Counts", "run_counts"),
        }
        if self.action == Action.GET:
            facts["output_name"] = self.output_name
        if self.action == Action.REVEAL:
            facts["reveal_counts"] = _entity("Counts", "reveal_counts")
        return {name: value for name, value in facts.items() if name not in self.undeclared}

    @property
    def counters(self) -> dict[str, int]:
        return {tag: count for tag, count in self.counts.items() if "/" in tag}

    def entities(self) -> list[dict[str, Any]]:
        tagged: dict[tuple[str, str], Any] = {}
        for tag, count in self.counters.items():
            tagged.setdefault(("Counts", counter_fact(tag)), {})[tag] = count
        if self.call and self.call.tool:
            tagged["Texts", "arguments"] = self.call.arguments
            tagged["Numbers", "arguments"] = self.call.numbers
        return [
            {"uid": _entity(*uid), "attrs": {}, "parents": [], "tags": tags}
            for uid, tags in tagged.items()
        ]

    def _of_the_call(self) -> dict[str, Any]:
        if not self.call:
            return {}
        return vars(self.call) | {
            **{name: self.counts.get(name, 0) for name in CALL_COUNTS},
            "destination": _entity("Destination", self.call.destination),
            "detected": list(self.call.detected),
            "arguments": _entity("Texts", "arguments"),
            "numbers": _entity("Numbers", "arguments"),
            "call_counts": _entity("Counts", "call_counts"),
            "byte_counts": _entity("Counts", "byte_counts"),
        }


def facts_of(quote: VerifiedQuote, report: Report, agent: str) -> tuple[EnclaveFacts, MachineFacts]:
    enclave = EnclaveFacts(
        agent=agent,
        measurement=report.mrenclave.hex(),
        signer=report.mrsigner.hex(),
        product_id=report.product_id,
        svn=report.svn,
        debug=report.debug,
        simulated=quote.simulated,
    )
    tcb, ppid = quote.tcb, quote.platform.ppid.hex()
    return enclave, MachineFacts(
        tcb.status, tcb.advisories, tcb.explained, quote.evaluation_number, ppid
    )


def counter_fact(tag: str) -> str:
    return COUNTER_FACTS[tag.partition("_")[0]]


def resource_of(identifier: str | None) -> tuple[str, str]:
    if not identifier:
        return "Task", "alone"
    return "Secret" if identifier.startswith("secret-") else "Dataset", identifier


@lru_cache(16)
def cedar_time(time: datetime) -> str:
    return time.astimezone(UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def _entity(kind: str, identifier: str) -> dict[str, str]:
    return {"type": kind, "id": identifier}
