from enum import StrEnum
from hashlib import sha256
from pathlib import Path
from typing import Annotated

import typer

from strongroom._broker import enrolment
from strongroom._broker.connection import pages
from strongroom._broker.fingerprints import own_fingerprint
from strongroom._broker.profiles import Profiles
from strongroom_cli import output
from strongroom_cli.arguments import names
from strongroom_cli.arguments.inputs import read_password
from strongroom_cli.arguments.options import parsed, wrong_usage
from strongroom_cli.arguments.times import parse_time
from strongroom_cli.commands.operations.login import say_saved
from strongroom_cli.invocation import JSON, PROFILE, chosen_profile, command, connect
from strongroom_cli.machine import broker_folder, require_linux
from strongroom_proto import pem
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.private import write_private
from strongroom_proto.transport import Credentials
from strongroom_proto.v1 import access_pb2
from strongroom_proto.v1 import identity_pb2 as pb
from strongroom_proto.v1.broker_pb2 import GetStatusRequest

Role = StrEnum("Role", "ADMIN OWNER AUTHOR CALLER APPROVER AUDITOR WORKER")
Format = StrEnum("Format", "PEM PKCS12")


@command(PROFILE, JSON)
def add(
    name: str,
    roles: Annotated[
        list[Role], typer.Option("--role", help="A role to give the identity. May be repeated.")
    ],
    invite: Annotated[
        bool,
        typer.Option(
            "--invite",
            help="Print an invitation token for `login`, instead of saving a profile on this "
            "machine.",
        ),
    ] = False,
    reusable: Annotated[
        bool, typer.Option("--reusable", help="Let any number of workers enrol with the token.")
    ] = False,
    expires: Annotated[
        str,
        typer.Option(
            metavar="TIME", help="When the token expires. [default: 7d, or 90d with --reusable]"
        ),
    ] = "",
) -> None:
    """Create an identity, with a profile on this machine or an invitation for another machine.

    Examples:
        strongroom identity add reports --role caller
        strongroom identity add alice --role owner --role author --invite > token.txt
        strongroom identity add fleet --role worker --invite --reusable > token.txt
    """
    if (reusable or expires) and not invite:
        raise wrong_usage(
            "--reusable and --expires apply only to an invitation token.", "Add --invite."
        )
    end = parsed(parse_time, expires, "--expires") if expires else None
    if not invite:
        enrolment.make_room(Profiles(), name)
    with connect() as broker:
        request = pb.CreateIdentityRequest(
            name=name,
            roles=[access_pb2.Role.Value(f"ROLE_{role.name}") for role in roles],
            reusable=reusable,
            token_expire_time=end,
        )
        created = broker.identities.CreateIdentity(request)
    if invite:
        return _invited(created.identity, created.token)
    invitation = pem.read_token(created.token)
    invitation.address = broker.credentials.address
    return say_saved(name, enrolment.log_in(Profiles(), name, invitation))


@command(PROFILE, JSON)
def list_() -> None:
    """List identities.

    Examples:
        strongroom identity list
    """
    rows = _identities()
    columns = ["name", "id", "roles", "expire_time", "revoked"]
    columns += ["fleet_id"] * any(row["fleet_id"] for row in rows)
    columns += ["company", "subject"] * any(row["company"] for row in rows)
    output.listing("identities", rows, columns)


@command(PROFILE, JSON)
def show(
    name: Annotated[str, typer.Argument(help="An identity's name or id. [default: you]")] = "",
) -> None:
    """Show an identity. With no name, show your own, and the profiles on this machine.

    Examples:
        strongroom identity show
        strongroom identity show reports
    """
    if name:
        living_last = sorted(_identities(), key=lambda identity: not identity["revoked"])
        fields = names.pick(living_last, name, "identity", "name", "id")
    else:
        with connect() as broker:
            status = broker.broker.GetStatus(GetStatusRequest())
        fields = output.plain(status.identity) | {
            "fingerprint": own_fingerprint(status.identity, broker.credentials, status.sealed),
            "address": broker.credentials.address,
            "profile": Profiles().resolve(chosen_profile.get()),
        }
        fields["profiles"] = Profiles().names()
    output.show(fields)


@command(PROFILE, JSON)
def renew(
    keep_old: Annotated[
        bool,
        typer.Option(
            "--keep-old",
            help="Keep the old certificate valid until it expires, so that exported copies still "
            "work.",
        ),
    ] = False,
) -> None:
    """Replace this profile's key and certificate, and trust the broker's current CA.

    A profile with a company's certificate keeps that certificate, and only updates the CA.

    Examples:
        strongroom identity renew --as reports
    """
    name = Profiles().resolve(chosen_profile.get())
    identity = enrolment.renew(Profiles(), name, keep_old)
    with connect() as broker:
        broker.broker.GetStatus(GetStatusRequest())  # this first use ends the old certificate
    say_saved(name, identity)


