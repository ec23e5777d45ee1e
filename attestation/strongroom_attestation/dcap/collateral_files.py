"""Collateral as people keep it: one JSON file, or a folder of replies. Nothing here is verified."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from datetime import datetime
from urllib.parse import unquote

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from strongroom_attestation.dcap import pki
from strongroom_attestation.dcap.collateral import (
    PCK_CRL,
    ROOT_CRL,
    Collateral,
    Piece,
    names_claimed_by,
)
from strongroom_attestation.dcap.errors import Check, QuoteError
from strongroom_attestation.dcap.quote_files import json_problem, leaves, to_bytes
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import check_at_most
from strongroom_proto.text import decode

MAX_FILE = 1 << 20
MAX_FILES = 256
MAX_CERTIFICATES = 32

_FIELDS = [member.name for member in fields(Collateral)]
_PEM = re.compile(r"-----BEGIN (CERTIFICATE|X509 CRL)-----([^-]*)-----END")
_REPLY = re.compile(r'"(tcbInfo|enclaveIdentity)"\s*:\s*(?=\{)')
_SIGNATURE = re.compile(r'"signature"\s*:\s*"([0-9a-fA-F]*)"')
_STRING_OR_SPACE = re.compile(r'("(?:[^"\\]|\\.)*+")|\s+')
_HINT = "`strongroom collateral fetch` downloads a complete set."

Files = Mapping[str, bytes]  # by name, for messages


def collateral_for(files: Files, quote: bytes) -> Collateral:
    """The set that this quote needs. One JSON file is taken as it is, for the verifier to judge."""
    check_sizes(files)
    if len(files) == 1 and (whole := _whole(*next(iter(files.items())))):
        return whole
    found = list(_pieces(files))
    chosen = []
    for name in names_claimed_by(quote):
        matching = {piece.content: (file, piece) for file, piece in found if piece.name == name}
        if not matching:
            names = sorted({piece.name for _, piece in found})
            contents = ", ".join(names) or "nothing that is collateral"
            message = f"The quote needs {name}, but the given files hold {contents}."
            raise _unreadable(message + _damage(files))
        (first, piece), *others = matching.values()
        if others:
            message = f"The collateral is ambiguous: {first} and {others[0][0]} differ on {name}."
            raise _unreadable(message, "Remove the file that you do not mean to use.")
        if piece.signature and not piece.chain:
            raise _no_chain(first, piece)
        chosen.append(piece)
    return Collateral.of(chosen)


def all_pieces(files: Files) -> list[Piece]:
    """Every piece, for any number of platforms, each with its chain."""
    check_sizes(files)
    if not (found := list(_pieces(files))):
        raise _unreadable(f"The given files hold nothing that is collateral.{_damage(files)}")
    for file, piece in found:
        if not piece.chain:
            raise _no_chain(file, piece)
    return list(dict.fromkeys(piece for _, piece in found))


def check_sizes(files: Files) -> None:
    check_at_most(len(files), MAX_FILES, "The number of files of collateral", "")
    for name, data in files.items():
        check_at_most(len(data), MAX_FILE, name)


def pieces_in_reply(body: bytes, chain: str) -> list[Piece]:
    """One reply of a PCS or a PCCS, which sends the chain in a header."""
    return [piece for text in _contents(body) for piece in _pieces_in(text, chain)]


def _pieces(files: Files) -> Iterator[tuple[str, Piece]]:
    contents = {name: list(_contents(data)) for name, data in files.items()}
    certificates = {name: _certificates(content) for name, content in contents.items()}
    anywhere = dict(pair for own in certificates.values() for pair in own.items())
    check_at_most(len(anywhere), MAX_CERTIFICATES, "The number of issuers' certificates", "")
    count = itertools.count(1)
    for name, data in files.items():
        with _naming(name):
            whole = _whole(name, data)
            loose = (piece for content in contents[name] for piece in _pieces_in(content, ""))
            for piece in whole.pieces() if whole else loose:
                check_at_most(next(count), 4 * MAX_FILES, "The number of pieces", "")
                chain = piece.chain or _chain(piece, certificates[name]) or _chain(piece, anywhere)
                yield name, replace(piece, chain=chain)


def _whole(name: str, data: bytes) -> Collateral | None:
    """The nine fields of `Collateral`, in whichever encodings."""
    try:
        document = json.loads(decode(data, name))
    except (StrongroomError, ValueError, RecursionError):
        return None
    if not isinstance(document, dict) or not {"tcb_info", "qe_identity"} <= document.keys():
        return None
    values = {
        key: leaf.hex() if isinstance(leaf, bytes) else leaf
        for key in _FIELDS
        for _, leaf in leaves(document.get(key))
    }
    for key in ("tcb_info", "qe_identity"):
        if isinstance(document[key], dict):
            values[key] = json.dumps(document[key], separators=(",", ":"))
        for _, text, signature in _replies(values.get(key, "")):
            values |= {key: text, f"{key}_signature": signature}
    if missing := [key for key in _FIELDS if key not in values]:
        raise _unreadable(f"{name} lacks {', '.join(missing)}.")
    for key, value in values.items():
        if key.endswith("chain"):
            values[key] = unquote(value)
        elif key.endswith(("crl", "signature")):
            values[key] = next(_binaries(value)).hex()
    return Collateral(**{key: values[key] for key in _FIELDS})


def _contents(data: bytes) -> Iterator[str | bytes]:
    """The file, and what it wraps: strings in JSON, or a body after the headers of `curl -i`."""
    yield data
    if data.startswith(b"HTTP/"):
        *headers, data = re.split(rb"\r?\n\r?\n(?=HTTP/)", data)
        *last, data = re.split(rb"\r?\n\r?\n", data, maxsplit=1)
        yield b"\n".join(headers + last).decode("latin-1")
        yield data
    with suppress(StrongroomError, ValueError, RecursionError):
        yield (text := decode(data, ""))
        yield from (value for _, value in leaves(json.loads(text)) if len(value) > 100)


def _binaries(content: str | bytes) -> Iterator[bytes]:
    if isinstance(content, bytes):
        yield content
        return
    blocks = [encoded for _, encoded in _PEM.findall(unquote(content))]
    yield from (to_bytes(block.strip("\0")) for block in blocks or [content])


def _pieces_in(content: str | bytes, chain: str) -> Iterator[Piece]:
    for der in _binaries(content):
        try:
            x509.load_der_x509_crl(der)
        except (ValueError, x509.InvalidVersion):
            continue
        yield Piece.of_crl(der, chain)
    for kind, text, signature in _replies(content if isinstance(content, str) else ""):
        make = Piece.of_tcb_info if kind == "tcbInfo" else Piece.of_qe_identity
        yield make(text, signature, chain)


def _replies(text: str) -> Iterator[tuple[str, str, str]]:
    """The signed object's own text, which is never parsed and written again.

    Intel signs it with no white space, so only what an editor added is dropped. The text that
    results is both what is verified and what is read.
    """
    if (reply := _REPLY.search(text)) and (signature := _SIGNATURE.search(text)):
        with suppress(ValueError, RecursionError):
            _, end = json.JSONDecoder().raw_decode(text, reply.end())
            yield reply[1], _STRING_OR_SPACE.sub(r"\1", text[reply.end() : end]), signature[1]


def _certificates(contents: list[str | bytes]) -> dict[x509.Certificate, str]:
    """The issuers among them, with their names."""
    found = {}
    for der in {der: None for content in contents for der in _binaries(content)}:
        with suppress(QuoteError), pki.reading(Check.CHAIN, ""):
            certificate = x509.load_der_x509_certificate(der)
            if (name := pki.common_name(certificate.subject)).endswith(("CA", pki.TCB_SIGNER)):
                found[certificate] = name
    return found


def _chain(piece: Piece, certificates: Mapping[x509.Certificate, str]) -> str:
    """Certificates are reissued under one key, so take the latest that the piece could have had."""
    roles = [pki.TCB_SIGNER, pki.ROOT_CA]
    if piece.kind == PCK_CRL:
        roles[0] = pki.PLATFORM_CA if piece.name.endswith("platform") else pki.PROCESSOR_CA

    def preference(certificate: x509.Certificate) -> tuple[bool, datetime]:
        return certificate.not_valid_before_utc <= piece.issued, certificate.not_valid_before_utc

    chain = ""
    for role in roles[piece.kind == ROOT_CRL :]:
        fitting = [certificate for certificate, name in certificates.items() if name.endswith(role)]
        if not fitting:
            return ""
        chain += max(fitting, key=preference).public_bytes(Encoding.PEM).decode()
    return chain


@contextmanager
def _naming(file: str) -> Iterator[None]:
    try:
        yield
    except QuoteError as error:
        raise _unreadable(f"In {file}, {error.problem}.") from None


def _damage(files: Files) -> str:
    problems = ((name, json_problem(data)) for name, data in files.items())
    return next((f" {name} {problem}." for name, problem in problems if problem), "")


def _no_chain(file: str, piece: Piece) -> StrongroomError:
    return _unreadable(
        f"{file} holds {piece.name}, but its issuer chain is missing.",
        "The service sends the chain in an HTTP header. Save the headers next to the file, for "
        "example with `curl -D`.",
    )


def _unreadable(message: str, hint: str = _HINT) -> StrongroomError:
    return StrongroomError(Code.INVALID_ARGUMENT, message, hint)
