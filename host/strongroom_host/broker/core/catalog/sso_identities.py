"""Identities that an OpenID Connect provider vouches for.

Each is a company identity whose subject is an issuer's `sub`. It gets a certificate only in
exchange for a token, by these steps:

1. The token is current, and is for this broker (OpenID Connect Core, section 3.1.3.7).
2. If a person's token has a nonce, it matches the key to certify. A workload's subject is listed in
   the settings.
3. The token has not been used. It is remembered for as long as step 1 would pass.
4. The identity's roles become those that the token gives, even if it gives none.
"""

import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

from strongroom_attestation.log.authority import Authority
from strongroom_attestation.log.fold import Identity
from strongroom_host.broker.core.catalog import identities, names
from strongroom_host.broker.core.records.catalog import (
    Certificate,
    EnrolledWorkload,
    LastRestore,
    Name,
    UsedToken,
)
from strongroom_host.broker.core.transaction import Actor, Transaction, new_id
from strongroom_host.broker.settings.sso import Issuer, SignedToken, SsoSettings
from strongroom_proto import pem, sso
from strongroom_proto.errors import Code, StrongroomError, quoted

MAX_USED_TOKENS = 2000  # remembered at one time, per identity
_PERSONS_TOKEN_AGE, _WORKLOADS_TOKEN_AGE = 600, 86400  # seconds, even if `exp` is later
_ISSUERS_CLOCK_AHEAD = 30
_BROKERS_CLOCKS_APART = timedelta(minutes=10)
_RETRY_HINT = "Sign in again, or get a new token."
_SETTINGS_HINT = "Have the operator check [sso] in broker.toml."


@dataclass(frozen=True)
class SignIn:
    identity_id: str
    life: timedelta  # of the certificate to issue


def sign_in(tx: Transaction, token: SignedToken, nonce: str) -> SignIn | StrongroomError:
    """`nonce` is derived from the key to certify.

    A refusal is returned, and not raised, when the transaction's changes must still commit.
    """
    issuer, claims = tx.settings.sso.root[token.table], token.claims
    if not isinstance(sub := claims.get("sub"), str) or not (
        0 < len(sub) <= 255 and sub.isprintable()
    ):
        raise _refused("The token has no valid `sub`.", _SETTINGS_HINT)
    if workload := issuer.workload(sub):
        _require_audience(claims, [issuer.audience])
        _require_claims(claims, workload.claims)
        roles, age, life = workload.role_numbers, _WORKLOADS_TOKEN_AGE, issuer.workload_seconds
    else:
        _require_persons_token(issuer, token, nonce, bool(tx.settings.sealed))
        roles = issuer.roles_of(_groups_in(claims, issuer.groups_claim))
        age, life = _PERSONS_TOKEN_AGE, issuer.person_seconds
    good_until = _require_current(tx, claims, age)
    if tx.find(UsedToken, token.digest):
        raise _refused("The token has already been used, and works only once.")

    identity = holder_of(tx, issuer, token)
    no_roles = _refused(
        f"No group in the token's {quoted(issuer.groups_claim)} claim has a role here.",
        "Ask to join a group that has a role. If you are in one, have the operator check "
        f"`scopes` in [sso.{token.table}].",
    )
    if not identity and not roles:
        raise no_roles
    name = workload.name if workload else identity.name if identity else _first_name(tx, token)
    identity = _enrol(tx, token.table, sub, name, roles)
    _remember(tx, token, identity, good_until)
    return SignIn(identity.id, timedelta(seconds=life)) if roles else no_roles


def holder_of(authority: Authority, issuer: Issuer, token: SignedToken) -> Identity | None:
    """The identity of the token's subject, even if it is revoked."""
    subject = issuer.subject(str(token.claims.get("sub")))
    return authority.find_by(Identity, company_subject=f"{token.table} {subject}")


