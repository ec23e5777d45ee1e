"""PolicyService: policies, and the grants, exceptions and rules in them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from strongroom_host.broker.api.revocation import change_and_stop_runs
from strongroom_host.broker.api.rpc import Handler, transactional, uninterrupted
from strongroom_host.broker.core.governance import (
    grant_edits,
    grant_effects,
    policy_check,
    stop_button,
)
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.transaction import Transaction


def narrowing(work: Callable[[Transaction, Any], Any]) -> Handler:
    """For a change of policy that live runs may not survive."""

    def change(request: Any, tx: Transaction) -> tuple[Any, stop_button.Stopped]:
        response = work(tx, request)
        return response, stop_button.stop_unpermitted(
            tx, policies.writable_scope(tx, request.dataset)
        )

    return uninterrupted(lambda rpc, request: change_and_stop_runs(rpc, partial(change, request)))


HANDLERS: dict[str, Handler] = {
    "GetPolicy": transactional(grant_effects.get_policy),
    "SetPolicy": narrowing(policies.set_policy),
    "CreateGrant": narrowing(grant_edits.create_grant),
    "PreviewGrant": transactional(grant_edits.preview_grant),
    "CreateException": transactional(grant_edits.create_exception),
    "CreateRule": transactional(grant_edits.create_rule),
    "RevokeGrants": narrowing(grant_edits.revoke_grants),
    "CheckPolicy": transactional(policy_check.check_policy),
}
