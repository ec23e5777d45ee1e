"""Adds grants, exceptions and rules to a policy, and removes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from strongroom_attestation.mandate import sha256
from strongroom_attestation.policy import exceptions, grants, limits, rules
from strongroom_attestation.policy.question import OPERATOR
from strongroom_attestation.policy.request import Action, cedar_time
from strongroom_host.broker.core.catalog import (
    agents,
    datasets,
    destinations,
    identities,
    proposals,
)
from strongroom_host.broker.core.governance import grant_effects, grant_repeats
from strongroom_host.broker.core.governance.grant_drafts import draft, expiry
from strongroom_host.broker.core.governance.grant_terms import require_among
from strongroom_host.broker.core.policy import grant_overlaps, policies
from strongroom_host.broker.core.policy.policies import grant_message, store, writable_scope
from strongroom_host.broker.core.records.governance import Proposal
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import policy_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN
from strongroom_proto.v1.destination_pb2 import AllowDestinationRequest, AllowDestinationResponse
from strongroom_wire.statement import canonical

_NEVER = datetime.max.replace(tzinfo=UTC)


@dataclass(frozen=True)
class _Planned:
    """A grant that has been checked against the others, and is not stored yet."""

    scope: str
    drafted: grants.Draft
    new: limits.Terms
    others: list[limits.Terms]  # the caller's grants that stay
    replaced: list[grants.Grant]
    cedar: str  # the whole policy, with this grant


def create_grant(tx: Transaction, request: pb.CreateGrantRequest) -> pb.CreateGrantResponse:
    if earlier := _earlier(tx, request):
        return earlier
    planned = _plan(tx, request)
    if request.preview_digest and request.preview_digest != _digest(tx, planned):
        message = "The grant would no longer be what was shown, so nothing was granted."
        raise StrongroomError(Code.CONFLICT, message, "See again what it will permit.")
    scope, drafted = planned.scope, planned.drafted
    proposal = store(tx, scope, planned.cedar, by_a_task=_is_by_a_task(request))
    if scope != OPERATOR and tx.actor.has(ROLE_ADMIN) and not proposal:
        _remove_operators_permits(tx, planned.replaced)
        if drafted.destinations:  # the other terms stay the owner's to change
            own = grants.Draft(
                drafted.caller,
                scope,
                drafted.code,
                [],
                drafted.expires,
                destinations=drafted.destinations,
            )
            operators = policies.current(tx, OPERATOR).cedar
            store(tx, OPERATOR, grants.add_calls(operators, planned.new.grant.id, own))
    return _described(tx, planned, proposal)


def preview_grant(tx: Transaction, request: pb.PreviewGrantRequest) -> pb.PreviewGrantResponse:
    if earlier := _earlier(tx, request.terms):
        # No plan has this digest, so CreateGrant refuses if that grant is removed in between.
        digest = sha256(earlier.grant.cedar)
        return pb.PreviewGrantResponse(
            grant=earlier.grant, notices=earlier.notices, digest=digest, existed=True
        )
    made = _described(tx, planned := _plan(tx, request.terms), "")
    return pb.PreviewGrantResponse(
        grant=made.grant, notices=made.notices, replaced=made.replaced, digest=_digest(tx, planned)
    )


def _digest(tx: Transaction, planned: _Planned) -> str:
    """Leaves out the grant's id, which is random."""
    statements = grants.add_grant("", grants.ID_PREFIX, planned.drafted, "")
    replaced = [grant.text for grant in planned.replaced]
    return sha256(canonical([statements, replaced, datasets.quorum_of(tx, planned.scope)]))


def _is_by_a_task(request: pb.CreateGrantRequest) -> bool:
    return request.HasField("unless_granted") and not request.unless_granted.renew


def _earlier(tx: Transaction, request: pb.CreateGrantRequest) -> pb.CreateGrantResponse | None:
    """For a repeatable request, the grant that it has already made."""
    if not request.HasField("unless_granted"):
        return None
    scope = writable_scope(tx, request.dataset)
    drafted, _ = draft(tx, request, scope, by_owner=True)
    (new,) = grant_overlaps.terms_in(tx, scope, grants.add_grant("", "grant-new", drafted, ""))
    earlier = grant_repeats.earlier_grant(tx, scope, new, request)
    if not earlier and _is_by_a_task(request):
        grant_repeats.require_not_taken_back(tx, scope, new)
    return earlier


