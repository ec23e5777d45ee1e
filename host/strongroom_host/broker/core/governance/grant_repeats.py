"""Recognising a grant or a revocation that is asked for again, as by a task that is retried.

A second grant would have a count of its own, and so give the caller its runs twice.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta

from strongroom_attestation.mandate import sha256
from strongroom_attestation.policy.limits import Terms
from strongroom_attestation.policy.request import Action
from strongroom_host.broker.core.catalog import datasets, proposals
from strongroom_host.broker.core.governance import grant_effects
from strongroom_host.broker.core.policy import grant_overlaps, policies
from strongroom_host.broker.core.records.governance import Proposal
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import policy_pb2 as pb

_RETRIED_WITHIN = timedelta(days=1)
_MOST_CHANGES = 50  # of a policy, that are looked through


def earlier_grant(
    tx: Transaction, scope: str, new: Terms, request: pb.CreateGrantRequest
) -> pb.CreateGrantResponse | None:
    """The grant in force, or in a proposal of the actor's, that already does what `new` would."""
    slack = timedelta(seconds=request.unless_granted.expiry_slack_seconds)
    texts = {"": policies.current(tx, scope).cedar}
    texts |= {proposal.id: proposal.cedar for proposal in _own_proposals(tx, scope)}
    in_force = grant_overlaps.terms_in(tx, scope, texts[""], new.grant.caller)
    for proposal, cedar in texts.items():
        written = grant_overlaps.terms_in(tx, scope, cedar, new.grant.caller)
        is_addition = proposal and proposals.get(tx, proposal).kind == proposals.ADDITION
        together = in_force + written if is_addition else written
        for old in written:
            others = [terms for terms in together if terms is not old]
            if request.replace and grant_overlaps.replaced_by(new, others):
                continue
            if request.unless_granted.renew and old.is_spent:
                continue
            if _is_same(old, new, slack) and not old.has_expired(tx.now):
                grant = policies.grant_message(tx, old.grant)
                grant_effects.describe(tx, scope, old, others, grant)
                return pb.CreateGrantResponse(
                    grant=grant, notices=grant.cautions, proposal=proposal, existed=True
                )
    return None


def require_not_taken_back(tx: Transaction, scope: str, new: Terms) -> None:
    """A retry must not undo what an owner has just revoked or narrowed, unless the task did so.

    The time of expiry is not compared, because a task may compute it again at each attempt.
    """

    def like_it_in(cedar: str, changed: datetime) -> dict[str, str]:
        written = grant_overlaps.terms_in(tx, scope, cedar, new.grant.caller)
        unexpired = (old for old in written if not old.has_expired(changed))
        return {old.grant.text: old.grant.id for old in unexpired if _is_like(old, new)}

    if datasets.quorum_of(tx, scope) > 1:  # the owners would have to sign for it again
        return
    latest = policies.current(tx, scope).version
    for version in range(latest, 1, -1)[:_MOST_CHANGES]:
        after = (change := policies.archived(tx, scope, version)).policy
        if (changed := after.created or tx.now) < tx.now - _RETRIED_WITHIN:
            return
        before = policies.as_of(tx, scope, version - 1).cedar
        had = {} if after.cedar.startswith(before) else like_it_in(before, changed)
        if not had or not (gone := had.keys() - like_it_in(after.cedar, changed).keys()):
            continue
        if change.task_of == tx.actor.id:
            return
        message = f"This would bring back {had[min(gone)]}, which was taken back in the past day."
        hint = "If it should come back, make it with `strongroom grant` or in the tower."
        raise StrongroomError(Code.CONFLICT, message, hint)


def earlier_proposal(tx: Transaction, scope: str, cedar: str) -> str:
    """The id of the actor's open proposal of that whole policy, if there is one."""
    return next(
        (proposal.id for proposal in _own_proposals(tx, scope) if proposal.cedar == cedar), ""
    )


def can_pass(tx: Transaction, proposal: Proposal) -> bool:
    """Whether it changes the policy's text, and was not written for a text that has since gone."""
    if proposal.kind == proposals.REPLACEMENT:
        current = policies.current(tx, proposal.dataset_id).cedar
        return bool(proposal.detail["written_for"] == sha256(current))
    return proposal.kind == proposals.ADDITION


def _own_proposals(tx: Transaction, scope: str) -> Iterator[Proposal]:
    """Only those that the actor wrote alone, because their client signs the one it is given."""
    for proposal in proposals.of_dataset(tx, scope):
        has_parts = proposal.detail.get("reviews") or proposal.detail.get("merges")
        if proposal.proposer_id == tx.actor.id and not has_parts and can_pass(tx, proposal):
            yield proposal


def _is_like(old: Terms, new: Terms) -> bool:
    """One request makes a whole grant, or beside a grant to run, adds only further abilities."""
    is_the_other_form = (Action.RUN in old.abilities) != (Action.RUN in new.abilities)
    return _all_but_expiry(old) == _all_but_expiry(new) or (
        is_the_other_form and bool(grant_overlaps.replaced_by(new, [old]))
    )


def _all_but_expiry(terms: Terms) -> object:
    code = terms.grant.measurement, terms.grant.signer, terms.grant.agent, terms.product
    return code, terms.abilities, {**terms.limits, "time": "time" in terms.limits}


def _is_same(old: Terms, new: Terms, slack: timedelta) -> bool:
    if _all_but_expiry(old) != _all_but_expiry(new):
        return False
    ends, wanted = old.limits.get("time"), new.limits.get("time")
    return bool(ends == wanted or (ends and wanted and wanted - slack < ends < wanted))
