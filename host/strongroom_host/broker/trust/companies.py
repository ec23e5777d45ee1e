"""The companies' CA and CRL files, kept current, and whom a client's certificate stands for."""

import asyncio
import logging
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import permutations
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm

from strongroom_host.broker import clock
from strongroom_host.broker.settings.company import NAME_HINT, CompanySettings, Member, SignedCrl
from strongroom_host.broker.trust.company_ca import CompanyCa, UnfitError, Vouched
from strongroom_proto import pem, sso
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.v1.access_pb2 import ROLE_OWNER

log = logging.getLogger("strongroom.broker")

_REMEMBERED = 4096
_UNREADABLE = (
    *(ValueError, UnsupportedAlgorithm, x509.InvalidVersion),
    *(x509.DuplicateExtension, x509.UnsupportedGeneralNameType),
)


@dataclass(frozen=True)
class _Loaded:
    cas: dict[str, CompanyCa] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)
    # Validating a path takes longer than the rest of a call.
    known: dict[tuple[bytes, bytes], tuple[Member, datetime]] = field(default_factory=dict)


class Companies:
    def __init__(
        self, folder: Path, settings: CompanySettings, broker: str, guests: bool = False
    ) -> None:
        self._folder, self._settings, self._broker = folder, settings, broker
        self._loaded, self._stamps, self._doubted = _Loaded(), list[object](), False
        self._roots = {"": sso.GUEST_CERTIFICATE} if guests else {}
        self.roots = ""  # PEM, for TLS
        # The CRLs that it has read, until they are in the authority. Other threads only append.
        self.unrecorded: list[SignedCrl] = []
        self.recording = asyncio.Lock()

    def load(self) -> None:
        """A broker does not start with a file that it cannot use."""
        self._stamps, loaded = self._stamp(), self._read()
        for problem in loaded.problems.values():
            hint = "Correct the file, or [company] in broker.toml."
            raise StrongroomError(Code.INVALID_ARGUMENT, problem, hint)
        self._use(loaded)

    def refresh(self) -> None:
        """A file that stays unusable shuts its company out. One that is half written does not."""
        if (stamps := self._stamp()) == self._stamps:
            return
        loaded = self._read()
        self._doubted = bool(loaded.problems) and not self._doubted
        if not self._doubted:
            self._stamps = stamps
            self._use(loaded)
            for problem in loaded.problems.values():
                log.warning("%s Its identities are refused until that is mended.", problem)

    def member(self, leaf_pem: bytes, sent_pem: bytes) -> Member | None:
        """None if it claims to be from the broker's own CA, and so is known by its hash or not."""
        loaded, now, key = self._loaded, clock.now(), (leaf_pem, sent_pem)
        if not self._settings.root:
            return None
        if (known := loaded.known.get(key)) and now <= known[1]:
            return known[0]
        try:
            leaf = x509.load_pem_x509_certificate(leaf_pem)
            if pem.broker_in(leaf.issuer) == self._broker:
                return None
            if leaf.not_valid_after_utc < now:
                raise UnfitError("has expired")
            sent = x509.load_pem_x509_certificates(sent_pem) if sent_pem else []
            found = {
                name: vouching
                for name, ca in loaded.cas.items()
                if (vouching := ca.vouch(leaf, sent, now))
            }
            if len(found) != 1:
                unusable = " whose files it can use" * bool(loaded.problems)
                raise UnfitError(f"does not chain to the CA of exactly one company{unusable}")
            ((company, vouched),) = found.items()
            member = self._match(company, vouched)
        except (UnfitError, *_UNREADABLE) as error:
            problem = error if isinstance(error, UnfitError) else "is malformed"
            message = f"The certificate {problem}."
            raise StrongroomError(Code.UNAUTHENTICATED, message, NAME_HINT) from None
        if len(loaded.known) >= _REMEMBERED:
            del loaded.known[next(iter(loaded.known))]
        loaded.known[key] = member, vouched.until
        return member

    def has_revoked(self, member: Member, leaf_pem: bytes) -> bool:
        """Of a certificate that was good when its call began."""
        ca = self._loaded.cas.get(member.company)
        return not ca or ca.lists_as_revoked(x509.load_pem_x509_certificate(leaf_pem))

    def still_an_owner(self, company: str, subject: str, leaf_pem: str) -> bool:
        """Of one who signed earlier. Their certificate may have run out since."""
        ca, (kind, _, value) = self._loaded.cas.get(company), subject.partition(":")
        if not ca or ca.lists_as_revoked(x509.load_pem_x509_certificate(leaf_pem.encode())):
            return False
        rules = self._settings.root[company].identities
        rule = next((rule for rule in rules if rule.kind == kind and rule.name_for(value)), None)
        return bool(rule and ROLE_OWNER in rule.role_numbers)

    def _match(self, company: str, vouched: Vouched) -> Member:
        for rule in self._settings.root[company].identities:
            subjects = vouched.subjects[rule.kind]
            names = {subject: name for subject in subjects if (name := rule.name_for(subject))}
            if len(names) > 1:
                raise UnfitError(f"has more than one name that fits {rule.pattern}")
            for value, name in names.items():
                return Member(company, f"{rule.kind}:{value}", name, rule, vouched.path)
        said = ", ".join(item for values in vouched.subjects.values() for item in values if item)
        raise UnfitError(f"is for {quoted(said)}, which no rule of the company {company} admits")

    def _use(self, loaded: _Loaded) -> None:
        # TLS keeps the roots of a company that is shut out, so that its people are told why.
        for name, ca in loaded.cas.items():
            self._roots[name] = "".join(map(pem.pem, ca.certificates))
        self._loaded, self.roots = loaded, "".join(self._roots.values())

    def _note(
        self, company: str, ca: x509.Certificate, crl: x509.CertificateRevocationList
    ) -> None:
        if (signed := SignedCrl(company, ca, crl)) not in self.unrecorded:
            self.unrecorded.append(signed)

    def _stamp(self) -> list[object]:
        files = (
            path for company in self._settings.root.values() for path in (company.ca, company.crl)
        )
        return [pem.stamp(self._folder / path) for path in files if path]

    def _read(self) -> _Loaded:
        cas, problems = {}, {}
        for name, company in self._settings.root.items():
            try:
                certificates = pem.read_certificates(self._folder / company.ca)
                if any(
                    pem.broker_in(certificate.subject) == self._broker
                    for certificate in certificates
                ):
                    raise ValueError("it has this broker's own CA")
                crls = _crls(self._folder / company.crl) if company.crl else []
                ca = CompanyCa(certificates, crls, partial(self._note, name))
                for certificate in certificates:
                    ca.crls_of(certificate)
                cas[name] = ca
            except (StrongroomError, OSError, TypeError, *_UNREADABLE) as error:
                cause = str(error).rstrip(".")
                problems[name] = f"The CA of the company {name} cannot be used: {cause}."
        for (name, ca), (other, theirs) in permutations(cas.items(), 2):
            if any(issuer.public_key() in theirs.keys for issuer in ca.issuers):
                problems[name] = (
                    f"The CA of the company {name} could also issue certificates for {other}."
                )
        return _Loaded({name: ca for name, ca in cas.items() if name not in problems}, problems)


def _crls(path: Path) -> list[x509.CertificateRevocationList]:
    try:
        return pem.read_crls(path)
    except ValueError:
        raise ValueError(f"{path} is not a CRL in PEM or DER") from None
