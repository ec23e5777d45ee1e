"""The broker's collateral: the newest genuine edition of each piece that it has seen.

Platforms share pieces, so a revocation that arrives for one platform applies to all. Pieces are
verified again at each use.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Literal

from strongroom_attestation.dcap import pki
from strongroom_attestation.dcap.collateral import ROOT_CRL, Collateral, Piece, names_for
from strongroom_attestation.dcap.errors import QuoteError
from strongroom_attestation.dcap.verify import VerifiedQuote, platform_of, verify_quote
from strongroom_host.broker.core import paging
from strongroom_host.broker.core.records.catalog import HeldCollateral
from strongroom_host.broker.core.transaction import Transaction, timestamp
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import attestation_pb2 as pb

WARNING = timedelta(days=7)


class CollateralMissing(StrongroomError):
    names: Sequence[str] = ()


def verify(tx: Transaction, quote: bytes) -> VerifiedQuote:
    """Verifies a quote with this broker's root, collateral and time.

    Call it through `with_collateral`, which fetches missing pieces.
    """
    roots = [tx.constants.root]
    tee, platform = platform_of(quote, roots)
    names = names_for(tee, platform.fmspc, platform.ca)
    pieces = {name: piece for name in names if (piece := _stored_piece(tx, name))}
    if lacking := [name for name in names if name not in pieces or pieces[name].expires < tx.now]:
        first = pieces.get(lacking[0])
        message = _expiry(tx, first) if first else f"The broker has no {lacking[0]}."
        error = CollateralMissing(Code.COLLATERAL_UNAVAILABLE, message)
        error.names = lacking
        raise error
    return verify_quote(quote, Collateral.of([pieces[name] for name in names]), roots, tx.now)


def editions(tx: Transaction, quote: VerifiedQuote) -> object:
    """A value that changes when any piece that the quote needs is replaced or expires."""
    names = names_for(quote.report.tee, quote.platform.fmspc, quote.platform.ca)
    return [
        piece for name in names if (piece := _stored_piece(tx, name)) and piece.expires >= tx.now
    ]


def admit(tx: Transaction, piece: Piece) -> Literal["stored", "already_held", "older"]:
    try:
        signer = _require_genuine(tx, piece)
        # Intel reissues a signer's certificate with the same key, so a current piece can arrive
        # with an expired certificate.
        signer.require_current(min(tx.now, max(piece.expires, signer.start)))
    except QuoteError as error:
        message = f"The {piece.name} is refused: {error.problem}."
        raise StrongroomError(
            Code.ATTESTATION_REFUSED, message, "Fetch it again with `strongroom collateral fetch`."
        ) from None
    piece = replace(piece, expires=min(piece.expires, signer.end))
    if piece.issued > tx.now:  # a piece from the future would make every current piece look older
        message = (
            f"The {piece.name} is refused: it is dated {pki.iso(piece.issued)}, which is in the "
            "future."
        )
        raise StrongroomError(Code.ATTESTATION_REFUSED, message, "Check the broker's clock.")
    stored, known = tx.find(HeldCollateral, piece.name), _stored_piece(tx, piece.name)
    if (
        known
        and (piece.edition, piece.expires) <= (known.edition, known.expires)
        and _is_still_genuine(tx, known)
    ):
        tx.update(tx.get(HeldCollateral, piece.name), checked=tx.now)
        return "older" if piece.edition < known.edition else "already_held"
    tx.put(HeldCollateral(piece.name, stored.seq if stored else tx.tail.size, piece, tx.now))
    digest = hashlib.sha256(piece.content.encode()).hexdigest()
    tx.log("collateral.stored", name=piece.name, number=piece.number, sha256=digest)
    return "stored"


def due(tx: Transaction) -> list[str]:
    age = timedelta(seconds=tx.settings.collateral_refresh_seconds)
    return [record.id for record in tx.every(HeldCollateral) if record.checked <= tx.now - age]


def warnings(tx: Transaction) -> list[str]:
    pieces = (record.piece for record in tx.every(HeldCollateral))
    return [_expiry(tx, piece) for piece in pieces if piece.expires < tx.now + WARNING]


def admit_all(tx: Transaction, pieces: list[Piece]) -> pb.ImportCollateralResponse:
    response = pb.ImportCollateralResponse()
    # Admit the root's CRL first, because it may revoke the signers of the other pieces.
    for piece in sorted(pieces, key=lambda piece: (piece.name != ROOT_CRL, piece.edition)):
        getattr(response, admit(tx, piece)).append(_message(piece))
    if response.older and not response.stored:
        message = f"The broker has seen a newer {response.older[0].name}, and nothing here is new."
        hint = "Fetch it again. If `collateral list` shows a higher number, fetch with --early."
        raise StrongroomError(Code.ATTESTATION_REFUSED, message, hint)
    return response


def list_collateral(
    tx: Transaction, request: pb.ListCollateralRequest
) -> pb.ListCollateralResponse:
    found, token = paging.page(tx.values(HeldCollateral), request)
    pieces = [_message(record.piece) for record in found]
    return pb.ListCollateralResponse(pieces=pieces, next_page_token=token)


def _require_genuine(tx: Transaction, piece: Piece) -> pki.Certified:
    root = tx.constants.root
    signer = piece.signer(root)
    if piece.name != ROOT_CRL and (crl := _stored_piece(tx, ROOT_CRL)):
        pki.verified_crl(bytes.fromhex(crl.content), crl.signer(root), "CRL").require_unrevoked(
            signer
        )
    return signer


def _is_still_genuine(tx: Transaction, piece: Piece) -> bool:
    """Whether a stored piece is still genuine.

    A piece from a revoked signer must not block its replacement, however high its number.
    """
    try:
        _require_genuine(tx, piece)
    except QuoteError:
        return False
    return True


def _stored_piece(tx: Transaction, name: str) -> Piece | None:
    return record.piece if (record := tx.find(HeldCollateral, name)) else None


def _expiry(tx: Transaction, piece: Piece) -> str:
    verb = "expired" if piece.expires < tx.now else "expires"
    return f"The broker's {piece.name} {verb} at {pki.iso(piece.expires)}."


def _message(piece: Piece) -> pb.CollateralPiece:
    return pb.CollateralPiece(
        name=piece.name,
        number=piece.number,
        issue_time=timestamp(piece.issued),
        expire_time=timestamp(piece.expires),
    )
