"""Turns the options of `grant` or `grant request` into the draft of one grant."""

import re
from dataclasses import replace
from datetime import UTC, datetime

from google.protobuf.timestamp_pb2 import Timestamp

from strongroom_attestation import sigstruct
from strongroom_attestation.policy import grants, syntax
from strongroom_attestation.policy.question import OPERATOR
from strongroom_attestation.policy.request import TOTAL_RUNS, Action
from strongroom_host.blobs import is_digest
from strongroom_host.broker.core.catalog import agents, datasets, identities, secrets
from strongroom_host.broker.core.governance import grant_terms
from strongroom_host.broker.core.governance.grant_terms import invalid
from strongroom_host.broker.core.policy import (
    grant_overlaps,
    grant_wording,
    policies,
    sealed_policies,
)
from strongroom_host.broker.core.records.catalog import Dataset
from strongroom_host.broker.core.transaction import LAST_SECOND, Transaction
from strongroom_proto.errors import quoted
from strongroom_proto.v1 import policy_pb2 as pb

_FURTHER = {"outputs": Action.DERIVE, "write": Action.WRITE, "delegate": Action.DELEGATE}
_ABILITIES = grant_wording.ABILITIES | {Action.DIAGNOSTICS: "read diagnostics"}


def draft(
    tx: Transaction, request: pb.CreateGrantRequest, scope: str, *, by_owner: bool
) -> tuple[grants.Draft, str]:
    """Returns the draft and the comment to write above it.

    On a sealed broker, the identities that an author names are checked later, when an owner signs.
    """
    caller = (identities.resolve_for_grant if by_owner else identities.resolve)(
        tx, request.caller or tx.actor.name
    )
    grant_terms.require_coherent(request)
    if not request.dataset and not (request.transcripts or request.tracebacks):
        sealed_policies.require_may_run_alone(tx, caller.id)
    agent_id = label = ""
    if request.HasField("release"):
        code, actions = _enclave(tx, request), [Action.RELEASE]
        comment = f"may have {request.dataset} itself released to an enclave outside the jail."
    elif request.get == "uploads":
        code, actions = "", [Action.GET]
        comment = f"may download what was uploaded to {request.dataset}, in the clear."
    else:
        code, label = _agent(tx, request)
        if by_owner and isinstance(code, str):
            _require_whole_measurement(tx, request.agent, code)
        agent_id = agents.one_version(tx, request.agent).agent_id
        own = by_owner and caller.id == tx.actor.id
        diagnostics = request.diagnostics if request.HasField("diagnostics") else own
        actions = [Action.RUN, Action.RESULT]
        if diagnostics:
            actions.append(Action.DIAGNOSTICS)
        actions += [action for option, action in _FURTHER.items() if getattr(request, option)]
        if _reveals(tx, request, scope):
            actions.append(Action.REVEAL)
        subject = "what is made from " * request.derived + (request.dataset or "a task alone")
        comment = f"may run {label} on {subject}."
        if request.get:
            actions, comment = [Action.GET], _download_comment(request, label)
        if request.transcripts:
            has_limits = request.HasField("max_runs") or request.HasField("max_result_bytes")
            if request.diagnostics or has_limits:
                raise invalid("A grant of transcripts gives no runs, results or diagnostics.")
            actions, comment = [Action.TRANSCRIPT], f"may open the transcripts of {label}."
        if request.tracebacks:
            actions = [Action.INSPECT, Action.DIAGNOSTICS, Action.FAILURE]
            comment = f"may read the prints and tracebacks of {label}, whoever called it."
    terms = _terms(tx, request, scope, caller.id, code, actions)
    drafted = replace(
        grant_terms.with_call_and_result_terms(tx, request, terms, by_owner=by_owner),
        agent=agent_id,
    )
    if Action.RUN in actions:
        drafted = _beside_other_grants(tx, request, scope, drafted)
        if Action.RUN not in drafted.actions:
            more = [_ABILITIES[action] for action in drafted.actions]
            more += ["make outside calls"] * bool(drafted.destinations)
            more += ["see failures"] * drafted.failures
            comment = f"may also {' and '.join(more)} in runs of {label}. This gives no runs."
    return drafted, f"{caller.name} {comment}"


def _download_comment(request: pb.CreateGrantRequest, label: str) -> str:
    which = f"the output '{request.output_name}'" if request.output_name else "every output"
    if not request.derived:
        return f"may download {which} that {label} writes, in the clear."
    made = f"{which} that {label} makes from {request.dataset}"
    return f"may download {made}, in the clear, but not {request.dataset} itself."


