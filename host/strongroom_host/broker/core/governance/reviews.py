"""The review that an owner sees for a request. Its SHA-256 is the digest that they approve.

The review names the old and new measurements. From those, the client computes the differences in
source and packages.
"""

import json
from typing import Any

from strongroom_attestation.policy import grants, limits, syntax
from strongroom_attestation.policy.narrowing import no_wider
from strongroom_attestation.policy.question import OPERATOR
from strongroom_attestation.policy.request import Action
from strongroom_host.broker.core.catalog import agents, blocks, destinations, identities
from strongroom_host.broker.core.policy import grant_overlaps, grant_wording, policies
from strongroom_host.broker.core.policy.grant_overlaps import statements_in
from strongroom_host.broker.core.records.catalog import AgentVersion, StoredDestination
from strongroom_host.broker.core.records.governance import GrantRequest
from strongroom_host.broker.core.transaction import Transaction
from strongroom_host.gateway.scanning import KINDS
from strongroom_proto.v1.destination_pb2 import Destination
from strongroom_wire.statement import canonical


def write(tx: Transaction, request: GrantRequest) -> str:
    # A job may ask for further grants, to download. They have the same caller and the same code.
    (asked, *more), statements = grants.find_grants(request.cedar), statements_in(request.cedar)
    named = list(dict.fromkeys(syntax.entities(statements)))
    version = agents.measured(tx, asked.measurement)
    policy = policies.current(tx, request.dataset_id).cedar
    since, base_only = _baseline(tx, policy, asked, version) if version else (None, False)
    base_only &= all(is_base_only(tx, request.dataset_id, grant.text) for grant in more)
    review = {
        "format": 1,
        "broker": tx.constants.origin,
        "request": request.id,
        "dataset": {"id": request.dataset_id, "name": blocks.name_of(tx, request.dataset_id)},
        "asker": _person(tx, request.asker_id),
        "caller": _person(tx, asked.caller),
        "approvers": [
            _person(tx, identifier)
            for kind, identifier in named
            if kind == "Caller" and identifier != asked.caller
        ],
        "actions": sorted(
            {
                action
                for statement in statements
                for _, action in syntax.entities(statement["action"])
            }
        ),
        "destinations": [
            _destination(tx, identifier) for kind, identifier in named if kind == "Destination"
        ],
        "version": _version(tx, version),
        "since": _version(tx, since),
        "base_only": base_only,
        "cedar": request.cedar,
    }
    return canonical(review | _job(tx, request) | _effect_on_limits(tx, request, policy)).decode()


def _job(tx: Transaction, request: GrantRequest) -> dict[str, object]:
    """The names of the job's datasets by their use, and a summary of each grant on this one."""
    if not request.job:
        return {}
    names: dict[str, list[str]] = {}
    for use, dataset_id in request.job:
        names.setdefault(use, []).append(blocks.name_of(tx, dataset_id))
    return {
        "job": names,
        "grants": [
            {
                "id": terms.grant.id,
                "permits": grant_wording.permits(tx, terms),
                "limits": [grant_wording.limit(tx, terms, name) for name in terms.limits],
                "unlimited": limits.unlimited(terms, KINDS),
            }
            for terms in grant_overlaps.terms_in(tx, request.dataset_id, request.cedar)
        ],
    }


def _effect_on_limits(tx: Transaction, request: GrantRequest, policy: str) -> dict[str, object]:
    """Leaves out empty fields, so that reviews without them keep the digests that owners signed."""
    lifts, replaces, looser = list[str](), list[str](), list[str]()
    for new in grant_overlaps.terms_in(tx, request.dataset_id, request.cedar):
        existing = grant_overlaps.terms_in(tx, request.dataset_id, policy, new.grant.caller)
        if lifted := grant_overlaps.lifted_by(tx, new, grant_overlaps.overlapping(new, existing)):
            lifts += lifted
            replaces += [old.grant.id for old in grant_overlaps.replaced_by(new, existing)]
        looser.append(grant_overlaps.looser_than_other_versions(tx, new, existing))
    effects = {
        "lifts": lifts,
        "replaces": replaces,
        "looser_than": " and under ".join(filter(None, looser)),
    }
    return {name: effect for name, effect in effects.items() if effect}