def present_roles(
    authority: Authority, settings: SsoSettings, identity: Identity
) -> frozenset[int]:
    """The roles from the last sign-in, without any that the settings no longer give."""
    issuer = settings.root.get(identity.company)
    if not issuer or not identity.subject.startswith(prefix := issuer.subject("")):
        return frozenset()
    if workload := issuer.workload(identity.subject.removeprefix(prefix)):
        return workload.role_numbers & {*identity.roles}
    if authority.find(EnrolledWorkload, identity.id):
        return frozenset()
    return issuer.roles_of(issuer.groups) & {*identity.roles}


def with_present_roles(authority: Authority, settings: SsoSettings, actor: Actor) -> Actor:
    if not identities.signs_in(identity := authority.get(Identity, actor.id)):
        return actor
    if not (roles := present_roles(authority, settings, identity)):
        raise _refused(f"The identity '{identity.name}' no longer has any role.", "Sign in again.")
    return replace(actor, roles=roles)


def enrol_workloads(tx: Transaction) -> list[str]:
    """Creates the identities of listed workloads, and returns any problems.

    Owners can then grant to them before they sign in.
    """
    problems = []
    for table, issuer in tx.settings.sso.root.items():
        for workload in issuer.workloads:
            try:
                _enrol(tx, table, workload.subject, workload.name, workload.role_numbers)
            except StrongroomError as error:
                problems.append(f"In [sso.{table}]: {error}")
    return problems


def forget_expired(tx: Transaction) -> None:
    for identity in filter(identities.signs_in, tx.every(Identity)):
        _forget_expired_of(tx, identity)


def _require_persons_token(issuer: Issuer, token: SignedToken, nonce: str, sealed: bool) -> None:
    claims = token.claims
    if issuer.audience in sso.audiences_in(claims) or not issuer.client_id:
        raise _refused(f"No workload has the subject {quoted(claims['sub'])}.", _SETTINGS_HINT)
    _require_audience(claims, issuer.client_ids)
    if claims.get("azp") not in (None, *issuer.client_ids):
        raise _refused(f"The token was issued to another client, {quoted(claims['azp'])}.")
    if token.type.lower().removeprefix("application/") != "jwt" or "events" in claims:
        raise _refused("The token is not an ID token.")
    if "nonce" in claims and claims["nonce"] != nonce:
        raise _refused("The token was issued for another key.")
    if "nonce" not in claims and (sealed if issuer.require_nonce is None else issuer.require_nonce):
        hint = "Sign in with a browser, without --device. The setting is `require_nonce`."
        raise _refused("The token has no nonce, so it is not bound to your key.", hint)


def _require_audience(claims: dict[str, Any], ours: list[str]) -> None:
    """Refuses a token that names any other audience, which could replay the token to us."""
    named = sso.audiences_in(claims)
    if not named or any(audience not in ours for audience in named):
        message = f"The token is for {quoted(claims.get('aud'))}, and not for this broker alone."
        raise _refused(message, f"Get a token whose only audience is {quoted(ours[0])}.")


def _require_claims(claims: dict[str, Any], wanted: dict[str, str]) -> None:
    for name, value in wanted.items():
        if claims.get(name) != value:
            raise _refused(
                f"The token's {quoted(name)} claim does not have the value that this workload "
                "requires.",
                _SETTINGS_HINT,
            )


def _require_current(tx: Transaction, claims: dict[str, Any], age: int) -> datetime:
    """Raises unless the token is valid now. Returns the time at which it stops being valid."""
    times: list[Any] = [claims.get("iat"), claims.get("nbf", 0), claims.get("exp")]
    if not all(type(time) in (int, float) and 0 <= time < 2**53 for time in times):
        raise _refused("The token lacks a valid `iat` or `exp`.", _SETTINGS_HINT)
    (issued, begins, expires), now = times, tx.now.timestamp()
    if max(issued, begins) > now + _ISSUERS_CLOCK_AHEAD:
        raise _refused("The token is not valid yet.", "Check the issuer's and the broker's clocks.")
    if now >= (end := min(expires, issued + age)):
        raise _refused("The token has expired.")
    if (restore := tx.find(LastRestore)) and issued <= restore.time.timestamp():
        raise _refused("The token is older than the broker's restore, so it may have been used.")
    return datetime.fromtimestamp(end, UTC)