def _reveals(tx: Transaction, request: pb.CreateGrantRequest, scope: str) -> bool:
    if not grant_terms.reveals(request):
        return False
    dataset = tx.get(Dataset, scope)
    if dataset.latest and not (dataset.pseudonyms and dataset.pseudonyms.columns):
        raise invalid(
            f"'{dataset.name}' is not pseudonymised, so it has no tokens to reveal.",
            "Give --reveal only for the dataset that was added with --pseudonymise. For what was "
            "made from that one, add --derived.",
        )
    return True


def _beside_other_grants(
    tx: Transaction, request: pb.CreateGrantRequest, scope: str, whole: grants.Draft
) -> grants.Draft:
    """Reduces a grant to its new abilities, if the caller has a grant to run the same code.

    A second permit to run would lift the limits of the first. Proposed grants count too.
    """
    policy = policies.current(tx, scope).cedar
    (asked,) = grant_overlaps.terms_in(tx, scope, grants.add_grant("", "grant-new", whole, ""))
    existing = grant_overlaps.terms_in(tx, scope, policy, whole.caller)
    existing += grant_overlaps.proposed_terms(tx, scope, whole.caller)
    existing = grant_overlaps.overlapping(asked, existing)
    with_runs = {
        ability for old in existing if Action.RUN in old.abilities for ability in old.abilities
    }
    named = {*whole.destinations, *whole.actions} & {*whole.destinations, *_FURTHER.values()}
    named |= {Action.REVEAL}.intersection(whole.actions)
    named |= {Action.DIAGNOSTICS} if request.diagnostics else set()
    named |= {Action.FAILURE} if request.failures else set()

    if request.replace:  # if an earlier grant has only these abilities, replace just that one
        adds_only = named.isdisjoint(with_runs) and any(named & old.abilities for old in existing)
    else:
        adds_only = bool(with_runs) or _is_permitted_by_hand(policy, scope, asked.grant)
    only_writes = named == {Action.WRITE}  # which never gives runs, whatever else is granted
    added = named if only_writes else named - with_runs
    if (adds_only or only_writes) and added and not _limits_results(request):
        return replace(
            whole,
            actions=[action for action in whole.actions if action in added],
            destinations=tuple(name for name in whole.destinations if name in added),
            failures=Action.FAILURE in added,
            max_result_bytes=None,
            blocked_in_results=(),
        )
    if with_runs and not request.replace:  # a default must not undo an earlier choice
        unwanted = {Action.DIAGNOSTICS, Action.FAILURE} - with_runs - named
        actions = [action for action in whole.actions if action not in unwanted]
        return replace(
            whole, actions=actions, failures=whole.failures and Action.FAILURE not in unwanted
        )
    return whole


def _limits_results(request: pb.CreateGrantRequest) -> bool:
    """Whether it has terms that apply only to a grant of runs and results."""
    return bool(
        request.HasField("max_result_bytes")
        or request.result_schema
        or Action.RESULT in request.need_approval
        or grant_terms.passes_only_into(request, "results")
        or (request.passed and not request.destinations)
    )


def _is_permitted_by_hand(policy: str, scope: str, grant: grants.Grant) -> bool:
    """Whether a statement that `grant` did not write could let that caller run that code."""
    of_grants = {position for found in grants.find_grants(policy) for position in found.positions}
    return any(
        position not in of_grants
        and statement["effect"] == "permit"
        and (
            statement["action"] == syntax.ANY
            or ("Action", Action.RUN) in syntax.entities(statement["action"])
        )
        and (
            scope != OPERATOR
            or statement["resource"] == syntax.ANY
            or "Task" in str(statement["resource"])
        )
        and syntax.caller_of(statement) in ("", grant.caller)
        and syntax.pinned(statement, "measurement") in ("", grant.measurement)
        for position, statement in enumerate(grant_overlaps.statements_in(policy))
    )


def _agent(tx: Transaction, request: pb.CreateGrantRequest) -> tuple[str | grants.Signed, str]:
    if request.dataset.startswith(secrets.PREFIX):
        raise invalid("An agent is never given a secret.", "For another enclave, use --release.")
    if not request.agent:
        raise invalid("Say what may run.", "Use --agent, or for another enclave, --release.")
    version = agents.one_version(tx, request.agent)
    if request.mrsigner or request.HasField("min_svn"):
        product_id = sigstruct.read(version.sigstruct).product_id
        return _signed(tx, request, version.agent_id, product_id), f"{version.name} as signed"
    if "@" not in request.agent and version.author_id != tx.actor.id:
        raise invalid(
            f"Someone else uploaded the newest '{version.name}', so name the version to permit.",
            f"Review it with `strongroom agent export {version.name} DIR`, then grant "
            f"--agent {version.name}@MRENCLAVE.",
        )
    return version.mrenclave, f"{version.name} {version.label}"


