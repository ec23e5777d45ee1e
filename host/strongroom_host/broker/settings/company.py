"""The [company.NAME] tables of broker.toml: whose CA may speak for whom, and with what roles."""

import re
from dataclasses import dataclass
from itertools import combinations
from typing import Annotated, Literal, NamedTuple, Self

from cryptography import x509
from pydantic import AfterValidator, ConfigDict, Field, RootModel, model_validator

from strongroom_host.documents import Table
from strongroom_proto.v1.access_pb2 import Role

_SEGMENT = r"(?!\.\.?(?:/|\Z))[A-Za-z0-9._-]+"
SPIFFE_ID = re.compile(rf"spiffe://[a-z0-9._-]+(?:/{_SEGMENT})+")

# For each kind of subject: how a rule may be written, and what its * stands for.
_FORMS = {
    "uri": (r"[a-z][a-z0-9+.-]*:[^*\s]+(?:/\*)?", rf"{_SEGMENT}(?:/{_SEGMENT})*"),
    "dns": (r"(?:\*\.)?[a-z0-9_-]+(?:\.[a-z0-9_-]+)*", r"[a-z0-9_-]+"),
    "email": (r"(?:\*|[^*@\sA-Z]+)@[a-z0-9.-]+", r"[^@]+"),
    "subject": (r"[A-Z0-9.]+=[^*]+", ""),
}
_EXAMPLES = {
    "uri": "spiffe://bank.example/risk/scorer, or spiffe://bank.example/risk/*",
    "dns": "scorer.bank.example or *.bank.example, in lower case",
    "email": "risk@bank.example or *@bank.example, in lower case",
    "subject": "CN=Scorer,OU=Risk,O=Bank, with no *",
}
# The attributes that OpenSSL names in another way than `rfc4514_string` does.
_OPENSSL_NAMES = {
    "emailAddress": "1.2.840.113549.1.9.1",
    "unstructuredName": "1.2.840.113549.1.9.2",
    "SN": "2.5.4.4",
    "serialNumber": "2.5.4.5",
    "street": "STREET",
    "title": "2.5.4.12",
    "description": "2.5.4.13",
    "businessCategory": "2.5.4.15",
    "postalCode": "2.5.4.17",
    "name": "2.5.4.41",
    "GN": "2.5.4.42",
    "initials": "2.5.4.43",
    "generationQualifier": "2.5.4.44",
    "dnQualifier": "2.5.4.46",
    "pseudonym": "2.5.4.65",
    "organizationIdentifier": "2.5.4.97",
}
_NAME = "[a-z0-9][a-z0-9._-]{0,62}"

_RoleName = Literal["admin", "owner", "author", "caller", "approver", "auditor", "worker"]
NAME_HINT = "Get a new certificate, or have the operator check [company] in broker.toml."


def _from_openssl(subject: str) -> str:
    """Writes a subject as identities have it. OpenSSL also escapes each byte that is not ASCII."""

    def rewrite(part: re.Match[str]) -> str:
        if escaped := part["bytes"]:
            return bytes.fromhex(escaped.replace("\\", "")).decode()
        if name := part["name"]:
            return part[0].replace(name, _OPENSSL_NAMES.get(name, name))
        return part[0]  # an escaped character, so an escaped comma starts no attribute

    parts = r"(?P<bytes>(?:\\[89A-F][0-9A-F])+)|(?:^|[,+])(?P<name>\w+)=|\\."
    return re.sub(parts, rewrite, subject)


