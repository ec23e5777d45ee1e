"""Describes a broker's release for a person, and checks that this machine builds the same."""

import hashlib
import json
import re
import time
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cryptography import x509

from strongroom_attestation.dcap.pki import INTEL_ROOT
from strongroom_host.broker.settings import measured
from strongroom_host.broker.settings.measured import Measured
from strongroom_host.gramine import find_gramine
from strongroom_host.image import diff
from strongroom_host.image.broker import ENTRYPOINT, build_broker
from strongroom_host.image.manifest import Manifest
from strongroom_host.image.store import Store
from strongroom_host.jail.walls import Jail
from strongroom_host.steward.home import Record
from strongroom_manifests.lint import lint
from strongroom_proto import sealed
from strongroom_proto.errors import Code, StrongroomError

Facts = Mapping[str, str]  # every input of a release, by a readable name

_START_SECONDS = 10  # how long to wait for a launcher that is still starting
_FIXED = "sealed.stewards", "sealed.threshold", "sealed.root"
_SETTING, _CA, _PUBLIC_CA, _PACKAGE = "setting ", "CA in ", "public CA ", "package "


@dataclass(frozen=True)
class Release:
    """A broker's image.

    Its files come from the launcher, and are checked against the measurement.
    """

    image: Manifest

    @classmethod
    def fetch(cls, address: str, measurement: str) -> "Release":
        def get(digest: str) -> bytes:
            return sealed.get(address, f"{sealed.RELEASES}/{measurement}/{digest}")

        try:
            image = Manifest(get(""), get)
        except StrongroomError as error:
            if error.code == Code.BROKER_UNREACHABLE:
                hint = "Try again once its operator has started it."
                raise StrongroomError(error.code, error.message, hint) from None
            if error.code != Code.NOT_FOUND:
                raise
            message = f"The broker at {address} has no release with the measurement {measurement}."
            raise StrongroomError(
                Code.NOT_FOUND, message, "Check the measurement with the broker's operator."
            ) from None
        if image.mrenclave.hex() != measurement or image.description["entrypoint"] != ENTRYPOINT:
            raise _refusal("what the launcher sent is not a broker with that measurement")
        return cls(image)

    @cached_property
    def public(self) -> Measured:
        return Measured.read(self._own_file(measured.NAME))

    @cached_property
    def facts(self) -> Facts:
        facts = dict(_flattened(self.public.settings, _SETTING))
        files = {f"{_CA}{name} ": text for name, text in self.public.files.items()}
        for place, text in (files | {_PUBLIC_CA: self._public_cas}).items():
            for certificate in measured.certificates_in(text):
                facts[place + hashlib.sha256(certificate).hexdigest()] = _subject(certificate)
        return facts | {_PACKAGE + name: said for name, said in diff.packages(self.image).items()}

    @cached_property
    def _public_cas(self) -> str:
        """The public CAs. Any other text in the file is refused: OpenSSL might read it as a CA."""
        text = self._own_file(measured.PUBLIC_CAS).decode(errors="replace")
        if measured.as_pem(measured.certificates_in(text)) != text:
            raise _refusal(f"its {measured.PUBLIC_CAS} is not in the form that Strongroom writes")
        if hashlib.sha256(text.encode()).hexdigest() != self.public.public_cas:
            raise _refusal(f"its settings do not have the SHA-256 of its {measured.PUBLIC_CAS}")
        return text

    def require_known_cas(self, accepted: Collection[str], before: Facts | None) -> None:
        """Refuses public CAs that this machine does not trust, unless they are accepted or were
        approved before.

        The operator chose the public CAs, and any of them could be used to read every outside call.
        """
        unknown = {
            digest: subject
            for digest, subject in _unknown_cas(self.facts).items()
            if digest not in accepted and _PUBLIC_CA + digest not in (before or {})
        }
        if unknown:
            subjects = ", ".join(unknown.values())
            message = f"The release's gateway trusts {subjects}, which this machine does not."
            options = " ".join(f"--accept-ca {digest}" for digest in unknown)
            hint = (
                "If you know that each is a public CA, run `strongroom steward approve` with "
                f"{options}"
            )
            raise StrongroomError(Code.MEASUREMENT_MISMATCH, message, hint)

    def require_fit(self, record: Record, before: Facts | None) -> None:
        """Refuses a release that nobody could intend to approve, such as one for another broker."""
        own = self.public.with_operators({}).sealed
        if not own or record.steward.key not in own.council.stewards:
            raise _refusal("this steward is not among its stewards")
        if own.root != record.root:
            raise _refusal("it trusts another attestation root than this steward does")
        for name in _FIXED:
            if before and before[_SETTING + name] != self.facts[_SETTING + name]:
                raise _refusal(f"it changes {name}, which would make it another broker")
        for finding in lint(self.image.document):
            raise _refusal(f"its manifest has {finding.key}: {finding.problem}")

    def rebuild(self, local: Store, jail: Jail, before: Facts | None) -> None:
        """Raises unless this installation builds the same image, from bases that this machine has
        made or imported.
        """
        bases = self.public.settings["bases"]
        if not local.vouches_for(bases[0]):
            local.own_base(find_gramine() if self.image.description["gramine"] else None)
        approved = json.loads(before[f"{_SETTING}bases"]) if before else []
        for base in bases:
            if not local.vouches_for(base) and (base not in approved or base == bases[0]):
                message = (
                    f"The release has the base {base}, which this machine has not made or imported."
                )
                hint = "Get that base from someone you trust, and run `strongroom base import`."
                raise StrongroomError(Code.MEASUREMENT_MISMATCH, message, hint)
        files = {name: self._own_file(name) for name in (measured.NAME, measured.PUBLIC_CAS)}
        own = build_broker(files, self.public.settings["sealed"], bases[0], local.blobs, jail)
        if own.mrenclave != self.image.mrenclave:
            theirs, ours = diff.packages(self.image).items(), diff.packages(own).items()
            names = ", ".join(sorted({name for name, _ in theirs ^ ours})) or "its built files"
            message = (
                f"This installation builds another image than the release. They differ in {names}."
            )
            hint = (
                "Install the same Strongroom wheel with the same lock file as the operator. If "
                "you already have, do not approve the release."
            )
            raise StrongroomError(Code.MEASUREMENT_MISMATCH, message, hint)

    def _own_file(self, name: str) -> bytes:
        if name not in self.image.source:
            raise _refusal(f"it has no {name}")
        return self.image.read(self.image.source[name])


