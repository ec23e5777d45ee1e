"""Asks a receipt's policies again, about the facts that its other steps have proved."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from strongroom_attestation.dcap.quote import Report
from strongroom_attestation.dcap.verify import VerifiedQuote
from strongroom_attestation.log.replay import Entry
from strongroom_attestation.policy import early
from strongroom_attestation.policy.evaluate import load
from strongroom_attestation.policy.question import (
    OPERATOR,
    SPENT,
    Edition,
    Input,
    Question,
    Verdict,
    bound_by,
    decide,
    questions_in,
)
from strongroom_attestation.policy.request import CHOSEN, NO_AGENT, Action, CallFacts, facts_of
from strongroom_attestation.receipt import lineage
from strongroom_attestation.receipt.documents import invalid
from strongroom_attestation.receipt.logged import Logged
from strongroom_attestation.receipt.story import is_refusal

_MUST_PERMIT = {
    "run.released": [Action.RUN],
    "run.succeeded": [Action.RESULT],
    "pieces.released": [Action.RESULT],
    "key.released": [Action.RELEASE],
    "gateway.permitted": [Action.CALL],
    "gateway.delegated": [Action.DELEGATE],
    "outputs.written": [Action.DERIVE, Action.WRITE],
    "approval.shown": [Action.APPROVE],
    "approval.granted": [Action.APPROVE],
    "approval.denied": [Action.APPROVE],
    "dataset.read": [Action.GET],
}


def _is_of_pieces(entry: Entry) -> bool:
    is_read_again = entry["kind"] == "run.read" and entry.get("part") == "pieces"
    return bool(entry["kind"] == "pieces.released" or is_read_again)


@dataclass
class Rehearing:
    logged: Logged
    committed: Mapping[str, str]  # the task and the result
    approvals: Mapping[tuple[str, str], Entry]
    result_bytes: int | None  # if it is disclosed, as are the next
    calls: Mapping[int, Any]
    emitted: Sequence[int] | None  # the size of the pieces so far, for each batch
    quote: tuple[VerifiedQuote, Report] | None = None  # the latest so far
    result_fits: Mapping[str, list[str]] = field(default_factory=dict)  # each policy's schemas
    verdicts: list[Verdict] = field(default_factory=list)  # those that were decided again
    not_reopened: dict[str, str] = field(default_factory=dict)  # each question, and why not

    def hear(self, entry: Entry) -> Iterator[tuple[Action, bool, int, int]]:
        """For each question: its answer, and how many of its decisions were made again."""
        decisions = entry.get("decisions", [])
        asked = list(questions_in(decisions))
        self._require_support(entry, [question for question, _ in asked])
        # A receipt need not have all the policies of a refusal.
        is_withheld = any(decision["policy"] in self.logged.withheld for decision in decisions)
        for question, group in asked:
            again = [] if is_withheld else self._decided_again(entry, question, group)
            self.verdicts += again
            permitted = all(decision["permitted"] for decision in group)
            yield question.action, permitted, len(again), len(group)

    def _decided_again(self, entry: Entry, question: Question, group: list[Entry]) -> list[Verdict]:
        cited, editions = self.logged.cited, {}
        for decision in group:
            policy = load(cited[decision["policy"]], cited[entry["schema"]])
            editions[decision["scope"]] = Edition(decision["policy_version"], policy)
        disclosed, closed = self._disclosed(question, entry)
        proved = self._proved(disclosed, entry)
        scopes = {
            given.dataset_id for question in (proved, *proved.parents) for given in question.inputs
        }
        if editions.keys() != {OPERATOR, *scopes}:
            raise invalid(f"Entry {entry['index']} does not have a decision from each policy.")
        verdicts = decide(proved, editions.__getitem__)
        if _is_of_pieces(entry) and any(map(early.needs_the_whole, verdicts)):
            raise invalid(f"Entry {entry['index']} lets pieces out before policy could decide.")
        return list(self._compared(entry, verdicts, group, closed))

    def _require_support(self, entry: Entry, asked: list[Question]) -> None:
        kind, decisions = entry["kind"], entry.get("decisions")
        if actions := _MUST_PERMIT.get(kind):
            time = datetime.fromisoformat(entry["time"]).replace(microsecond=0)
            exact = all(
                member.machine for question in asked for member in (question, *question.parents)
            )
            quoted = self.quote or Action.GET in actions
            attested = actions == [Action.APPROVE] or (exact and quoted)
            given = [(question.action, question.time) for question in asked]
            lacking = given != [(action, time) for action in actions] or not attested
        else:
            needed = {entry.get("part")} & {Action.RESULT, Action.TRANSCRIPT, Action.FAILURE}
            needed |= {Action.RESULT} if _is_of_pieces(entry) else set()
            needed = needed if kind == "run.read" else set()
            needed |= {Action.RESULT, Action.REVEAL} if kind == "pseudonyms.revealed" else set()
            lacking = bool(needed - {question.action for question in asked})
        if lacking:
            raise invalid(f"Entry {entry['index']} lacks the decision that it needs.")
        if decisions and all(decision["permitted"] for decision in decisions) == is_refusal(entry):
            raise invalid(f"The decisions of entry {entry['index']} do not support its outcome.")

    def _proved(self, question: Question, entry: Entry) -> Question:
        """The time and the counts stay the broker's word. With no quote, so does the rest."""
        if "inputs" not in (first := self.logged.entries[0]):
            return question
        inputs = lineage.binding_datasets(self.logged, entry["index"])
        if question.action == Action.GET:
            return replace(question, inputs=inputs, principal=first["actor"])
        if question.action == Action.WRITE:
            inputs = [Input(output, "", 0) for _, output in sorted(first["outputs"].items())]
        elif not lineage.binding_datasets(self.logged, first["index"]) or (
            "session" in first and not first["inputs"]
        ):
            question = replace(question, run_numbers={OPERATOR: 0, **question.run_numbers})
        action, caller, agent = question.action, first["actor"], first.get("agent", NO_AGENT)
        above = first.get("parents", ()) if action in SPENT else ()
        parents = [
            replace(
                asked,
                caller=caller,
                run_approved=self._run_approved(asked, entry),
                inputs=bound_by(asked.inputs, inputs),
                enclave=replace(asked.enclave, measurement=run["mrenclave"], agent=run["agent"]),
            )
            for run, asked in zip(above, question.parents, strict=True)
        ]
        enclave = replace(question.enclave, measurement=first["mrenclave"], agent=agent)
        machine = None
        if self.quote:
            enclave, machine = facts_of(*self.quote, agent)
        part = "task" if action == Action.RUN else action
        subject = entry.get("outgoing") or self.committed.get(part, "")
        if action == Action.APPROVE:
            requests = self.logged.every("approval.requested")
            asked = {request["approval"]: request["action"] for request in requests}
            question = replace(question, finding=asked[entry["approval"]])
        approval = self.approvals.get((action, subject))
        if question.approved and not subject and entry["kind"] == "run.refused":
            approval = entry  # it was refused before any commitment was logged, and nothing left
        return replace(
            question,
            principal=entry["actor"] if action == Action.APPROVE else caller,
            caller=caller,
            inputs=inputs,
            parents=parents,
            enclave=enclave,
            machine=machine,
            approved=bool(approval and approval["index"] <= entry["index"]),
            run_approved=self._run_approved(question, entry),
            call=question.call and replace(question.call, destination=entry["destination"]),
        )

    def _run_approved(self, question: Question, entry: Entry) -> Sequence[str]:
        """The approval of a dataset that a child brought is in that child's receipt. A refusal may
        suppose one, to find what else is lacking, and nothing left by it.
        """
        approval = self.approvals.get((Action.RUN, self.committed.get("task", "")))
        if (approval and approval["index"] <= entry["index"]) or entry["kind"] == "run.refused":
            return question.run_approved
        first = self.logged.entries[0]
        own = {OPERATOR, *first.get("outputs", {}).values()}
        own |= {
            dataset.dataset_id for dataset in lineage.binding_datasets(self.logged, first["index"])
        }
        return [scope for scope in question.run_approved if scope not in own]

    def _disclosed(self, question: Question, entry: Entry) -> tuple[Question, frozenset[str]]:
        """With what the agent chose, if that is disclosed, or else the facts that stay closed."""
        if entry["kind"] == "pieces.released":
            if not self.emitted:
                return question, CHOSEN[Action.RESULT]
            opened = replace(question, result_bytes=self.emitted[entry["batch"] - 1])
            return opened, CHOSEN[Action.RESULT] - {"result_bytes"}
        if question.action == Action.RESULT and None not in (self.result_bytes, self.emitted):
            policies = {decision["policy"] for decision in entry["decisions"]}
            fits = sorted({name for policy in policies for name in self.result_fits[policy]})
            size = (self.result_bytes or 0) + max(self.emitted or [0])
            opened = replace(question, result_bytes=size, result_fits=fits)
            return opened, CHOSEN[Action.RESULT] - {"result_bytes", "result_fits"}
        if question.call and (facts := self.calls.get(entry["call"])):
            members = question, *question.parents
            own, *parents = (
                replace(member, call=CallFacts(**facts["call"]), counts=counts)
                for member, counts in zip(members, facts["counts"], strict=True)
            )
            return replace(own, parents=parents), frozenset()
        return question, CHOSEN.get(question.action, frozenset())

    def _compared(
        self, entry: Entry, verdicts: list[Verdict], logged: list[Entry], closed: frozenset[str]
    ) -> Iterator[Verdict]:
        if len(verdicts) != len(logged):
            raise invalid(f"Entry {entry['index']} does not answer each question that it had to.")
        for verdict, decision in zip(verdicts, logged, strict=True):
            again, policy, request = verdict.for_the_log(), verdict.policy, verdict.request
            if not (closed and policy.tests(closed, request)):
                yield verdict
            elif not decision["permitted"] or policy.might_permit(request, closed):
                again |= {name: decision[name] for name in ("permitted", "by")}
                if request.call:
                    what, why = "what was in its calls", "needs the transcript as a disclosure"
                elif "result_bytes" in closed:
                    what, why = "a result of that size and shape", "needs a disclosure"
                else:  # a verifier does not run the scanner
                    what, why = "what the scanner found", "is the broker's word"
                self.not_reopened[f"whether {verdict.scope} permits {what}"] = why
            if again["request"] != decision["request"]:
                raise invalid(
                    f"Entry {entry['index']} was decided on other facts than the receipt proves."
                )
            if again != decision:
                raise invalid(
                    f"The policy {verdict.scope} does not decide as entry {entry['index']} says."
                )