class Rule(Table):
    uri: str = ""
    """Matches a URI in the certificate, such as a SPIFFE id.

    In `spiffe://bank.example/risk/*`, the `*` is one or more path segments.
    """
    dns: str = ""
    """Matches a DNS name in the certificate, ignoring case.

    In `*.bank.example`, the `*` is one label.
    """
    email: str = ""
    """Matches an email address in the certificate, ignoring case.

    In `*@bank.example`, the `*` is the whole local part.
    """
    subject: Annotated[str, AfterValidator(_from_openssl)] = ""
    """Matches the certificate's whole subject, as printed by
    `openssl x509 -subject -nameopt RFC2253`. It cannot have a `*`.
    """
    name: str
    """The identity's name.

    If the rule has a `*`, the name must end in `*`, which is replaced by the matched text, with `.`
    for each `/`.
    """
    roles: list[_RoleName] = Field(min_length=1)
    """The identity's roles. A worker can have no other role.

    See docs/reference/keys-and-identities.md#roles.
    """

    @model_validator(mode="after")
    def _sound(self) -> Self:
        if sum(bool(getattr(self, form)) for form in _FORMS) != 1:
            raise ValueError(f"give exactly one of {', '.join(_FORMS)}")
        spiffe = self.uri.startswith("spiffe:")
        if not re.fullmatch(_FORMS[self.kind][0], self.pattern) or (
            spiffe and not SPIFFE_ID.fullmatch(self.uri.replace("*", "x"))
        ):
            raise ValueError(f"expected a {self.kind} like {_EXAMPLES[self.kind]}")
        if not re.fullmatch(_NAME + r"\*" * ("*" in self.pattern), self.name):
            like = "like risk-*, as the * must be in both" if "*" in self.pattern else "with no *"
            raise ValueError(f"expected a name in lower case, {like}")
        if "worker" in self.roles and len(set(self.roles)) > 1:
            raise ValueError("a worker can have no other role")
        return self

    @property
    def kind(self) -> str:
        return next(form for form in _FORMS if getattr(self, form))

    @property
    def pattern(self) -> str:
        return str(getattr(self, self.kind))

    @property
    def role_numbers(self) -> "list[Role.ValueType]":
        return sorted({Role.Value(f"ROLE_{role.upper()}") for role in self.roles})

    def name_for(self, value: str) -> str | None:
        """The name that this rule gives a subject, or None if it does not match.

        It may be invalid.
        """
        before, star, after = map(re.escape, self.pattern.partition("*"))
        match = re.fullmatch(f"{before}({star and _FORMS[self.kind][1]}){after}", value)
        return self.name.replace("*", match[1].replace("/", ".")) if match else None

    def reserves(self, name: str) -> bool:
        return name.startswith(self.name[:-1]) if "*" in self.name else name == self.name


class Company(Table):
    ca: str = Field(min_length=1)
    """A file with the company's root CAs.

    If it also has intermediate CAs, a certificate must chain through one of the lowest. This lets
    two companies share a root.
    """
    crl: str = ""
    """A file with a CRL from each CA that issues client certificates.

    It may also have CRLs from the CAs above those.
    """
    max_identities: int = Field(10_000, gt=0)  # a * must not grow the store without bound
    """The most identities that this company can ever have, including revoked ones."""
    identities: list[Rule] = Field(min_length=1)


class CompanySettings(RootModel[dict[Annotated[str, Field(pattern=f"^{_NAME}$")], Company]]):
    model_config = ConfigDict(frozen=True, strict=True)

    root: dict[Annotated[str, Field(pattern=f"^{_NAME}$")], Company] = {}

    @model_validator(mode="after")
    def _apart(self) -> Self:
        for a, b in combinations([rule for _, rule in self.rules], 2):
            if ("*" in a.name) == ("*" in b.name) and (a.reserves(b.name) or b.reserves(a.name)):
                raise ValueError(f"two rules could give the same name: {a.name} and {b.name}")
        return self

    @property
    def rules(self) -> list[tuple[str, Rule]]:
        return [(name, rule) for name, company in self.root.items() for rule in company.identities]

    def keeper_of(self, name: str) -> tuple[str, Rule] | None:
        """The only rule that may give this name. An exact name takes priority over one with a *."""
        keepers = (rule for rule in self.rules if rule[1].reserves(name))
        return min(keepers, key=lambda named: "*" in named[1].name, default=None)


@dataclass(frozen=True)
class Member:
    """A subject of a company, and what broker.toml makes of it."""

    company: str
    subject: str  # like "uri:spiffe://bank.example/risk"
    name: str
    rule: Rule
    path: tuple[x509.Certificate, ...] = ()  # from the certificate that it showed, to a root


class SignedCrl(NamedTuple):
    """A CRL from a company's file, with the CA whose signature on it has been verified."""

    company: str
    ca: x509.Certificate
    crl: x509.CertificateRevocationList
