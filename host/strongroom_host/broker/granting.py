"""Grants, exceptions and rules: requests checked, and written into a policy or taken out of it."""

import os
import re
from datetime import UTC, datetime

from google.protobuf.timestamp_pb2 import Timestamp

from strongroom_attestation import sigstruct
from strongroom_attestation.policy import exceptions, grants, rules
from strongroom_attestation.policy.question import OPERATOR
from strongroom_attestation.policy.request import Action
from strongroom_host.blobs import is_digest
from strongroom_host.broker import agents, datasets, destinations, identities, run_counts, secrets
from strongroom_host.broker.call import Call
from strongroom_host.broker.grant_terms import caged, require_among, require_coherent
from strongroom_host.broker.policies import current, grant_message, store, writable_scope
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.v1 import policy_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN
from strongroom_proto.v1.destination_pb2 import AllowDestinationRequest, AllowDestinationResponse


def create_grant(call: Call, request: pb.CreateGrantRequest) -> pb.CreateGrantResponse:
    scope = writable_scope(call, request.dataset)
    caller = identities.named(call, request.caller or call.actor.name)
    require_coherent(request)
    if request.HasField("release"):
        code, actions = _enclave(call, request), [Action.RELEASE]
        comment = f"may have {request.dataset} itself released to an enclave outside the jail."
    elif request.get == "uploads":
        code, actions = "", [Action.GET]
        comment = f"may download what was uploaded to {request.dataset}, in the clear."
    else:
        code, label = _agent(call, request)
        own = caller.id == call.actor.id
        diagnostics = request.diagnostics if request.HasField("diagnostics") else own
        actions = [Action.RUN, Action.RESULT] + [Action.DIAGNOSTICS] * diagnostics
        actions += [Action.DERIVE] * request.outputs + [Action.WRITE] * request.write
        actions += [Action.DELEGATE] * request.delegate
        subject = "what is made from " * request.derived + (request.dataset or "a task alone")
        comment = f"may run {label} on {subject}."
        if request.get:
            actions, comment = [Action.GET], f"may download what {label} writes, in the clear."
        if request.transcripts:
            if (
                request.diagnostics
                or request.HasField("max_runs")
                or request.HasField("max_result_bytes")
            ):
                raise _invalid("A grant of transcripts gives no runs, results or diagnostics.")
            actions, comment = [Action.TRANSCRIPT], f"may open the transcripts of {label}."
    terms = caged(call, request, _terms(call, request, scope, caller.id, code, actions))
    grant_id = grants.ID_PREFIX + os.urandom(6).hex()
    cedar = grants.add_grant(
        current(call, scope).cedar, grant_id, terms, f"{caller.name} {comment}"
    )
    store(call, scope, cedar)
    response = pb.CreateGrantResponse(grant=grant_message(call, grants.find_grants(cedar)[-1]))
    *earlier, made = grants.find_grants(cedar)
    response.notices.extend(
        f"Grants add up, and {it.id} is for the same caller and code. For these terms to bind: "
        + " ".join(filter(None, ("strongroom revoke", request.dataset, "--grant", it.id)))
        for it in earlier
        if (it.caller, it.measurement, it.agent) == (made.caller, made.measurement, made.agent)
        and Action.RUN in actions
        and 'Action::"run"' in it.text
    )
    if terms.destinations and scope != OPERATOR:
        if call.actor.has(ROLE_ADMIN):  # the other terms stay the owner's to change
            own = grants.Terms(
                caller.id, scope, code, [], terms.expires, destinations=terms.destinations
            )
            store(call, OPERATOR, grants.add_calls(current(call, OPERATOR).cedar, grant_id, own))
        else:
            response.notices.extend(
                f"The operator must permit it too, as by: strongroom destination allow {it}"
                for it in request.destinations
            )
    return response


