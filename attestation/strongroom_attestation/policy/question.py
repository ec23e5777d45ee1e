"""Puts one question to the operator's policy and to each dataset's, apart. All must permit.

The broker decides with this, and an auditor decides again with it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from strongroom_attestation.policy import counters, exceptions
from strongroom_attestation.policy.evaluate import Answer, Policy
from strongroom_attestation.policy.request import (
    CALL_COUNTS,
    CHOSEN,
    RUN_COUNTS,
    Action,
    CallFacts,
    EnclaveFacts,
    MachineFacts,
    Request,
)

OPERATOR = "operator"
SPENT = (Action.RUN, Action.CALL)  # from the budgets of a run's parents too
_WITH_A_FINDING = (Action.APPROVE, Action.INSPECT, Action.FAILURE)
_FURTHER = (Action.CALL, Action.DERIVE, Action.WRITE, Action.DELEGATE, Action.REVEAL)

Decision = dict[str, Any]  # a verdict, as the log has it


@dataclass(frozen=True)
class Input:
    """A version of a dataset, or of a secret. Version 0 stands for several, or for none yet."""

    dataset_id: str
    dataset: str
    version: int
    derived: bool = False  # the run has only something that was made from it
    several: tuple[int, ...] = ()  # those that version 0 stands for, where they were kept

    @property
    def versions(self) -> set[int]:
        return {self.version, *self.several} - {0}


def bound_by(inputs: Sequence[Input], more: Iterable[Input]) -> list[Input]:
    """What binds a run that has `inputs`, once it also has something made from `more`."""
    given = {
        (dataset.dataset_id, dataset.version): dataset for dataset in inputs if not dataset.derived
    }
    derived: dict[str, Input] = {}
    for binding in (*inputs, *more):
        if given.keys().isdisjoint(
            {(binding.dataset_id, binding.version), (binding.dataset_id, 0)}
        ):
            before = derived.get(binding.dataset_id, binding)
            version = binding.version if before.version == binding.version else 0
            several = () if version else tuple(sorted(before.versions | binding.versions))
            derived[binding.dataset_id] = replace(
                binding, derived=True, version=version, several=several
            )
    return [*given.values(), *(derived[dataset_id] for dataset_id in sorted(derived))]


@dataclass(frozen=True)
class Question:
    action: Action
    principal: str
    caller: str
    inputs: Sequence[Input]
    enclave: EnclaveFacts
    machine: MachineFacts | None  # None only asks whether a launch is worth while
    run_numbers: Mapping[str, int]  # by dataset id, or OPERATOR for a task alone
    time: datetime
    result_bytes: int = 0
    counts: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # keyed as run_numbers
    approved: bool = False
    result_fits: Sequence[str] = ()
    call: CallFacts | None = None
    finding: str = ""
    # Keyed as run_numbers. A dataset that a child brought has that child's approval.
    run_approved: Sequence[str] = ()
    result_detected: Sequence[str] = ()
    # The runs whose agents called this one, nearest first. Its runs and calls are theirs too.
    parents: Sequence["Question"] = ()
    output_name: str = ""  # for a download, the name under which the agent wrote the files

    def with_run_approved(self) -> "Question":
        parents = [parent.with_run_approved() for parent in self.parents]
        return replace(self, run_approved=sorted(self.run_numbers), parents=parents)


class Edition(NamedTuple):
    version: int
    policy: Policy


@dataclass(frozen=True)
class Verdict:
    scope: str
    policy_version: int
    policy: Policy
    subject: Input | None
    request: Request
    answer: Answer
    height: int = 0  # 1 if it was asked as of the parent, 2 as of the parent's, and so on

    def for_the_log(self) -> Decision:
        request, closed = self.request.to_cedar(), CHOSEN.get(self.request.action, ())
        request["context"] |= dict.fromkeys(request["context"].keys() & closed)
        request["context"]["advisories"] = list(request["context"]["advisories"])
        counts = {tag: n for tag, n in self.request.counters.items() if not tag.startswith("bytes")}
        optional = {"height": self.height, "counts": counts}
        return {
            "scope": self.scope,
            "policy_version": self.policy_version,
            "policy": self.policy.sha256,
            "request": request,
            "before_quote": self.request.machine is None,
            "permitted": self.answer.permitted,
            # Which statements matched a call or a result would spell out its content.
            "by": [] if closed else sorted(map(self.policy.label, self.answer.deciding)),
        } | {name: value for name, value in optional.items() if value}


def decide(question: Question, policy_of: Callable[[str], Edition]) -> list[Verdict]:
    verdicts = _decide(question, policy_of, 0)
    shared = "action", "principal", "time", "approved", "call"
    same = {name: getattr(question, name) for name in shared}
    for height, parent in enumerate(question.parents if question.action in SPENT else (), 1):
        verdicts += _decide(replace(parent, **same), policy_of, height)
    return verdicts


def _decide(question: Question, policy_of: Callable[[str], Edition], height: int) -> list[Verdict]:
    verdicts = []
    # A run that began on a task alone stays under the operator's terms for that.
    subjects: list[Input | None] = [None] if OPERATOR in question.run_numbers else []
    for subject in [*subjects, *dict.fromkeys(question.inputs)] or [None]:
        counted = subject.dataset_id if subject else OPERATOR
        asking = partial(
            Request,
            principal=question.principal,
            action=question.action,
            dataset=subject.dataset_id if subject else None,
            version=subject.version if subject else 0,
            caller=question.caller,
            time=question.time,
            run_number=question.run_numbers[counted],
            result_bytes=question.result_bytes,
            enclave=question.enclave,
            machine=question.machine,
            finding=question.finding,
            output_name=question.output_name,
            run_approved=counted in question.run_approved,
            result_detected=question.result_detected,
            approved=question.approved,
            result_fits=question.result_fits,
            call=question.call,
            derived=bool(subject and subject.derived),
        )
        for scope in (subject.dataset_id, OPERATOR) if subject else (OPERATOR,):
            version, policy = policy_of(scope)
            policy = policy.for_any_version if subject and not subject.version else policy
            request = asking(
                own_policy=scope != OPERATOR or not subject,
                counts=_counts_for(policy, question, question.counts.get(counted, {})),
                undeclared=policy.undeclared,
            )
            answers = [(request, policy.decide(request)), *exceptions.decide(policy, request)]
            verdicts += [
                Verdict(scope, version, policy, subject, *answered, height) for answered in answers
            ]
    return verdicts


def _counts_for(policy: Policy, question: Question, counts: Mapping[str, int]) -> dict[str, int]:
    """The shared counts, and this policy's own counters.

    A run that began before a counter did has not spent it. It may go on and be read under a grant
    to run, as when that replaces another, but it gains no further ability.
    """
    whose = policy, question.caller, question.enclave.measurement
    tags = sorted(counters.tags_for(*whose))
    found = {name: count for name, count in counts.items() if "/" not in name}
    if question.action not in _FURTHER:
        found |= dict.fromkeys(sorted(counters.tags_for(*whose, only=Action.RUN)), 0)
    return found | {tag: counts[tag] for tag in tags if tag in counts}


def questions_in(decisions: Sequence[Decision]) -> Iterator[tuple[Question, list[Decision]]]:
    """Each question that logged decisions say that they answer, on their own word."""
    groups: dict[str, dict[int, list[Decision]]] = {}
    action = ""
    for decision in decisions:
        asked = decision["request"]["action"]["id"]
        action = action if asked == Action.ACCEPT else asked
        groups.setdefault(action, {}).setdefault(decision.get("height", 0), []).append(decision)
    for action, heights in groups.items():
        own, *parents = (_question(Action(action), group) for group in heights.values())
        yield (
            replace(own, parents=parents),
            [logged for of_a_run in heights.values() for logged in of_a_run],
        )


def _question(action: Action, group: list[Decision]) -> Question:
    first, requests = group[0]["request"], [decision["request"] for decision in group]
    facts = first["context"] | {"agent": first["context"]["agent"]["id"]}
    facts["advisories"] = tuple(facts["advisories"])
    enclave, machine = (
        {member.name: facts[member.name] for member in fields(kind)}
        for kind in (EnclaveFacts, MachineFacts)
    )
    held = [
        (request["resource"]["id"], request["context"])
        for request in requests
        if request["resource"]["type"] != "Task"
    ]
    contexts = dict(held) | ({OPERATOR: facts} if first["resource"]["type"] == "Task" else {})
    counts = {
        scope: {name: context.get(name) or 0 for name in RUN_COUNTS + CALL_COUNTS}
        for scope, context in contexts.items()
    }
    for decision in group:
        resource = decision["request"]["resource"]
        scope = OPERATOR if resource["type"] == "Task" else resource["id"]
        counts[scope] |= decision.get("counts", {})
    return Question(
        action=action,
        principal=first["principal"]["id"],
        caller=facts["caller"]["id"],
        inputs=[
            Input(scope, "", context["version"], context["derived"]) for scope, context in held
        ],
        enclave=EnclaveFacts(**enclave),
        machine=None if group[0]["before_quote"] else MachineFacts(**machine),
        run_numbers={scope: context["run_number"] for scope, context in contexts.items()},
        time=datetime.fromisoformat(facts["time"]),
        counts=counts,
        run_approved=[scope for scope, context in contexts.items() if context.get("run_approved")],
        approved=facts["approved"],
        finding=facts["finding"] if action in _WITH_A_FINDING else "",
        output_name=facts.get("output_name", ""),
        result_fits=facts["result_fits"] or (),
        call=CallFacts(facts["destination"]["id"]) if action == Action.CALL else None,
    )
