"""Describes what each grant permits now, for `grant`, `policy show` and the tower."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from strongroom_attestation.policy import limits
from strongroom_attestation.policy.limits import Terms
from strongroom_attestation.policy.question import OPERATOR
from strongroom_attestation.policy.request import (
    CALL_COUNTS,
    CHOSEN,
    RUN_COUNTS,
    Action,
    CallFacts,
    EnclaveFacts,
    Request,
)
from strongroom_host.broker.core.catalog import agents, destinations, identities
from strongroom_host.broker.core.policy import grant_overlaps, grant_wording, policies
from strongroom_host.broker.core.transaction import Transaction
from strongroom_host.gateway.scanning import KINDS
from strongroom_proto.v1 import policy_pb2 as pb

# All but who calls which destination with which code, on which dataset, and when.
_NOT_KNOWN = CHOSEN[Action.CALL] | {
    *("approved", "run_approved", "run_number", "run_counts", "call_counts", "version", "derived"),
    *("signer", "product_id", "svn", *RUN_COUNTS, *CALL_COUNTS),
    *("tcb_status", "advisories", "tcb_explained", "tcb_evaluation_number", "machine"),
}


def get_policy(tx: Transaction, request: pb.GetPolicyRequest) -> pb.GetPolicyResponse:
    response = policies.get_policy(tx, request)
    policy = response.policy
    if policy.version == policies.current(tx, policy.scope).version:
        by_caller: dict[str, list[Terms]] = {}
        for terms in grant_overlaps.terms_in(tx, policy.scope, policy.cedar):
            by_caller.setdefault(terms.grant.caller, []).append(terms)
        messages = {(message.id, message.cedar): message for message in policy.grants}
        for own in by_caller.values():
            for terms in own:
                describe(tx, policy.scope, terms, own, messages[terms.grant.id, terms.grant.text])
                policy.warnings.extend(_warnings(tx, policy, terms, own))
    return response


def describe(
    tx: Transaction, scope: str, terms: Terms, others: Sequence[Terms], into: pb.Grant
) -> None:
    """`others` are the same caller's grants."""
    lifting = _lifting(tx, terms, others)
    lifted = {name for _, names in lifting for name in names}
    if all(name in lifted for name in terms.limits if name.endswith(" approval")):
        lifted.add("approvers")  # nothing waits for them under this grant
    into.permits.extend(grant_wording.permits(tx, terms))
    into.limits.extend(
        grant_wording.limit_with_what_is_left(tx, terms, name)
        for name in terms.limits
        if name not in lifted
    )
    into.unlimited.extend(limits.unlimited(terms, KINDS))
    into.inactive = _why_inactive(tx, terms)
    into.cautions.extend(
        f"{other.grant.id} lifts these limits: {grant_wording.listed(tx, terms, names)}."
        for other, names in lifting
    )
    into.cautions.extend(_needs_of_other_grants(tx, terms, others))
    into.cautions.extend(destinations_not_allowed(tx, scope, terms))


def destinations_not_allowed(tx: Transaction, scope: str, terms: Terms) -> Iterator[str]:
    operator, caller = policies.in_force(tx, OPERATOR).policy, terms.grant.caller
    simulated = tx.constants.simulated
    enclave = EnclaveFacts(terms.agent, terms.grant.measurement, "", 0, 0, False, simulated)
    asked = Request(caller, Action.CALL, scope, 0, caller, tx.now, 0, 0, enclave, None, False)
    for destination in terms.destinations if scope != OPERATOR else ():
        calling = replace(asked, call=CallFacts(destination))
        name = destinations.for_a_command(tx, destination)  # empty once it is removed
        if name and not operator.might_permit(calling, _NOT_KNOWN):
            yield f"The operator must permit it too, as by: strongroom destination allow {name}"