@command(PROFILE, JSON)
def revoke(name: str) -> None:
    """Revoke an identity permanently. Nobody can then change the policy of datasets that it owns.

    Examples:
        strongroom identity revoke reports
    """
    with connect() as broker:
        identity = broker.identities.RevokeIdentity(pb.RevokeIdentityRequest(name=name)).identity
    output.answer(output.plain(identity), f"Revoked {identity.name} ({identity.id}).")


@command(PROFILE, JSON)
def export(
    out: Annotated[Path, typer.Option(help="A folder for PEM, or a file for PKCS#12.")],
    form: Annotated[
        Format, typer.Option("--format", help="The format to save. Use PKCS#12 for Java and .NET.")
    ] = Format.PEM,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite existing files.")] = False,
) -> None:
    """Save a profile's key and certificates for other tools.

    For PKCS#12, the password is read from stdin.

    Examples:
        strongroom identity export --as reports --out pem/
        strongroom identity export --as reports --format pkcs12 --out reports.p12 < password.txt
    """
    own = Profiles().load(chosen_profile.get())
    texts = {out / "ca.pem": own.ca, out / "cert.pem": own.certificate, out / "key.pem": own.key}
    for path in [out] if form == Format.PKCS12 else texts:
        if path.is_file() and not replace:
            message = f"{path} exists, so nothing was saved."
            raise StrongroomError(Code.ALREADY_EXISTS, message, "To overwrite it, give --replace.")
    if form == Format.PKCS12:
        files = {out: pem.pkcs12(own.ca, own.certificate, own.key, read_password())}
    else:
        out.mkdir(mode=0o700, parents=True, exist_ok=True)
        files = {path: text.encode() for path, text in texts.items()}
    for path, data in files.items():
        write_private(path, data)
    paths = [str(path) for path in files]
    text = f"Saved {', '.join(paths)}. The broker is at {own.address}."
    output.answer({"address": own.address, "files": paths}, text)


@command(JSON)
def recover(name: str) -> None:
    """Print a new invitation for an identity whose key is lost or expired.

    Run this on the broker's own machine.

    Examples:
        strongroom identity recover admin
    """
    require_linux()
    from strongroom_host.broker.app.installation import open_installation
    from strongroom_host.broker.app.recovery import invite_again

    with open_installation(broker_folder()) as opened:
        identity, token = opened.run(invite_again, opened.keys, name)
    _invited(identity, token)


@command(JSON)
def readmit(name: str) -> None:
    """Let a revoked company subject return as a new identity.

    Run this on the broker's own machine.

    Examples:
        strongroom identity readmit risk-scorer
    """
    require_linux()
    from strongroom_host.broker.app.installation import open_installation
    from strongroom_host.broker.core.catalog import company_identities

    with open_installation(broker_folder()) as opened:
        subjects = opened.run(company_identities.readmit, name)
    text = (
        f"The next call by {', '.join(subjects)} creates a new identity, with nothing that the "
        "old identity owned or was granted."
    )
    output.answer({"name": name, "subjects": subjects}, text)


@command(PROFILE, JSON)
def fingerprint() -> None:
    """Print your fingerprint, which tells you apart from anyone else with your name.

    Send it to others over a channel that you trust.

    Examples:
        strongroom identity fingerprint --as bob
    """
    with connect() as broker:
        own = (status := broker.broker.GetStatus(GetStatusRequest())).identity
    digest = own_fingerprint(own, broker.credentials, status.sealed)
    output.answer({"name": own.name, "id": own.id, "fingerprint": digest}, f"{own.name}@{digest}")


def _identities() -> list[names.Row]:
    with connect() as broker:
        found = pages(broker.identities.ListIdentities, pb.ListIdentitiesRequest())
        return [output.plain(identity) for page in found for identity in page.identities]


def _invited(identity: pb.Identity, token: str) -> None:
    invitation = pem.read_token(token)
    end = pem.expiry_of(Credentials.of(invitation).certificate)
    when = f"before {end:%Y-%m-%d %H:%M} UTC"
    use = (
        f"Each `strongroom worker --token-file` with this token, {when}, joins"
        if identity.fleet_id == identity.id
        else f"Whoever first runs `strongroom login` with this token, {when}, becomes"
    )
    ca = sha256(invitation.ca_certificate).hexdigest()
    output.notice(
        f"{use} {identity.name}.\n"
        f"It points to {invitation.address}, whose CA has the fingerprint {ca}."
    )
    facts = {"token": token, "address": invitation.address, "ca_fingerprint": ca}
    facts["token_expire_time"] = f"{end:%Y-%m-%dT%H:%M:%SZ}"
    output.answer(output.plain(identity) | facts, token)
