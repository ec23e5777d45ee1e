"""The [sso.NAME] tables of broker.toml: whose tokens are taken, and what roles they give."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ConfigDict, Field, RootModel, model_validator

from strongroom_host.broker.settings.company import CompanySettings
from strongroom_host.documents import Table
from strongroom_proto.sso import SEALED_AUDIENCE
from strongroom_proto.v1.access_pb2 import Role

SUBJECT_PREFIX = "oidc:"

_MAX_KEYS = 100
_RoleName = Literal["admin", "owner", "author", "caller", "approver", "auditor"]


def _printable(text: str) -> str:
    """Stewards are shown these values, so they must not contain control characters."""
    if not text.isprintable():
        raise ValueError("expected no line breaks or other control characters")
    return text


def _issuer_url(url: str) -> str:
    if not re.fullmatch(r"https://[\w.:\[\]-]+(/[\w./~%:-]*)?", url, re.ASCII):
        raise ValueError("expected a URL like https://login.example.com, with no query")
    return url


def keys_in(document: Any) -> list[dict[str, Any]]:
    """Of a JWK Set."""
    keys = document.get("keys") if isinstance(document, dict) else None
    if not isinstance(keys, list) or not all(isinstance(key, dict) for key in keys):
        raise ValueError('expected a JWK Set, like {"keys": [...]}')
    if len(keys) > _MAX_KEYS or any("d" in key or "k" in key for key in keys):
        raise ValueError(f"expected at most {_MAX_KEYS} keys, all of them public")
    return keys


def _key_set(text: str) -> str:
    if text:
        keys_in(json.loads(text))
    return text


def _numbers(roles: Iterable[str]) -> frozenset[int]:
    return frozenset(Role.Value(f"ROLE_{role.upper()}") for role in roles)


_Text = Annotated[str, AfterValidator(_printable)]
_TableName = Annotated[str, Field(pattern="^[a-z0-9][a-z0-9_-]{0,23}$")]


class Workload(Table):
    subject: _Text = Field(min_length=1, max_length=255)
    """The token's whole `sub`, like `system:serviceaccount:risk:scorer`."""
    claims: dict[_Text, _Text] = {}
    """Other claims that the token must have.

    If the subject is a name that can be reassigned, add a claim that cannot, such as
    `repository_id`.
    """
    name: str = Field(pattern="^[a-z0-9][a-z0-9._-]{0,62}$")
    """The identity's name."""
    roles: list[_RoleName] = Field(min_length=1)
    """The identity's roles. See docs/reference/keys-and-identities.md#roles."""

    @property
    def role_numbers(self) -> frozenset[int]:
        return _numbers(self.roles)