def _require_whole_measurement(tx: Transaction, reference: str, measurement: str) -> None:
    """A name or a prefix could also match an image that an admin adds later."""
    name, _, given = reference.partition("@")
    if tx.settings.sealed and given.lower() != measurement:
        raise invalid(
            "A sealed broker's images are built by its operator, so a grant must name the whole "
            "measurement that you have rebuilt.",
            f"Run `strongroom image verify {name}`, and grant {name}@MRENCLAVE. "
            "`strongroom grant` does both.",
        )


def _enclave(tx: Transaction, request: pb.CreateGrantRequest) -> str | grants.Signed:
    release = request.release
    if not request.dataset:
        raise invalid("A release needs a dataset or a secret.", "Name it, like secret:NAME.")
    of_a_run = request.agent or request.transcripts or request.diagnostics
    if of_a_run or request.HasField("max_result_bytes"):
        raise invalid("A release has no agent, no diagnostics and no result.")
    if release.HasField("product_id") and release.product_id >= 0:
        return _signed(tx, request, None, release.product_id)
    mrenclave = release.mrenclave.lower().removeprefix("0x")
    if not is_digest(mrenclave) or request.mrsigner or request.HasField("min_svn"):
        message = "A release needs a whole MRENCLAVE, or else a signer, a product id and an SVN."
        raise invalid(message, "`strongroom quote inspect` shows them.")
    return mrenclave


def _signed(
    tx: Transaction, request: pb.CreateGrantRequest, agent_id: str | None, product_id: int
) -> grants.Signed:
    signer = request.mrsigner.lower()
    if not is_digest(signer) or not request.HasField("min_svn") or request.min_svn < 0:
        problem = "needs the signer's 64 hexadecimal digits and a minimum SVN"
    elif signer == tx.constants.image_signer:
        problem = "cannot name the broker's own key, which signs whatever is uploaded"
    elif "@" in request.agent or request.release.mrenclave or request.HasField("max_runs"):
        problem = "covers many versions, so it takes neither a measurement nor a number of runs"
    else:
        return grants.Signed(agent_id, signer, product_id, request.min_svn)
    raise invalid(f"A grant by signer {problem}.")


def _terms(
    tx: Transaction,
    request: pb.CreateGrantRequest,
    scope: str,
    caller_id: str,
    code: str | grants.Signed,
    actions: list[Action],
) -> grants.Draft:
    def given(field: str) -> int | None:
        if not request.HasField(field):  # type: ignore[arg-type]
            return None
        if (value := int(getattr(request, field))) < 1:
            raise invalid(f"{field} must be at least 1.")
        return value

    if number := given("version"):
        if not request.dataset or request.dataset.startswith(secrets.PREFIX):
            raise invalid("A version needs a dataset.")
        datasets.resolve(tx, f"{request.dataset}@{number}")
    default_size = grants.DEFAULT_MAX_RESULT if Action.RESULT in actions else None
    for machine in request.machines:
        if not re.fullmatch("[0-9a-fA-F]{32}", machine):
            hint = "It has 32 hexadecimal digits. `runs show` and `quote inspect` give it."
            raise invalid(f"{quoted(machine)} is not a machine's PPID.", hint)
    return grants.Draft(
        caller=caller_id,
        dataset=scope if request.dataset else None,
        code=code,
        actions=actions,
        expires=expiry(tx, request.expire_time) if request.HasField("expire_time") else None,
        budgets={TOTAL_RUNS: runs} if (runs := given("max_runs")) else {},
        max_result_bytes=given("max_result_bytes") or default_size,
        version=number,
        derived=request.derived,
        output_name=request.output_name,
        failures=Action.RUN in actions and (request.failures or not request.HasField("failures")),
        machines=tuple(machine.lower() for machine in request.machines),
        min_evaluation_number=given("min_evaluation_number"),
    )


def expiry(tx: Transaction, time: Timestamp) -> datetime:
    if not tx.now.timestamp() < time.seconds < LAST_SECOND:
        raise invalid("The expiry is not in the future.")
    return datetime.fromtimestamp(time.seconds, UTC)
