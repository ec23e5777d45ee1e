"""Extra rules for policies on a sealed broker, whose admins the owners do not trust.

An admin can create identities, have images built and signed, and register destinations. So an
owner's permit must name its callers, code and destinations. An admin also reads the log and sees
sizes, so the operator's policy may not test what an agent sends. The operator's policy also may not
be the only protection for someone else's task.
"""

from operator import attrgetter

from strongroom_attestation.log.fold import Identity
from strongroom_attestation.policy import permits, rules, syntax
from strongroom_attestation.policy.evaluate import load
from strongroom_attestation.policy.question import OPERATOR
from strongroom_attestation.policy.request import Action
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN

_CONTENT = {"method", "path", "tool", "arguments", "numbers", "detected"}
_CONTENT |= {"result_fits", "result_detected"}
_SEARCHES = {rules.PATTERN, rules.REDACT, rules.RESULT_SCHEMA}


def require_allowed(tx: Transaction, scope: str, old: str, new: str) -> None:
    if not tx.settings.sealed:
        return
    for name, statement in permits.new_statements(old, new).items():
        if scope == OPERATOR:
            _require_no_content_tests(statement, load(new).label(name))
        elif statement["effect"] == "permit":
            _require_limited(tx, statement, load(new).label(name))


def require_may_run_alone(tx: Transaction, caller_id: str) -> None:
    """On a sealed broker, only the first admin may run without a dataset.

    In such a run, the operator's policy alone chooses the code and where the task may be sent.
    """
    if not tx.settings.sealed:
        return
    # Do not use the setting `first_identity`: a later release could set it to anyone's name.
    admins = (identity for identity in tx.values(Identity) if ROLE_ADMIN in identity.roles)
    if caller_id != min(admins, key=attrgetter("seq")).id:
        raise StrongroomError(
            Code.POLICY_REFUSED,
            "On a sealed broker, a run needs a dataset. With none, only the operator's policy "
            "would guard the task, so the operator could read it.",
            "Give it an input from an owner you trust. One small file of your own is enough: run "
            "`strongroom dataset add`, and then `strongroom grant` on that dataset.",
        )


def _require_limited(tx: Transaction, permit: syntax.Node, label: str) -> None:
    if (actions := syntax.actions_of(permit)) == {Action.ACCEPT}:  # `accept` alone gives no access
        return
    # Without `inspect`, only the run's caller is told of a failure.
    if actions != {Action.FAILURE} and not permits.limited_to(permit, permits.PRINCIPAL):
        raise _refused(
            f"a permit must name whom it is for, as an admin can make any identity: see {label}",
            'Write principal == Caller::"ID", or use `strongroom grant`.',
        )
    signers = permits.limited_to(permit, "signer")
    by_a_release_key = signers and tx.constants.image_signer not in signers
    if not permits.limited_to(permit, "measurement") and not by_a_release_key:
        raise _refused(
            "a permit must name a measurement or a release key, or it would cover images that "
            f"nobody has rebuilt: see {label}",
            'Add context.measurement == "MRENCLAVE", or use `strongroom grant`.',
        )
    if Action.CALL in actions and not permits.limited_to(permit, "destination"):
        raise _refused(
            f"a permit must name its destinations, as an admin can add any: see {label}",
            'Add context.destination == Destination::"ID", or use `strongroom grant --allow`.',
        )


def _require_no_content_tests(statement: syntax.Node, label: str) -> None:
    tests = [f"@{name}" for name in _SEARCHES.intersection(statement.get("annotations", ()))]
    # Only the first admin runs on a task alone.
    if statement["resource"].get("entity", {}).get("type") != "Task":
        used = _CONTENT.intersection(syntax.facts_used(statement))
        tests += [f"context.{name}" for name in used]
    if tests:
        raise _refused(
            f"the operator's policy cannot use {min(tests)}, as its decisions would tell the "
            f"operator what agents send: see {label}",
            "Ask the owners to put that in their own policies.",
        )


def _refused(reason: str, remedy: str) -> StrongroomError:
    return StrongroomError(Code.INVALID_ARGUMENT, f"On a sealed broker, {reason}.", remedy)