def allow_destination(call: Call, request: AllowDestinationRequest) -> AllowDestinationResponse:
    row, grant_id = destinations.named(call, request.name), grants.ID_PREFIX + os.urandom(6).hex()
    cedar = grants.allow_destination(current(call, OPERATOR).cedar, grant_id, row.id, row.name)
    store(call, OPERATOR, cedar)
    return AllowDestinationResponse(grant=grant_id, cedar=grants.find_grants(cedar)[-1].text)


def create_rule(call: Call, request: pb.CreateRuleRequest) -> pb.CreateRuleResponse:
    scope, rule_id = writable_scope(call, request.dataset), rules.ID_PREFIX + os.urandom(6).hex()
    cedar = current(call, scope).cedar
    if not request.suspend_on:
        cedar = rules.add_scan(cedar, rule_id, request.detect, request.pattern, request.redact)
    elif request.detect or request.pattern or request.redact:
        raise _invalid("A rule either scans or suspends.")
    else:
        require_among(request.suspend_on, rules.ALERTS, "kind of alert")
        cedar = rules.add_suspension(cedar, rule_id, request.suspend_on)
    store(call, scope, cedar)
    return pb.CreateRuleResponse(rule=grant_message(call, grants.find_grants(cedar)[-1]))


def create_exception(call: Call, request: pb.CreateExceptionRequest) -> pb.CreateExceptionResponse:
    scope = writable_scope(call, request.dataset)
    cedar = exceptions.add_exception(
        current(call, scope).cedar,
        exceptions.ID_PREFIX + os.urandom(6).hex(),
        request.findings,
        request.reason,
        _expiry(call, request.expire_time),
    )
    store(call, scope, cedar)
    return pb.CreateExceptionResponse(exception=grant_message(call, grants.find_grants(cedar)[-1]))


def revoke_grants(call: Call, request: pb.RevokeGrantsRequest) -> pb.RevokeGrantsResponse:
    scope = writable_scope(call, request.dataset)
    if not (request.grant or request.agent or request.caller):
        message = "Say which grants to revoke."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Use --agent, --to or --grant.")
    cedar = current(call, scope).cedar
    found = grants.find_grants(cedar)
    if request.grant:
        found = [it for it in found if it.id == request.grant]
    if request.agent:
        versions = agents.versions(call, request.agent)
        measurements, agent_id = {it.mrenclave for it in versions}, versions[0].agent_id
        # A grant by signer may cover any version, so it goes too.
        found = [it for it in found if it.measurement in measurements or it.agent == agent_id]
    if request.caller:
        caller = identities.named(call, request.caller)
        found = [it for it in found if it.caller == caller.id]
    if not found:
        hint = f"See `{f'strongroom policy show {request.dataset}'.strip()}`."
        raise StrongroomError(Code.NOT_FOUND, "No grant matches, so nothing was revoked.", hint)
    store(call, scope, grants.remove_grants(cedar, found))
    if scope != OPERATOR and call.actor.has(ROLE_ADMIN):
        cedar, ids = current(call, OPERATOR).cedar, {it.id for it in found}
        if twins := [it for it in grants.find_grants(cedar) if it.id in ids]:
            store(call, OPERATOR, grants.remove_grants(cedar, twins))
    return pb.RevokeGrantsResponse(grants=[grant_message(call, it) for it in found])


def _agent(call: Call, request: pb.CreateGrantRequest) -> tuple[str | grants.Signed, str]:
    if request.dataset.startswith(secrets.PREFIX):
        raise _invalid("An agent is never given a secret.", "For another enclave, use --release.")
    if not request.agent:
        raise _invalid("Say what may run.", "Use --agent, or for another enclave, --release.")
    version = agents.versions(call, request.agent)[0]
    if request.mrsigner or request.HasField("min_svn"):
        product_id = sigstruct.read(version.sigstruct).product_id
        return _signed(call, request, version.agent_id, product_id), f"{version.name} as signed"
    if "@" not in request.agent and version.author_id != call.actor.id:
        raise _invalid(
            f"Someone else uploaded the newest '{version.name}', so name the version to permit.",
            f"Review it with `strongroom agent export {version.name} DIR`, then grant "
            f"--agent {version.name}@MRENCLAVE.",
        )
    return str(version.mrenclave), f"{version.name} {version.label}"