def fetch(addresses: Sequence[str], measurement: str) -> Release:
    """Fetches from the first launcher that answers. A standby launcher does not listen."""
    give_up = time.monotonic() + _START_SECONDS
    while True:
        for address in addresses:
            try:
                return Release.fetch(address, measurement)
            except StrongroomError as error:
                is_last_try = address == addresses[-1] and time.monotonic() > give_up
                if error.code != Code.BROKER_UNREACHABLE or is_last_try:
                    raise
        time.sleep(0.2)


def describe(facts: Facts) -> list[str]:
    def setting(name: str) -> Any:
        return json.loads(facts[_SETTING + name])

    stewards = [key.partition("+")[0] for key in setting("sealed.stewards")]
    first_key = hashlib.sha256(setting("sealed.first_key").encode()).hexdigest()[:16]
    is_real = setting("sealed.root") == INTEL_ROOT.hex()
    lines = [
        f"It is Strongroom {facts[_PACKAGE + 'strongroom'].split()[0]}.",
        f"It works only while {setting('sealed.threshold')} of these stewards answer: "
        f"{', '.join(stewards)}. Their keys are:",
        *(f"  {key}" for key in setting("sealed.stewards")),
        "It gives data only to enclaves that Intel vouches for."
        if is_real
        else "It is SIMULATED: whoever runs it can read all its data.",
        f"Its first admin is '{setting('sealed.first_identity')}', with the key {first_key}.",
        f"Agents can be built on the bases {', '.join(base[:16] for base in setting('bases'))}.",
        f"Its gateway trusts {sum(name.startswith(_PUBLIC_CA) for name in facts)} public CAs.",
    ]
    for digest, subject in _unknown_cas(facts).items():
        lines.append(f"  This machine does not trust {subject}, whose SHA-256 is {digest}.")
    for name, value in facts.items():
        if name.startswith(_CA):
            file, digest = name.removeprefix(_CA).split()
            company = file.removeprefix("company-").removesuffix(".pem")
            power = f"sign in as anyone of the company {company}"
            if file.startswith("destination-"):
                power = "vouch for a destination, and so read calls to it"
            elif file.startswith("sso-"):
                table = file.removeprefix("sso-").removesuffix(".pem")
                power = f"vouch for the issuer of sso.{table}, and so sign in as anyone of it"
            lines.append(f"The CA {value}, whose SHA-256 is {digest}, can {power}.")
        elif name.startswith(f"{_SETTING}company.") and name.endswith(".identities"):
            lines.append(f"The rules of {name.removeprefix(_SETTING)} are {value}.")
        elif match := re.fullmatch(rf"{_SETTING}(sso\.[^.]+)\.issuer", name):
            lines += _describe_issuer(facts, match[1])
    if setting("remote_simulated_workers"):
        lines.append("It gives any worker a simulated platform's key, with which to forge quotes.")
    return lines