def _plan(tx: Transaction, request: pb.CreateGrantRequest) -> _Planned:
    scope, grant_id = writable_scope(tx, request.dataset), tx.new_statement_id(grants.ID_PREFIX)
    drafted, comment = draft(tx, request, scope, by_owner=True)
    cedar = policies.current(tx, scope).cedar
    (new,) = grant_overlaps.terms_in(tx, scope, grants.add_grant("", grant_id, drafted, comment))
    others, replaced = grant_overlaps.terms_in(tx, scope, cedar, drafted.caller), []
    if request.replace:
        replaced = [old.grant for old in grant_overlaps.replaced_by(new, others)]
        others = [old for old in others if old.grant not in replaced]
        cedar = grants.remove_grants(cedar, replaced) if replaced else cedar
    else:
        pending = grant_overlaps.proposed_terms(tx, scope, drafted.caller)
        hint = _how_to_keep_limits(tx, new, others + pending)
        grant_overlaps.require_nothing_lifted(tx, new, others + pending, hint)
    cedar = grants.add_grant(cedar, grant_id, drafted, comment)
    return _Planned(scope, drafted, new, others, replaced, cedar)


def _how_to_keep_limits(tx: Transaction, new: limits.Terms, existing: list[limits.Terms]) -> str:
    """A duration such as 30d ends later each time that it is given, so this names the time."""
    lifted = limits.lifts(new, grant_overlaps.overlapping(new, existing), tx.now)
    ends = [old.limits["time"] for old, names in lifted if "time" in names]
    same = f", with --expires {cedar_time(min(ends))}" if ends else ""
    return f"To keep them, give this grant the same limits{same}. To lift them, add --replace."


def _outlasts_runs(tx: Transaction, new: limits.Terms, others: list[limits.Terms]) -> str:
    """A notice, if a grant to download lasts longer than the caller may run that code."""
    ends = [
        old.limits.get("time", _NEVER)
        for old in others
        if Action.RUN in old.abilities and old.agent == new.agent and not old.has_expired(tx.now)
    ]
    if new.kind != Action.GET or not new.agent or not ends or max(ends) == _NEVER:
        return ""
    if (own := new.limits.get("time")) and own <= max(ends):
        return ""
    lasts, end = f"until {cedar_time(own)}" if own else "with no expiry", cedar_time(max(ends))
    return (
        f"The caller's runs end at {end}, but this download is permitted {lasts}. "
        f"To end both together, repeat this with --expires {end} --replace."
    )


def _described(tx: Transaction, planned: _Planned, proposal: str) -> pb.CreateGrantResponse:
    new, others = planned.new, planned.others
    response = pb.CreateGrantResponse(grant=grant_message(tx, new.grant), proposal=proposal)
    response.replaced.extend(grant_message(tx, grant) for grant in planned.replaced)
    grant_effects.describe(tx, planned.scope, new, others, response.grant)
    response.notices.extend(response.grant.cautions)
    if any(
        limits.lifted(old, new, tx.now)
        for old in grant_overlaps.overlapping(new, others)
        if old.is_live(tx.now)
    ):
        response.notices.append("Grants add up. For these terms to bind, add --replace.")
    if outlasts := _outlasts_runs(tx, new, others):
        response.notices.append(outlasts)
    if looser := grant_overlaps.looser_than_other_versions(tx, new, others):
        response.notices.append(f"It lacks limits that another version has under {looser}.")
    return response


def allow_destination(
    tx: Transaction, request: AllowDestinationRequest
) -> AllowDestinationResponse:
    destination = destinations.resolve(tx, request.name)
    before, grant_id = policies.current(tx, OPERATOR).cedar, tx.new_statement_id(grants.ID_PREFIX)
    cedar = grants.allow_destination(before, grant_id, destination.id, destination.name)
    store(tx, OPERATOR, cedar)
    return AllowDestinationResponse(grant=grant_id, cedar=grants.find_grants(cedar)[-1].text)


def create_rule(tx: Transaction, request: pb.CreateRuleRequest) -> pb.CreateRuleResponse:
    scope, rule_id = writable_scope(tx, request.dataset), tx.new_statement_id(rules.ID_PREFIX)
    cedar = policies.current(tx, scope).cedar
    if not request.suspend_on:
        cedar = rules.add_scan(cedar, rule_id, request.detect, request.pattern, request.redact)
    elif request.detect or request.pattern or request.redact:
        raise StrongroomError(Code.INVALID_ARGUMENT, "A rule either scans or suspends.")
    else:
        require_among(request.suspend_on, rules.ALERTS, "kind of alert")
        cedar = rules.add_suspension(cedar, rule_id, request.suspend_on)
    proposal, made = store(tx, scope, cedar), grants.find_grants(cedar)[-1]
    return pb.CreateRuleResponse(rule=grant_message(tx, made), proposal=proposal)


def create_exception(
    tx: Transaction, request: pb.CreateExceptionRequest
) -> pb.CreateExceptionResponse:
    scope = writable_scope(tx, request.dataset)
    cedar = exceptions.add_exception(
        policies.current(tx, scope).cedar,
        tx.new_statement_id(exceptions.ID_PREFIX),
        request.findings,
        request.reason,
        expiry(tx, request.expire_time),
    )
    proposal, made = store(tx, scope, cedar), grants.find_grants(cedar)[-1]
    return pb.CreateExceptionResponse(exception=grant_message(tx, made), proposal=proposal)