def _enclave(call: Call, request: pb.CreateGrantRequest) -> str | grants.Signed:
    release = request.release
    if not request.dataset:
        raise _invalid("A release needs a dataset or a secret.", "Name it, like secret:NAME.")
    if (
        request.agent
        or request.transcripts
        or request.diagnostics
        or request.HasField("max_result_bytes")
    ):
        raise _invalid("A release has no agent, no diagnostics and no result.")
    if release.HasField("product_id") and release.product_id >= 0:
        return _signed(call, request, None, release.product_id)
    mrenclave = release.mrenclave.lower().removeprefix("0x")
    if not is_digest(mrenclave) or request.mrsigner or request.HasField("min_svn"):
        message = "A release needs a whole MRENCLAVE, or else a signer, a product id and an SVN."
        raise _invalid(message, "`strongroom quote inspect` shows them.")
    return mrenclave


def _signed(
    call: Call, request: pb.CreateGrantRequest, agent_id: str | None, product_id: int
) -> grants.Signed:
    signer = request.mrsigner.lower()
    if not is_digest(signer) or not request.HasField("min_svn") or request.min_svn < 0:
        problem = "needs the signer's 64 hexadecimal digits and a minimum SVN"
    elif signer == sigstruct.signer_of(call.state.image_key).hex():
        problem = "cannot name the broker's own key, which signs whatever is uploaded"
    elif "@" in request.agent or request.release.mrenclave or request.HasField("max_runs"):
        problem = "covers many versions, so it takes neither a measurement nor a number of runs"
    else:
        return grants.Signed(agent_id, signer, product_id, request.min_svn)
    raise _invalid(f"A grant by signer {problem}.")


def _terms(
    call: Call,
    request: pb.CreateGrantRequest,
    scope: str,
    caller_id: str,
    code: str | grants.Signed,
    actions: list[Action],
) -> grants.Terms:
    def given(field: str) -> int | None:
        if not request.HasField(field):  # type: ignore[arg-type]
            return None
        if (value := int(getattr(request, field))) < 1:
            raise _invalid(f"{field} must be at least 1.")
        return value

    if number := given("version"):
        if not request.dataset or request.dataset.startswith(secrets.PREFIX):
            raise _invalid("A version needs a dataset.")
        datasets.resolve(call, f"{request.dataset}@{number}")
    if (last_run := given("max_runs")) and isinstance(code, str):
        last_run += run_counts.so_far(call, scope, caller_id, code)
    for machine in request.machines:
        if not re.fullmatch("[0-9a-fA-F]{32}", machine):
            hint = "It has 32 hexadecimal digits. `runs show` and `quote inspect` give it."
            raise _invalid(f"{quoted(machine)} is not a machine's PPID.", hint)
    return grants.Terms(
        caller=caller_id,
        dataset=scope if request.dataset else None,
        code=code,
        actions=actions,
        expires=_expiry(call, request.expire_time) if request.HasField("expire_time") else None,
        last_run=last_run,
        max_result_bytes=given("max_result_bytes"),
        version=number,
        derived=request.derived,
        machines=tuple(it.lower() for it in request.machines),
        min_evaluation_number=given("min_evaluation_number"),
    )


def _expiry(call: Call, time: Timestamp) -> datetime:
    if not call.now.timestamp() < time.seconds < 2**37:
        raise _invalid("The expiry is not in the future.")
    return datetime.fromtimestamp(time.seconds, UTC)


def _invalid(message: str, hint: str = "") -> StrongroomError:
    return StrongroomError(Code.INVALID_ARGUMENT, message, hint)