def _describe_issuer(facts: Facts, table: str) -> list[str]:
    prefix = f"{_SETTING}{table}."
    own = {name.removeprefix(prefix): facts[name] for name in facts if name.startswith(prefix)}
    keys = "Its keys are fetched over TLS, for which any of the public CAs can vouch."
    if json.loads(own["jwks"]):
        keys = "So can whoever holds a key in `jwks`: compare each with what the issuer publishes."
    elif json.loads(own["ca"]):
        keys = "Its keys are fetched over TLS, under its own CA alone."
    if json.loads(own["client_id"]):
        keys += (
            " Whoever controls a client that is named here can be anyone who signs in to it: check"
            " at the issuer that each serves this broker alone."
        )
    if own.get("require_nonce") == "false":
        keys += " A person who logs in with --device and no trust file could be impersonated."
    return [
        f"The issuer {own.pop('issuer')} can sign in as anyone of {table}. {keys}",
        *(f"  {name} = {value}" for name, value in own.items() if value not in ('""', "[]")),
    ]


def changes(before: Facts, after: Facts) -> list[str]:
    lines = []
    for name in sorted(before.keys() | after.keys()):
        if name not in after:
            lines.append(f"Removed: {name}, which was {before[name]}")
        elif name not in before:
            lines.append(f"Added: {name}, as {after[name]}")
        elif before[name] != after[name]:
            lines.append(f"Changed: {name}, from {before[name]} to {after[name]}")
    return lines


def _flattened(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, json.dumps(value)


def _unknown_cas(facts: Facts) -> dict[str, str]:
    """The subjects of the release's public CAs that this machine does not trust, by SHA-256."""
    known = {hashlib.sha256(certificate).hexdigest() for certificate in measured.machines_cas()}
    public = {name.split()[-1]: facts[name] for name in facts if name.startswith(_PUBLIC_CA)}
    return {digest: subject for digest, subject in public.items() if digest not in known}


def _subject(certificate: bytes) -> str:
    try:
        # Some old public CAs have invalid serial numbers.
        with warnings.catch_warnings(action="ignore"):
            return repr(x509.load_der_x509_certificate(certificate).subject.rfc4514_string())
    except (ValueError, x509.InvalidVersion):
        return "a CA that cannot be read"


def _refusal(problem: str) -> StrongroomError:
    message = f"This steward refuses the release: {problem}."
    return StrongroomError(
        Code.MEASUREMENT_MISMATCH, message, "Do not approve it, and tell the other stewards."
    )