def revoke_grants(tx: Transaction, request: pb.RevokeGrantsRequest) -> pb.RevokeGrantsResponse:
    scope = writable_scope(tx, request.dataset)
    if not (request.grant or request.agent or request.caller):
        message = "Say which grants to revoke."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Use --agent, --to or --grant.")
    cedar = policies.current(tx, scope).cedar
    found, response = _matching(tx, request, cedar), pb.RevokeGrantsResponse()
    if request.withdraw_proposals:
        response.withdrawn.extend(_withdraw_own(tx, _proposing(tx, request, scope)))
    elif not found and request.unless_revoked:
        _require_none_proposed(tx, request, scope)
    elif not found:
        hint = f"See `{f'strongroom policy show {request.dataset}'.strip()}`."
        if proposed := _listed(_proposing(tx, request, scope)):
            hint = f"{' and '.join(proposed)} would make one. {_how_to_withdraw(proposed[0])}"
        raise StrongroomError(Code.NOT_FOUND, "No grant matches, so nothing was revoked.", hint)
    if found:
        response.proposal = _remove(tx, request, scope, found)
        response.grants.extend(grant_message(tx, grant) for grant in found)
    # A job that revokes by id is replacing grants, and its own new ones are meant to stay proposed.
    like = [] if request.withdraw_proposals else found
    response.still_proposed.extend(_listed(_proposing(tx, request, scope, like)))
    return response


def _remove(
    tx: Transaction, request: pb.RevokeGrantsRequest, scope: str, found: list[grants.Grant]
) -> str:
    """Returns the id of the proposal, if the removal needs one."""
    cedar = grants.remove_grants(policies.current(tx, scope).cedar, found)
    earlier = grant_repeats.earlier_proposal(tx, scope, cedar) if request.unless_revoked else ""
    proposal = earlier or store(tx, scope, cedar, by_a_task=request.unless_revoked)
    if scope != OPERATOR and tx.actor.has(ROLE_ADMIN) and not proposal:
        _remove_operators_permits(tx, found)
    return proposal


def _matching(tx: Transaction, request: pb.RevokeGrantsRequest, cedar: str) -> list[grants.Grant]:
    found = grants.find_grants(cedar)
    if request.grant:
        found = [grant for grant in found if grant.id == request.grant]
    if request.agent:
        versions = agents.versions(tx, request.agent, deleted_too=True)
        measurements, agent_id = {version.mrenclave for version in versions}, versions[0].agent_id
        # A grant by signer may cover any version, so it goes too.
        found = [
            grant for grant in found if grant.measurement in measurements or grant.agent == agent_id
        ]
    if request.caller:
        caller = identities.resolve_unchecked(tx, request.caller)
        found = [grant for grant in found if grant.caller == caller.id]
    return found


def _require_none_proposed(tx: Transaction, request: pb.RevokeGrantsRequest, scope: str) -> None:
    """Otherwise the revocation would succeed, and the grant could still take effect later."""
    if proposed := _listed(_proposing(tx, request, scope)):
        message = f"No such grant is in force, but {' and '.join(proposed)} would make one."
        raise StrongroomError(Code.CONFLICT, message, _how_to_withdraw(proposed[0]))


def _how_to_withdraw(proposal: str) -> str:
    return f"Its proposer can run: strongroom proposals withdraw {proposal}"


def _proposing(
    tx: Transaction, request: pb.RevokeGrantsRequest, scope: str, like: Sequence[grants.Grant] = ()
) -> list[Proposal]:
    """The open proposals that would make a matching grant, or one similar to any in `like`."""
    in_force = {grant.text for grant in grants.find_grants(policies.current(tx, scope).cedar)}

    def would_grant(cedar: str) -> bool:
        alike = [
            grant for grant in grants.find_grants(cedar) if any(map(grant.may_share_runs, like))
        ]
        return any(grant.text not in in_force for grant in _matching(tx, request, cedar) + alike)

    return [
        proposal
        for proposal in proposals.of_dataset(tx, scope)
        if grant_repeats.can_pass(tx, proposal) and would_grant(proposal.cedar)
    ]


def _withdraw_own(tx: Transaction, among: list[Proposal]) -> list[str]:
    own = [proposal for proposal in among if proposal.proposer_id == tx.actor.id]
    for proposal in own:
        proposals.close(tx, proposal, "withdrawn")
    return _listed(own)


def _listed(found: list[Proposal]) -> list[str]:
    """The ids of those that `proposals list` shows."""
    hidden = proposals.absorbed(found)
    return [proposal.id for proposal in found if proposal.id not in hidden]


def _remove_operators_permits(tx: Transaction, gone: list[grants.Grant]) -> None:
    """The operator's permit for a grant's calls has the same id as that grant."""
    cedar, ids = policies.current(tx, OPERATOR).cedar, {grant.id for grant in gone}
    if permits := [grant for grant in grants.find_grants(cedar) if grant.id in ids]:
        store(tx, OPERATOR, grants.remove_grants(cedar, permits))
