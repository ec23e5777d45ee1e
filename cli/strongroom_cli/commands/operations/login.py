"""`login`: a profile for a broker that someone else runs."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from strongroom._broker import enrolment
from strongroom._broker.fingerprints import own_fingerprint
from strongroom._broker.profiles import Profiles
from strongroom._sso.exchange import Applicant
from strongroom_cli import output
from strongroom_cli.arguments.inputs import read_text
from strongroom_cli.arguments.options import wrong_usage
from strongroom_cli.commands.audit import evidence
from strongroom_cli.commands.operations import sso
from strongroom_cli.invocation import JSON, command
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pem import (
    fingerprint,
    pem,
    read_certificates,
    read_token,
)
from strongroom_proto.transport import Credentials
from strongroom_proto.v1.identity_pb2 import Identity


@command(JSON)
def login(
    token: Annotated[
        str, typer.Argument(help="An invitation token, a file that contains one, or - for stdin.")
    ] = "",
    cert: Annotated[
        Path | None,
        typer.Option(
            help="Log in with your company's certificate. Include any intermediate certificates "
            "in the file."
        ),
    ] = None,
    key: Annotated[
        Path | None,
        typer.Option(help="The private key for --cert. [default: read from the --cert file]"),
    ] = None,
    address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="With --cert or --sso: the broker's address.")
    ] = "",
    ca: Annotated[
        Path | None,
        typer.Option(
            help="With --cert or --sso: the broker's CA certificate, from `keys export-ca`."
        ),
    ] = None,
    trust: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="For a sealed broker: the trust file from your own steward's `steward trust`.",
        ),
    ] = None,
    with_sso: Annotated[
        bool,
        typer.Option(
            "--sso", help="Sign in through your company's identity provider, in a browser."
        ),
    ] = False,
    device: Annotated[
        bool, typer.Option("--device", help="With --sso: show a code to enter on another device.")
    ] = False,
    token_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="With --sso: a file with a workload's token. The file is read again at each "
            "renewal.",
        ),
    ] = None,
    issuer: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="With --sso: the identity provider to use, if the broker has several.",
        ),
    ] = "",
    port: Annotated[
        int,
        typer.Option(
            min=0,
            max=65535,
            help="With --sso: the local port that the browser returns to. [default: any free port]",
            show_default=False,
        ),
    ] = 0,
    profile: Annotated[
        str,
        typer.Option(
            "--as",
            metavar="NAME",
            help="The name of the new profile. [default: the identity's name]",
        ),
    ] = "",
) -> None:
    """Log in with an invitation, single sign-on or a company's certificate, and save a profile.

    Your private key never leaves this machine.

    Examples:
        strongroom login token.txt
        strongroom login token.txt --trust trust.json
        strongroom login --address broker.example.com:7443 --ca broker-ca.pem --cert me.pem
        strongroom login --sso --address broker.example.com:7443 --ca broker-ca.pem
    """
    way = sso.Way(issuer, device, port, token_file)
    if with_sso:
        if token or cert or key or (token_file and (device or issuer or port)):
            message = (
                "--sso cannot be used with an invitation, --cert or --key, and --token-file "
                "cannot be used with --device, --issuer or --port."
            )
            raise wrong_usage(message, "See `strongroom login --help`.")
        applicant = applicant_at(address, ca, trust) if address or ca or trust else None
        return say_saved(*sso.log_in(profile, applicant, way))
    if any(vars(way).values()):
        raise wrong_usage("--device, --token-file, --issuer and --port need --sso.")
    if cert and address and ca and not token:
        _checked_ca(address, ca, trust)
        identity = enrolment.adopt(Profiles(), profile, address, ca, cert, key or cert)
        return say_saved(profile or identity.name, identity)
    if not token or cert or key or address or ca:
        message = "Give either an invitation, or --sso, or --cert, --address and --ca."
        raise wrong_usage(message, "See `strongroom login --help`.")
    if token == "-" or os.path.isfile(token):  # noqa: S105
        token = read_text(token, 1 << 16, "The token")
    invitation = read_token(token)
    name = profile or invitation.name
    if trust:
        _require_vouched_for(Credentials.of(invitation).ca, trust)
        invitation.sealed = True
    elif invitation.needs_trust:
        message = "To log in to a sealed broker as an owner, you need a steward's trust file."
        raise wrong_usage(message, "Ask your own steward for one, and give --trust FILE.")
    return say_saved(name, enrolment.log_in(Profiles(), name, invitation))


def applicant_at(address: str, ca: Path | None, trust: Path | None) -> Applicant:
    if not address or not ca:
        message = "Signing in to a broker needs both --address and --ca."
        raise wrong_usage(
            message, "Ask the operator for the CA file, which `strongroom keys export-ca` saves."
        )
    return Applicant(address, _checked_ca(address, ca, trust), sealed=bool(trust))


def _checked_ca(address: str, ca: Path, trust: Path | None) -> str:
    if not re.fullmatch(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9.-]+):[0-9]{1,5}", address):
        raise wrong_usage("--address must be HOST:PORT, like broker.example:7443.")
    text = pem(read_certificates(ca)[0])
    if trust:
        _require_vouched_for(text, trust)
    return text


def _require_vouched_for(ca: str, trust: Path) -> None:
    """The operator made the invitation, and could have made it for a broker of their own."""
    if not (vouched_for := evidence.read_trust(trust).ca):
        message = f"{trust} is from `trust export`, which only repeats what a broker says."
        raise wrong_usage(
            message, "Ask your own steward for a trust file from `strongroom steward trust`."
        )
    if fingerprint(ca) != vouched_for:
        message = "This is not the broker that the steward has attested."
        hint = (
            "If the broker's CA was rotated, get a new trust file from your steward. Otherwise, "
            "do not give this broker any data."
        )
        raise StrongroomError(Code.PROOF_INVALID, message, hint)


def say_saved(profile: str, identity: Identity) -> None:
    credentials, fields = Profiles().load(profile), output.plain(identity)
    facts = {"profile": profile, "address": credentials.address}
    facts["fingerprint"] = own_fingerprint(identity, credentials, credentials.sealed)
    facts["ca_fingerprint"] = fingerprint(credentials.ca)
    use = (
        "It is the default"
        if Profiles().resolve(None) == profile
        else f"Use it with --as {profile}"
    )
    text = f"Saved the profile '{profile}'. {use}.\n"
    keys = "id", "roles", "expire_time", "company", "subject"
    shown = {key: fields[key] for key in keys} | facts | {"profile": ""}
    output.answer(fields | facts, text + output.details(shown))
