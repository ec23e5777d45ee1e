"""A caller's grants side by side: what is left of each, and which limits a new one lifts."""

from collections.abc import Sequence
from dataclasses import replace

from strongroom_attestation.policy import grants, limits, syntax
from strongroom_attestation.policy.evaluate import load
from strongroom_attestation.policy.limits import Terms
from strongroom_attestation.policy.question import OPERATOR
from strongroom_host.broker.core.catalog import agents, proposals
from strongroom_host.broker.core.policy import counts, grant_wording
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError


def statements_in(cedar: str) -> list[syntax.Node]:
    """A grant's `positions` are indexes into this list."""
    return [*load(cedar).statements.values()]


def terms_in(tx: Transaction, scope: str, cedar: str, caller_id: str = "") -> list[Terms]:
    """The grants in that text, or one caller's, with what is left of their counts."""
    statements = statements_in(cedar)
    return [
        _with_counts(tx, scope, limits.read(grant, statements))
        for grant in grants.find_grants(cedar)
        if grant.id.startswith(grants.ID_PREFIX)
        and grant.caller
        and caller_id in ("", grant.caller)
        # The operator's permit for the calls of an owner's grant is no grant of its own.
        and (scope != OPERATOR or not _is_for_a_dataset(statements[grant.positions[0]]))
    ]


def proposed_terms(tx: Transaction, scope: str, caller_id: str) -> list[Terms]:
    """The terms of the caller's grants that still need signatures."""
    return [
        terms
        for proposal in proposals.of_dataset(tx, scope)
        if proposal.kind == proposals.ADDITION
        for terms in terms_in(tx, scope, proposal.cedar, caller_id)
    ]


def overlapping(new: Terms, existing: Sequence[Terms]) -> list[Terms]:
    return [old for old in existing if limits.overlap(new, old)]


def replaced_by(new: Terms, existing: Sequence[Terms]) -> list[Terms]:
    """The existing grants that share an ability with the new one."""
    return [old for old in overlapping(new, existing) if old.abilities & new.abilities]


def lifted_by(tx: Transaction, new: Terms, existing: Sequence[Terms]) -> list[str]:
    """In words, each grant whose limits the new one would lift, with those limits."""
    return [
        f"{old.grant.id} ({grant_wording.listed(tx, old, names)})"
        for old, names in limits.lifts(new, existing, tx.now)
    ]


def looser_than_other_versions(tx: Transaction, new: Terms, existing: Sequence[Terms]) -> str:
    """As `lifted_by`, against the caller's latest grant for another version of the agent."""
    alike = [
        old
        for old in existing
        if new.agent
        and old.agent == new.agent
        and limits.same_use(new, old)
        and not limits.overlap(new, old)
        and old.abilities & new.abilities
    ]
    return "".join(lifted_by(tx, new, alike[-1:]))


def require_nothing_lifted(
    tx: Transaction, new: Terms, existing: Sequence[Terms], hint: str
) -> None:
    if lifted := lifted_by(tx, new, overlapping(new, existing)):
        message = f"Grants add up, so this one would lift limits of {' and of '.join(lifted)}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)


def add(tx: Transaction, scope: str, policy: str, addition: str, replaced: Sequence[str]) -> str:
    """The policy without the replaced grants and with the new statements, if they lift nothing."""
    if replaced:
        gone = [grant for grant in grants.find_grants(policy) if grant.id in replaced]
        policy = grants.remove_grants(policy, gone)
    added = terms_in(tx, scope, addition)
    for number, new in enumerate(added):
        existing = [*terms_in(tx, scope, policy, new.grant.caller), *added[:number]]
        hint = "Take the grants one at a time, and give --replace where a limit is to go."
        require_nothing_lifted(tx, new, existing, hint)
    return syntax.append(policy, addition)


def _is_for_a_dataset(statement: syntax.Node) -> bool:
    return any(kind == "Dataset" for kind, _ in syntax.entities(statement["resource"]))


def _with_counts(tx: Transaction, scope: str, terms: Terms) -> Terms:
    grant, version = terms.grant, agents.measured(tx, terms.grant.measurement)
    agent = version.agent_id if version else grant.agent

    def spent(counter: str) -> int:
        if "/" in counter:
            return counts.spent_under(tx, scope, grant.caller, counter)
        if counter == "run_number":
            return counts.runs_so_far(tx, scope, grant.caller, grant.measurement)
        return counts.shared_after(tx, scope, grant.caller, agent, {}).get(counter, 0)

    left = {
        budget: max(0, terms.limits[budget] - spent(counter))
        for budget, counter in terms.counters.items()
    }
    return replace(terms, left=left, agent=agent)