def _groups_in(claims: dict[str, Any], claim: str) -> list[str]:
    """Some providers give a single group as text."""
    groups = listed if isinstance(listed := claims.get(claim), list) else [listed]
    return [group for group in groups if isinstance(group, str)]


def _first_name(tx: Transaction, token: SignedToken) -> str:
    """The name for a new identity.

    It is only a label: it never changes, and nobody else has had it.
    """
    issuer, claims = tx.settings.sso.root[token.table], token.claims
    subject, said = issuer.subject(claims["sub"]), claims.get(issuer.name_claim)
    is_unverified = issuer.name_claim == "email" and claims.get("email_verified") is not True
    label = said.partition("@")[0].lower() if isinstance(said, str) and not is_unverified else ""
    label = re.sub("[^a-z0-9._]+", "-", label)[:25].strip("-")
    known = tx.find(Name, names.Kind.IDENTITY.value, name := f"{token.table}-{label}")
    is_free = not known or known.meanings == (f"{token.table} {subject}",)
    if label and is_free and all(workload.name != name for workload in issuer.workloads):
        return name
    # A label never contains two dashes in a row, so nobody can claim this name first.
    return f"{token.table}-{label}--{pem.subject_fingerprint(token.table, subject)[:10]}"


def _enrol(tx: Transaction, table: str, sub: str, name: str, roles: frozenset[int]) -> Identity:
    issuer = tx.settings.sso.root[table]
    subject = issuer.subject(sub)
    identity = tx.find_by(Identity, company_subject=f"{table} {subject}")
    if identity and identity.revoked:
        message = f"The identity '{identity.name}' has been revoked."
        raise _refused(message, "Signing in does not restore it. Ask an admin to readmit it.")
    if tx.find_by(Identity, live_name=name) not in (None, identity):
        raise _refused(f"The name '{name}' is someone else's.", _SETTINGS_HINT)
    if not identity:
        if tx.count(Identity, company=table) >= (most := issuer.max_identities):
            raise _refused(
                f"[sso.{table}] has reached its `max_identities`, {most}.", _SETTINGS_HINT
            )
        identity = identities.create(tx, name, roles, new_id("id"), company=table, subject=subject)
    elif (identity.name, frozenset(identity.roles)) != (name, roles):
        identities.record_name(tx, name, identity.id, table, subject)
        shown = identities.role_names(sorted(roles))
        tx.log("identity.changed", identity=identity.id, name=name, roles=shown)
    mark = tx.find(EnrolledWorkload, identity.id)
    if issuer.workload(sub) and not mark:
        tx.put(EnrolledWorkload(identity.id))
    elif mark and not issuer.workload(sub):
        tx.drop(mark)
    return identity


def _remember(tx: Transaction, token: SignedToken, identity: Identity, until: datetime) -> None:
    _forget_expired_of(tx, identity)
    if tx.count(UsedToken, identity_id=identity.id) >= MAX_USED_TOKENS:
        message = f"'{identity.name}' has signed in with {MAX_USED_TOKENS:,} recent tokens."
        hint = "Wait until some expire, or give the tokens a shorter life."
        raise StrongroomError(Code.QUOTA_EXCEEDED, message, hint)
    tx.put(UsedToken(token.digest, identity.id, until))


def _forget_expired_of(tx: Transaction, identity: Identity) -> None:
    past = tx.now - _BROKERS_CLOCKS_APART
    tx.drop(*(used for used in tx.where(UsedToken, identity_id=identity.id) if used.expires < past))
    tx.drop(*(own for own in tx.where(Certificate, identity_id=identity.id) if own.expires < past))


def _refused(message: str, hint: str = _RETRY_HINT) -> StrongroomError:
    return StrongroomError(Code.UNAUTHENTICATED, message, hint)
