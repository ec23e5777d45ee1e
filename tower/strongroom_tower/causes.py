"""Why something was refused, in words.

A log entry has an error code and each policy's answer. Where this identity may read the policy
that refused, it is asked again here, to find the condition that failed.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from strongroom._broker.connection import Connection
from strongroom_attestation.policy.evaluate import Policy, load
from strongroom_attestation.policy.explain import explain
from strongroom_attestation.policy.question import (
    OPERATOR,
    Decision,
    Edition,
    Verdict,
    decide,
    questions_in,
)
from strongroom_attestation.policy.request import CHOSEN, Action
from strongroom_proto.errors import StrongroomError
from strongroom_proto.v1.dataset_pb2 import GetDatasetRequest
from strongroom_proto.v1.policy_pb2 import GetPolicyRequest
from strongroom_proto.v1.run_pb2 import GetRunRequest

REFUSALS = "run.refused", "key.refused", "call.refused", "gateway.denied"

_CODES = {
    "UNAUTHENTICATED": "The identity is revoked or unknown, or its certificate is not valid.",
    "ROLE_REFUSED": "The identity lacks the role that this needs.",
    "ACCESS_REFUSED": "The identity has no access to what it asked for.",
    "DESTINATION_REFUSED": "The call was not to a registered destination, or broke that "
    "destination's rules.",
    "APPROVAL_REFUSED": "An approver denied it, or nobody approved it in time.",
    "SUSPENDED": "The agent was suspended, or a policy suspended the run after an alert.",
    "DESTROYED": "The data had been destroyed.",
    "WITHDRAWN": "That version of the data had been withdrawn.",
    "UNCONFIRMED": "The broker had been restored from a backup, and was not yet reconfirmed.",
    "MEASUREMENT_MISMATCH": "The code was not the version that was expected.",
    "ATTESTATION_REFUSED": "The enclave's proof was not accepted.",
    "BUSY": "The run had too many calls open at once.",
}
_OF_CONTENT = {
    Action.CALL: "what the call held, or its size. The run's transcript has the details.",
    Action.RESULT: "what the result held, or its size.",
}
# The log leaves these out, so an explanation would quote blanks as their values.
_NOT_LOGGED = frozenset({"method", "path", "tool", "arguments", "numbers"})


class Causes:
    def __init__(self, broker: Connection, identity: str, roles: list[str]) -> None:
        self._broker, self._identity, self._roles = broker, identity, set(roles)
        # Neither an ended run nor a version of a policy ever changes.
        self._message = lru_cache(4096)(self._fetch_message)
        self._policy = lru_cache(64)(self._fetch_policy)

    def from_record(self, run_id: str) -> str:
        """What the caller was told. Empty if this identity may not see the run."""
        with suppress(StrongroomError), self._broker.errors():
            return self._message(run_id)
        return ""

    def from_entry(self, entry: dict[str, Any], name: Callable[[str], str]) -> str:
        if entry["kind"] not in REFUSALS:
            return ""
        if entry["reason"] != "POLICY_REFUSED":
            return _CODES.get(entry["reason"], "")
        decisions = entry.get("decisions", [])
        refusing = {said["scope"]: said for said in reversed(decisions) if not said["permitted"]}
        if not refusing:
            if entry["kind"] == "gateway.denied":
                return f"A policy refused {_OF_CONTENT[Action.CALL]}"
            return "A policy refused it. The log does not record which."
        causes = [self._of(said, decisions, name) for said in refusing.values()]
        # If one policy refuses any content, the others were asked about a blank, not the real one.
        certain = [words for words, of_content in reversed(causes) if not of_content]
        return " ".join(certain or [words for words, _ in reversed(causes)])

    def _of(
        self, refusal: Decision, decisions: list[Decision], name: Callable[[str], str]
    ) -> tuple[str, bool]:
        """With whether other content might have been permitted."""
        scope, request, policy = refusal["scope"], refusal["request"], None
        whose = "The operator's policy" if scope == OPERATOR else f"The policy of {name(scope)}"
        if (action := request["action"]["id"]) == Action.ACCEPT:
            return f"{whose} has no exception for {request['context']['finding']}.", False
        with suppress(StrongroomError), self._broker.errors():
            policy = self._policy(scope, name(scope), refusal["policy_version"])
        if policy and policy.sha256 == refusal["policy"]:
            verdict = _refusal_of_any_content(policy, scope, decisions)
            if not verdict and action in _OF_CONTENT:
                return f"{whose} refused {_OF_CONTENT[action]}", True
            if verdict and not verdict.policy.tests(_NOT_LOGGED, verdict.request):
                reason = explain(verdict.policy, verdict.request, verdict.answer).reason
                return f"{whose} refused it: {reason}.", False
        return f'{whose} refused the action "{action}".', False

    def _fetch_message(self, run_id: str) -> str:
        return str(self._broker.runs.GetRun(GetRunRequest(id=run_id)).run.error.message)

    def _fetch_policy(self, scope: str, name: str, version: int) -> Policy | None:
        """None if the broker would refuse to give it, as that refusal would be logged."""
        if scope == OPERATOR:
            name, readable = "", not self._roles.isdisjoint({"admin", "owner", "auditor"})
        elif "auditor" in self._roles:
            readable = True
        elif "owner" in self._roles and scope.startswith("ds-"):
            dataset = self._broker.datasets.GetDataset(GetDatasetRequest(name=name)).dataset
            readable = self._identity in dataset.owners
        else:
            readable = False
        if not readable:
            return None
        if not version:  # nothing had been granted yet
            return load("")
        request = GetPolicyRequest(dataset=name, version=version)
        return load(self._broker.policies.GetPolicy(request).policy.cedar)


def _refusal_of_any_content(
    policy: Policy, scope: str, decisions: list[Decision]
) -> Verdict | None:
    def policy_of(asked: str) -> Edition:
        return Edition(0, policy if asked == scope else load(""))

    for question, _ in questions_in(decisions):
        for verdict in decide(question, policy_of):
            if verdict.scope != scope or verdict.answer.permitted:
                continue
            chosen = CHOSEN.get(verdict.request.action)
            if not (chosen and verdict.policy.might_permit(verdict.request, chosen | {"approved"})):
                return verdict
    return None
