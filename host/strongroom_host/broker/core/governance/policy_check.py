"""`policy check`: what would be decided and why. It launches, counts and logs nothing."""

from dataclasses import replace
from urllib.parse import urlsplit

from strongroom_attestation.dcap.tcb import TcbStatus
from strongroom_attestation.policy import rules
from strongroom_attestation.policy.evaluate import load
from strongroom_attestation.policy.question import Question
from strongroom_attestation.policy.request import NO_AGENT, Action, EnclaveFacts, MachineFacts
from strongroom_host.blobs import is_digest
from strongroom_host.broker.core.catalog import datasets, destinations, identities, secrets
from strongroom_host.broker.core.policy import decisions, policies, refusals
from strongroom_host.broker.core.policy.decisions import (
    choose_version,
    facts_to_store,
    question_for_release,
)
from strongroom_host.broker.core.records.runs import Tally
from strongroom_host.broker.core.runs import calls, lineage, reveals
from strongroom_host.broker.core.transaction import Transaction, nearest_time
from strongroom_host.gateway.outgoing import locate
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import MAX_INPUTS, check_at_most
from strongroom_proto.v1 import policy_pb2 as pb

_RUN_ACTIONS = (
    Action.RUN,
    Action.RESULT,
    Action.DIAGNOSTICS,
    Action.FAILURE,
    Action.INSPECT,
    Action.TRANSCRIPT,
    Action.DERIVE,
    Action.DELEGATE,
    Action.GET,
    Action.REVEAL,
)


def check_policy(tx: Transaction, request: pb.CheckPolicyRequest) -> pb.CheckPolicyResponse:
    check_at_most(len(request.datasets), MAX_INPUTS, "The number of datasets", "")
    if request.action not in ("", *_RUN_ACTIONS):
        message = f"A run has no action {quoted(request.action)}."
        raise StrongroomError(
            Code.INVALID_ARGUMENT, message, f"Use one of {', '.join(_RUN_ACTIONS)}."
        )
    if request.tcb_status not in ("", *TcbStatus):
        message = f"There is no TCB status {quoted(request.tcb_status)}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, f"Use one of {', '.join(TcbStatus)}.")
    outside = request.release_to_mrenclave.lower()
    if outside and (not is_digest(outside) or len(request.datasets) != 1 or request.agent):
        message = (
            "Checking a release needs exactly one dataset or secret, a full MRENCLAVE, and no "
            "agent."
        )
        raise StrongroomError(Code.INVALID_ARGUMENT, message)
    of_a_secret = outside and request.datasets[0].startswith(secrets.PREFIX)
    inputs = [(secrets if of_a_secret else datasets).resolve(tx, name) for name in request.datasets]
    proposed = {}
    if request.HasField("proposed_cedar") or request.caller not in ("", tx.actor.name):
        names = [given.dataset for given in inputs] or [""]  # with none, the operator's policy
        scopes = [policies.readable_scope(tx, name) for name in names]
        if request.caller not in ("", tx.actor.name) and not of_a_secret:
            # The answer would reveal the ancestors' grants too.
            for bound in lineage.with_ancestors(tx, inputs):
                policies.readable_scope(tx, bound.dataset)
        if request.HasField("proposed_cedar"):
            if len(scopes) > 1:
                raise StrongroomError(
                    Code.INVALID_ARGUMENT,
                    f"A proposed policy can be checked for only one dataset, and {len(scopes)} "
                    "were given.",
                    "Name one dataset.",
                )
            policies.refuse_new_mistakes(tx, scopes[0], load(request.proposed_cedar))
            proposed = {scopes[0]: request.proposed_cedar}
    caller = identities.resolve(tx, request.caller or tx.actor.name).id
    if outside:
        enclave = EnclaveFacts(NO_AGENT, outside, "", 0, 0, False, tx.constants.simulated)
        question = question_for_release(tx, Action.RELEASE, caller, inputs, enclave, None)
    else:
        binding_datasets = lineage.with_ancestors(tx, inputs)
        versions = decisions.candidates(tx, request.agent, caller, binding_datasets, proposed)
        _, question = choose_version(tx, versions, caller, binding_datasets, proposed)
        question = replace(question, action=Action(request.action or Action.RUN))
        if question.action == Action.GET and inputs:
            name = lineage.output_name(tx, datasets.exact(tx, inputs[0]))
            question = replace(question, output_name=name)
        if question.action == Action.REVEAL:
            question = _reveal_question(tx, question)
        if request.url:
            question = _call_question(tx, question, request.url, request.method.upper() or "GET")
    question = replace(
        question,
        machine=MachineFacts(
            request.tcb_status or "UpToDate",
            tuple(request.advisories),
            bool(request.advisories),
            2**31,
            request.machine,
        ),
        result_bytes=request.result_bytes,
        result_fits=list(
            rules.schemas([*decisions.in_force(tx, question), *map(load, proposed.values())])
        ),
        approved=request.approved,
    )
    question = question.with_run_approved() if request.approved else question
    if request.HasField("time"):
        question = replace(question, time=nearest_time(request.time))
    response = pb.CheckPolicyResponse(mrenclave=question.enclave.measurement)
    for decided in decisions.decide(tx, question, proposed):
        verdict = response.verdicts.add(
            policy=refusals.whose(decided), permitted=decided.answer.permitted
        )
        if decided.answer.permitted:
            permits = ", ".join(sorted(map(decided.policy.label, decided.answer.deciding)))
            what = f"accepts {decided.request.finding}" if decided.request.finding else "permits it"
            verdict.explanation = f"The {refusals.whose(decided)} {what}, by {permits}."
        else:
            verdict.explanation, verdict.hint = refusals.describe(tx, decided)
    response.permitted = all(reported.permitted for reported in response.verdicts)
    return response


def _reveal_question(tx: Transaction, run: Question) -> Question:
    """The question for a reveal that adds no new tokens to any counter."""
    if not (
        issuers := [dataset for dataset in run.inputs if reveals.key_of(tx, dataset.dataset_id)]
    ):
        raise StrongroomError(Code.INVALID_ARGUMENT, "None of those datasets is pseudonymised.")
    return reveals.question(tx, run, issuers, {})


def _call_question(tx: Transaction, run: Question, url: str, method: str) -> Question:
    try:
        parts = urlsplit(url)
    except ValueError:
        raise StrongroomError(Code.INVALID_ARGUMENT, f"{quoted(url)} is not a URL.") from None
    origin = f"{parts.scheme}://{parts.netloc}"
    facts = locate(method, origin, parts.path or "/", destinations.Registered(tx)).facts(())
    kept, size = facts_to_store(run), facts.request_bytes
    spent = {scope: calls.counts_after(tx, kept, scope, Tally(), size) for scope in run.run_numbers}
    return replace(run, action=Action.CALL, call=facts, counts=spent)