def _lifting(
    tx: Transaction, terms: Terms, others: Sequence[Terms]
) -> list[tuple[Terms, list[str]]]:
    """The live grants that give what this one gives, without some limits that it has."""
    return [
        (other, names)
        for other in grant_overlaps.overlapping(terms, others)
        if other.grant is not terms.grant
        and other.is_live(tx.now)
        and (names := limits.lifted(other, terms, tx.now))
    ]


def _needs_of_other_grants(tx: Transaction, terms: Terms, others: Sequence[Terms]) -> Iterator[str]:
    """A grant of further abilities holds only in runs that another grant permits."""
    if terms.kind != Action.RUN or terms.abilities & {Action.RUN, Action.WRITE}:
        return
    to_run = [
        other
        for other in grant_overlaps.overlapping(terms, others)
        if Action.RUN in other.abilities and other.is_live(tx.now)
    ]
    if not to_run:
        yield "It gives no runs, and no other grant to run this code is live."
    elif "run approval" in terms.limits and any(
        "run approval" not in other.limits for other in to_run
    ):
        yield (
            "It holds only in approved runs, and runs under another grant wait for no approval. "
            "To have every run approved, grant it with --replace."
        )


def _why_inactive(tx: Transaction, terms: Terms) -> str:
    version = agents.measured(tx, terms.grant.measurement)
    if not identities.is_live(tx, terms.grant.caller):
        return "Its caller is revoked."
    if terms.has_expired(tx.now):
        return "It has expired."
    if terms.is_spent:
        return "Its runs are spent."
    if terms.kind == Action.RUN and version and version.deleted:
        return "That version of the agent is deleted."
    if terms.kind == Action.RUN and (
        agents.is_suspended(tx, version) if version else agents.has_suspension(tx, terms.agent)
    ):
        return "The agent is suspended."
    return ""


def _warnings(
    tx: Transaction, policy: pb.Policy, terms: Terms, others: list[Terms]
) -> Iterator[str]:
    """Says where the policy permits more than its owner asked for, and which commands fix that."""
    if not identities.is_live(tx, terms.grant.caller):
        return
    for other, names in _lifting(tx, terms, others):
        is_renewal = not terms.is_live(tx.now) and others.index(other) > others.index(terms)
        if is_renewal and not limits.lifts(other, [terms], tx.now):
            continue
        commands = [_command("revoke", policy.dataset, "--grant", other.grant.id)]
        usable = grant_wording.without_removed_destinations(tx, other).abilities
        further = usable - terms.abilities - {Action.DIAGNOSTICS, Action.FAILURE}
        if further and Action.RUN in terms.abilities and grant_wording.can_be_written(other):
            kept = {
                name: value
                for name, value in other.limits.items()
                if name not in limits.OF_RESULTS
                and (name not in limits.OF_CALLS or further - {*Action})
            }
            options = grant_wording.options(tx, replace(other, abilities=further, limits=kept))
            commands.append(_grant_command(tx, policy.dataset, other, options))
        yield (
            f"{other.grant.id} lifts limits of {terms.grant.id}: "
            f"{grant_wording.listed(tx, terms, names)}. To have them hold: {' && '.join(commands)}"
        )
    statements = grant_overlaps.statements_in(policy.cedar)
    if limits.calls_outlast_runs(terms, statements) and not terms.has_expired(tx.now):
        command = _command("revoke", policy.dataset, "--grant", terms.grant.id)
        if grant_wording.can_be_written(terms) and not terms.is_spent:
            again = _grant_command(tx, policy.dataset, terms, grant_wording.options(tx, terms))
            command += f" && {again}"
        yield (
            f"The calls of {terms.grant.id} are permitted in runs that its own terms do not "
            f"permit, if another grant does. To limit them: {command}"
        )


def _grant_command(tx: Transaction, dataset: str, terms: Terms, options: list[str]) -> str:
    code = f"{agents.name_of(tx, terms.agent)}@{terms.grant.measurement}"
    caller = identities.for_a_command(tx, terms.grant.caller)
    return _command("grant", dataset, "--agent", code, "--to", caller, *options)


def _command(*words: str) -> str:
    return " ".join(filter(None, ("strongroom", *words)))