def is_base_only(tx: Transaction, dataset_id: str, cedar: str) -> bool:
    """Whether a request for this grant would be shown as changing only the base."""
    (asked,), policy = grants.find_grants(cedar), policies.current(tx, dataset_id).cedar
    version = agents.measured(tx, asked.measurement)
    return bool(version and _baseline(tx, policy, asked, version)[1])


def labels(tx: Transaction, new: str, old: str) -> dict[str, str]:
    """Readable names for the ids and measurements in the statements that differ."""
    before, after = (
        {json.dumps(statement): statement for statement in statements_in(text)}
        for text in (old, new)
    )
    changed = [(before | after)[key] for key in before.keys() ^ after.keys()]
    found = {}
    for kind, identifier in set(syntax.entities(changed)):
        if kind == "Destination":
            shown = _destination(tx, identifier)
            found[identifier] = "{name} at {url}".format(**shown)
            if "digest" in shown:
                whose = shown["credential_owner"] or "nobody"
                found[identifier] += f"; credential owner {whose}; digest {shown['digest']}"
        elif kind in ("Caller", "Agent"):
            name_of = identities.name_for_review if kind == "Caller" else agents.name_of
            found[identifier] = name_of(tx, identifier)
    for measurement in {syntax.pinned(statement, "measurement") for statement in changed}:
        if version := agents.measured(tx, measurement):
            found[measurement] = f"{version.name} {version.label}"
    return found


def same_but_for_base(
    tx: Transaction, policy: str, asked: grants.Grant, version: AgentVersion
) -> AgentVersion | None:
    """A build of the same upload on another base, if the caller is already granted one on terms
    that are no stricter.
    """
    statements = statements_in(policy)
    in_force = *statements, *statements_in(policies.current(tx, OPERATOR).cedar)
    forbids = json.dumps([statement for statement in in_force if statement["effect"] == "forbid"])
    for grant in reversed(grants.find_grants(policy)):
        if (
            grant.caller == asked.caller
            and (old := agents.measured(tx, grant.measurement))
            and agents.differ_in_base_alone(old, version)
            # A forbid that names the old measurement would not apply to the new one.
            and old.mrenclave not in forbids
            and not agents.is_suspended(tx, old)
            and no_wider(statements_in(asked.text), [statements[n] for n in grant.positions])
        ):
            return old
    return None


def _baseline(
    tx: Transaction, policy: str, asked: grants.Grant, version: AgentVersion
) -> tuple[AgentVersion | None, bool]:
    """The version to compare with, and whether only the base differs.

    A version whose grant was revoked is never chosen.
    """
    if old := same_but_for_base(tx, policy, asked, version):
        return old, True
    statements = statements_in(policy)
    for grant in reversed(grants.find_grants(policy)):
        old = agents.measured(tx, grant.measurement)
        actions = syntax.entities(statements[grant.positions[0]]["action"])
        to_run = ("Action", Action.RUN) in actions
        if to_run and old and old.agent_id == version.agent_id and not old.deleted:
            return old, False
    return None, False


def _person(tx: Transaction, identity_id: str) -> dict[str, str]:
    return {"id": identity_id, "name": identities.name_for_review(tx, identity_id)}


def _version(tx: Transaction, version: AgentVersion | None) -> dict[str, Any] | None:
    if not version:
        return None
    facts = {
        "name": version.name,
        "label": version.label,
        "mrenclave": version.mrenclave,
        "base": version.base,
    }
    return facts | {"uploader": _person(tx, version.author_id)}


def _destination(tx: Transaction, destination_id: str) -> dict[str, Any]:
    stored = tx.find(StoredDestination, destination_id)
    destination = destinations.describe(tx, stored) if stored else Destination()
    # Only a sealed broker adds these, so other reviews keep the digests that owners signed.
    whose = {"digest": destination.digest, "credential_owner": destination.credential_owner}
    return (whose if tx.settings.sealed else {}) | {
        "id": destination_id,
        "name": destination.name or "(removed)",
        "url": destination.url,
        "methods": list(destination.methods),
        "paths": list(destination.paths),
        "tools": [tool.name for tool in destination.tools],
    }
