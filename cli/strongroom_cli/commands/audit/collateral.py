import asyncio
import re
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from strongroom._broker.connection import pages
from strongroom_attestation.dcap import pki
from strongroom_attestation.dcap.collateral import Collateral, Piece, names_claimed_by, names_for
from strongroom_attestation.dcap.errors import QuoteError
from strongroom_attestation.dcap.pki import INTEL_ROOT
from strongroom_cli import output
from strongroom_cli.arguments import names
from strongroom_cli.arguments.inputs import read_collateral, read_quote
from strongroom_cli.arguments.options import parsed, wrong_usage
from strongroom_cli.invocation import JSON, PROFILE, command, connect
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import MAX_REQUEST, check_at_most
from strongroom_proto.private import write_private
from strongroom_proto.v1.attestation_pb2 import ImportCollateralRequest, ListCollateralRequest

if TYPE_CHECKING:
    from strongroom_host.pcs import Pcs


_TRIES, _LONGEST_WAIT = 3, 120


@command(JSON)
def fetch(
    source: Annotated[
        str,
        typer.Option(
            "--from",
            metavar="intel|URL",
            help="Where to fetch from: intel, or the URL of a PCS or PCCS.",
        ),
    ],
    out: Annotated[Path, typer.Option(help="The JSON file to write.")],
    quote: Annotated[
        Path | None, typer.Option(help="Fetch for the platform that made this quote.")
    ] = None,
    fmspc: Annotated[
        str,
        typer.Option(
            metavar="HEX", help="Fetch for the platform with this FMSPC, instead of --quote."
        ),
    ] = "",
    tee: Annotated[
        Literal["sgx", "tdx"], typer.Option(help="With --fmspc: the kind of platform.")
    ] = "sgx",
    pck_ca: Annotated[
        Literal["platform", "processor"],
        typer.Option(help="With --fmspc: the Intel CA that issued the platform's PCK certificate."),
    ] = "platform",
    early: Annotated[
        bool,
        typer.Option(
            "--early",
            help="Fetch Intel's newest TCB evaluation, before it becomes the standard one.",
        ),
    ] = False,
    ca: Annotated[str, typer.Option(metavar="FILE", help="Also trust this CA for TLS.")] = "",
    root_crl: Annotated[
        str,
        typer.Option(
            metavar="URL",
            help="The URL of the root CA's revocation list, if it is not in the usual place.",
        ),
    ] = "",
) -> None:
    """Save one platform's collateral, for `quote verify` or `collateral import`.

    Examples:
        strongroom collateral fetch --from intel --quote quote.bin --out collateral.json
        strongroom collateral fetch --from https://pccs.example --fmspc 00606A000000 --out c.json
    """
    from strongroom_host import pcs

    if bool(quote) == bool(fmspc) or not re.fullmatch("([0-9a-fA-F]{12})?", fmspc):
        message = "Give either --quote, or --fmspc with 12 hexadecimal digits."
        raise wrong_usage(message, "`quote inspect` shows an FMSPC.")
    wanted = (
        names_claimed_by(read_quote(quote))
        if quote
        else names_for(tee, bytes.fromhex(fmspc), pck_ca)
    )
    service = pcs.Pcs(
        parsed(pcs.check_source, source, "--from"),
        root_crl=root_crl and parsed(pcs.check_url, root_crl, "--root-crl"),
        ca=ca,
        early=early,
    )
    # The root's CRL is last, as the root comes with the others.
    pieces = [_genuine(_patiently(service, name)) for name in wanted[::-1]][::-1]
    write_private(out, Collateral.of(pieces).to_json().encode())
    rows = [
        {"name": piece.name, "number": piece.number}
        | {"issue_time": pki.iso(piece.issued), "expire_time": pki.iso(piece.expires)}
        for piece in pieces
    ]
    now = datetime.now(UTC)
    output.notices(f"Warning: {piece.name} has expired." for piece in pieces if piece.expires < now)
    output.listing("pieces", rows, list(rows[0]))


@command(PROFILE, JSON)
def import_(
    path: Annotated[
        Path,
        typer.Argument(
            help="A JSON file from `collateral fetch`, or a folder of such files or of PCS replies."
        ),
    ],
) -> None:
    """Upload collateral. The broker keeps each piece that is genuine and newer than its own.

    Examples:
        strongroom collateral import collateral.json
    """
    request = ImportCollateralRequest(files=read_collateral(path))
    check_at_most(request.ByteSize(), MAX_REQUEST, "The collateral")
    with connect() as broker:
        response = broker.attestation.ImportCollateral(request)
    expired = (piece.name for piece in response.stored if piece.expire_time.seconds < time.time())
    output.notices(f"Warning: {name} has expired." for name in expired)
    document = output.plain(response)
    rows = [
        entry | {"outcome": key.replace("_", " ")} for key in document for entry in document[key]
    ]
    output.answer(document, output.table(rows, list(rows[0])))


@command(PROFILE, JSON)
def list_() -> None:
    """List the broker's collateral, and when each piece expires.

    Examples:
        strongroom collateral list
    """
    columns = "name", "number", "issue_time", "expire_time"
    output.listing("pieces", _pieces(), columns)


@command(PROFILE, JSON)
def show(
    name: Annotated[str, typer.Argument(help="The piece's name, from `collateral list`.")],
) -> None:
    """Show one piece of the broker's collateral.

    Examples:
        strongroom collateral show pck-crl/platform
    """
    fields = names.pick(_pieces(), name, "collateral", "name")
    fields["expired"] = datetime.fromisoformat(fields["expire_time"]) < datetime.now(UTC)
    output.show(fields)


def _pieces() -> list[names.Row]:
    with connect() as broker:
        found = pages(broker.attestation.ListCollateral, ListCollateralRequest())
        return [output.plain(piece) for page in found for piece in page.pieces]


def _patiently(service: "Pcs", name: str) -> Piece:
    from strongroom_host.pcs import Unavailable

    for _ in range(_TRIES - 1):
        try:
            return asyncio.run(service.fetch(name))
        except Unavailable as error:
            if error.retry_after is None or error.retry_after > _LONGEST_WAIT:
                raise
            output.notice(f"The service is busy. Waiting {error.retry_after:.0f} s, as it asks.")
            time.sleep(error.retry_after)
    return asyncio.run(service.fetch(name))


def _genuine(piece: Piece) -> Piece:
    """Better to learn it here than behind an air gap."""
    try:
        piece.signer(INTEL_ROOT)
    except QuoteError as error:
        message = f"The {piece.name} that was fetched is not Intel's: {error.problem}."
        raise StrongroomError(Code.ATTESTATION_REFUSED, message, "Use another source.") from None
    return piece