class Issuer(Table):
    """An OpenID Connect provider. See docs/reference/keys-and-identities.md#single-sign-on."""

    issuer: Annotated[str, AfterValidator(_issuer_url)]
    """The provider's URL, exactly as in the `iss` claim of its tokens."""
    ca: str = ""
    """A PEM file of the only CAs to trust for TLS to the provider, relative to the broker's folder.
    """
    use_proxy: bool = False
    """Whether the provider's keys are fetched through `gateway_proxy`."""
    jwks: Annotated[str, AfterValidator(_key_set)] = ""
    """The provider's public keys, as a JWK Set in JSON. If set, the broker fetches nothing."""
    keys_seconds: float = Field(300, ge=1, le=3600)
    """How long fetched keys are cached. A key that the provider withdraws works for this long."""
    client_id: _Text = ""
    """For people: the id of a public client at the provider, which `login --sso` uses."""
    tower_client_id: _Text = ""
    """The id of the tower's client, if it is not `client_id`."""
    scopes: list[_Text] = ["profile"]
    """The scopes to request besides `openid`, so that ID tokens include `name_claim` and
    `groups_claim`.
    """
    name_claim: _Text = "preferred_username"
    """The claim that names a person at their first login. Choose one that people cannot edit."""
    groups_claim: _Text = "groups"
    """The claim that lists a person's groups."""
    groups: dict[_Text, list[_RoleName]] = {}
    """The roles for each group. A person gets the roles of all their groups."""
    require_nonce: bool | None = None
    """Whether to refuse a person's token that has no nonce to bind it to their key.

    Most tokens from the device flow have none. If not set, this is true on a sealed broker.
    """
    person_seconds: float = Field(8 * 3600, ge=1, le=86400)
    """How long a person's certificate lasts."""
    audience: _Text = ""
    """For workloads: the `aud` claim of their tokens. Use a different value for each broker."""
    workload_seconds: float = Field(3600, ge=1, le=86400)
    """How long a workload's certificate lasts. The workload must get new tokens more often."""
    max_identities: int = Field(10_000, gt=0)
    """The most identities that this provider can ever have, including revoked ones."""
    workloads: list[Workload] = []

    @model_validator(mode="after")
    def _sound(self) -> Self:
        for_people, for_workloads = bool(self.groups), bool(self.workloads)
        if (bool(self.client_id), bool(self.audience)) != (for_people, for_workloads) or not (
            for_people or for_workloads
        ):
            raise ValueError("expected client_id with groups, audience with workloads, or both")
        if self.audience in self.client_ids:
            raise ValueError("expected an audience that is not a client's id")
        if len({workload.subject for workload in self.workloads}) < len(self.workloads):
            raise ValueError("expected each workload's subject only once")
        return self

    @property
    def client_ids(self) -> list[str]:
        return [client for client in (self.client_id, self.tower_client_id) if client]

    def subject(self, sub: str) -> str:
        """With the issuer, since another one may give the same `sub` to someone else."""
        return f"{SUBJECT_PREFIX}{self.issuer}#{sub}"

    def workload(self, sub: str) -> Workload | None:
        return next((workload for workload in self.workloads if workload.subject == sub), None)

    def roles_of(self, groups: Iterable[str]) -> frozenset[int]:
        return _numbers(role for group in groups for role in self.groups.get(group, ()))


class SsoSettings(RootModel[dict[_TableName, Issuer]]):
    model_config = ConfigDict(frozen=True, strict=True)

    root: dict[_TableName, Issuer] = {}

    def require_apart_from(self, companies: CompanySettings) -> None:
        if shared := self.root.keys() & companies.root.keys():
            raise ValueError(f"expected [sso.{min(shared)}] or [company.{min(shared)}], not both")
        if len({issuer.issuer for issuer in self.root.values()}) < len(self.root):
            raise ValueError("expected each issuer in only one [sso] table")
        patterns = [*self._names(), *((name, rule.name) for name, rule in companies.rules)]
        for (table, first), (other, second) in combinations(patterns, 2):
            is_clash = _gives(first, second) or _gives(second, first)
            if table in self.root and is_clash and (table != other or first == second):
                raise ValueError(f"two tables could give the same name: {first} and {second}")

    def require_fit_to_seal(self) -> None:
        """A workload's token is not bound to a key, so it must never be sent to the operator."""
        for name, issuer in self.root.items():
            if issuer.audience and not issuer.audience.startswith(SEALED_AUDIENCE):
                raise ValueError(
                    f"expected an audience in [sso.{name}] that begins with {SEALED_AUDIENCE}, "
                    "as the broker is sealed"
                )

    def keeper_of(self, name: str) -> str | None:
        """The table that may give this name."""
        return next((table for table, pattern in self._names() if _gives(pattern, name)), None)

    def _names(self) -> Iterable[tuple[str, str]]:
        for table, issuer in self.root.items():
            yield from [(table, f"{table}-*")] * bool(issuer.client_id)
            yield from ((table, workload.name) for workload in issuer.workloads)


def _gives(pattern: str, name: str) -> bool:
    return name.startswith(pattern[:-1]) if pattern.endswith("*") else name == pattern


@dataclass(frozen=True)
class SignedToken:
    """A token whose issuer's signature has been verified. Its claims are not yet checked."""

    table: str
    digest: str  # of all that the signature covers
    type: str
    claims: dict[str, Any]
