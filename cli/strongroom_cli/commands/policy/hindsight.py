"""`policy check --against-log`: the logged questions, put to another policy."""

from strongroom import _log
from strongroom_attestation.policy.evaluate import load
from strongroom_attestation.policy.question import Edition, Question, decide, questions_in
from strongroom_attestation.policy.request import CHOSEN
from strongroom_cli import output
from strongroom_cli.invocation import connect
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN, ROLE_AUDITOR
from strongroom_proto.v1.broker_pb2 import GetStatusRequest
from strongroom_proto.v1.policy_pb2 import GetPolicyRequest

_ANSWERS = {True: "permitted", False: "refused"}


def show_flips(dataset: str, proposed: str | None, agent: str, caller: str) -> None:
    flips, count = [], 0
    with connect() as broker:
        stored = broker.policies.GetPolicy(GetPolicyRequest(dataset=dataset)).policy
        roles = broker.broker.GetStatus(GetStatusRequest()).identity.roles
        if not dataset and {ROLE_ADMIN, ROLE_AUDITOR}.isdisjoint(roles):
            message = "Only admins and auditors see every decision of the operator's policy."
            raise StrongroomError(Code.ROLE_REFUSED, message)
        edition = Edition(0, load(stored.cedar if proposed is None else proposed))
        scope, digest = stored.scope, edition.policy.sha256
        for entry in _log.entries(broker, dataset=dataset, agent=agent, caller=caller):
            for question, logged in questions_in(entry.get("decisions", ())):
                before = [decision for decision in logged if decision["scope"] == scope]
                count += bool(before)
                if all(decision["policy"] == digest for decision in before):
                    continue
                was = _ANSWERS[all(decision["permitted"] for decision in before)]
                if (would := _answer(question, edition, scope)) != was:
                    where = {name: entry.get(name) for name in ("index", "time", "receipt")}
                    what = {"action": question.action, "principal": question.principal}
                    flips.append(where | what | {"was": was, "would_be": would})
    summary = f"Of {count} past decisions, {len(flips)} would or could be different."
    table = f"{output.table(flips, list(flips[0]))}\n" if flips else ""
    output.answer({"decisions": count, "flips": flips}, table + summary)


def _answer(question: Question, edition: Edition, scope: str) -> str:
    verdicts = [
        verdict for verdict in decide(question, lambda _: edition) if verdict.scope == scope
    ]
    # The log lacks what the agent chose.
    closed = CHOSEN.get(question.action, frozenset())
    if not closed or not any(verdict.policy.tests(closed, verdict.request) for verdict in verdicts):
        return _ANSWERS[all(verdict.answer.permitted for verdict in verdicts)]
    if all(verdict.policy.might_permit(verdict.request, closed) for verdict in verdicts):
        return f"depends on its {'content' if question.call else 'size'}"
    return "refused"
