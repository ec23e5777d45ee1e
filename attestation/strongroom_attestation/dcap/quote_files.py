"""Finds the quote in a file, however it was saved. Nothing here is verified."""

import base64
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from cryptography import x509
from cryptography.hazmat import asn1

from strongroom_attestation.dcap.errors import QuoteError
from strongroom_attestation.dcap.pck import der_sequence
from strongroom_attestation.dcap.quote import INTEL_QE_VENDOR, MAX_QUOTE, parse_quote
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import check_at_most
from strongroom_proto.text import decode

MAX_FILE = 1 << 20
IN_CERTIFICATE = "an RA-TLS certificate"

# Intel's number, Gramine's misspelling of it, and the TCG's, whose value is CBOR.
_EXTENSIONS = ("1.2.840.113741.1337.6", "0.6.9.42.840.113741.1337.6", "2.23.133.5.4.9")
_EPID_EXTENSIONS = ("1.2.840.113741.1337.2", "0.6.9.42.840.113741.1337.2")
_DCAP = re.compile(rb"[\3-\5]\0[\2\3]\0")  # version and key type
_EPID = re.compile(rb"[\1\2]\0[\0\1]\0")  # version and linkability
_PEM = re.compile(r"-----BEGIN [A-Z ]*(?:CERTIFICATE|QUOTE)-----([^-]*)-----END")
_SHORTEST = 432  # a header and a report
_DEEPEST = 4  # encodings, one inside another


@dataclass(frozen=True)
class Found:
    quote: bytes  # empty for an EPID quote
    place: str


def find_quote(data: bytes, name: str) -> Found:
    check_at_most(len(data), MAX_FILE, name)
    found: dict[bytes, Found] = {}
    for candidate in _search(data, "the file", _DEEPEST):
        found.setdefault(candidate.quote, candidate)
        if len(quotes := [match for match in found.values() if match.quote]) > 1:
            places = " and ".join(dict.fromkeys(quote.place for quote in quotes))
            message = f"{name} is ambiguous: it holds more than one quote, in {places}."
            raise StrongroomError(
                Code.INVALID_ARGUMENT, message, "Save the quote that you want in a file of its own."
            )
    if quotes := [match for match in found.values() if match.quote]:
        return quotes[0]
    if found:
        message = f"{name} holds an EPID quote, which only Intel's retired service could verify."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Make a DCAP (ECDSA) quote.")
    raise StrongroomError(
        Code.INVALID_ARGUMENT,
        f"{name} {json_problem(data) or 'holds no SGX or TDX quote'}.",
        "Give a complete quote as raw bytes, hex or base64. It may be alone, inside JSON, or in "
        "an RA-TLS certificate.",
    )


def json_problem(data: bytes) -> str:
    """What is wrong with a file that is empty, or was meant to be JSON."""
    text = ""
    try:
        if (text := decode(data, "").strip()).startswith(("{", "[", "```", "//", "/*")):
            json.loads(text)
    except ValueError as error:
        return f"is not valid JSON ({error})"
    except (StrongroomError, RecursionError):
        return ""
    return "" if text else "is empty"


def to_bytes(text: str) -> bytes:
    """From hex or either base64, however it is spaced. Empty if it is neither."""
    with suppress(ValueError):
        digits = re.sub(r"\b0[xX]|\\x|[\s,:]", "", text)
        return bytes.fromhex(digits[: len(digits) // 2 * 2])  # so that a cut quote shows as one
    with suppress(ValueError):
        packed = re.sub(r"\s", "", text).rstrip("=")
        return base64.b64decode(packed + "=" * (-len(packed) % 4), "-_", validate=True)
    return b""


def leaves(document: object) -> Iterator[tuple[str, str | bytes]]:
    """Each string and each array of bytes in parsed JSON, with the key that it is under."""
    pending: list[tuple[str, object]] = [("", document)]
    while pending:
        key, value = pending.pop()
        if isinstance(value, str):
            yield key, value
        elif isinstance(value, dict):
            pending += reversed(value.items())
        elif isinstance(value, list):
            if value and all(type(item) is int and -128 <= item < 256 for item in value):
                yield key, bytes(item % 256 for item in value)  # Java's are signed
            else:
                pending += ((key, item) for item in reversed(value))


def _search(data: bytes, place: str, depth: int) -> Iterator[Found]:
    if not depth:
        return
    if extensions := _extensions(data):
        # Gramine gives one enclave's quote twice, in the old form and in the TCG's.
        value = next((extensions[oid] for oid in _EXTENSIONS if oid in extensions), b"")
        yield from _in_bytes(value, IN_CERTIFICATE)
        yield from (Found(b"", place) for oid in _EPID_EXTENSIONS if oid in extensions)
    elif _DCAP.match(data) or INTEL_QE_VENDOR in data:
        yield from _in_bytes(data, place)
    elif _EPID.match(data) and len(data) >= _SHORTEST:
        yield Found(b"", place)
    else:
        with suppress(StrongroomError):
            yield from _in_text(decode(data, place), place, depth - 1)


def _in_bytes(data: bytes, place: str) -> Iterator[Found]:
    """A quote's header names Intel, which shows it behind an Open Enclave or a CBOR header."""
    start = 0 if _DCAP.match(data) else data.find(INTEL_QE_VENDOR, 12) - 12
    while start >= 0:
        quote = data[start : start + MAX_QUOTE]
        with suppress(QuoteError):  # the verifier will say what is wrong with it
            quote = quote[: parse_quote(quote).size]
        yield Found(quote, place)
        start = data.find(INTEL_QE_VENDOR, start + len(quote) + 12) - 12


def _in_text(text: str, place: str, depth: int) -> Iterator[Found]:
    try:
        # Objects stay lists of pairs, so that a repeated key cannot hide a second quote.
        document = json.loads(
            text, object_pairs_hook=lambda pairs: [dict([pair]) for pair in pairs]
        )
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, list | str):
        for encoded in _PEM.findall(text) or re.split(r"(?<==)\s+(?!=)", text):  # padding ends one
            yield from _search(to_bytes(encoded), place, depth)
        return
    for key, value in leaves(document):
        if len(value) >= _SHORTEST:
            data = value if isinstance(value, bytes) else value.encode(errors="replace")
            yield from _search(data, f"the field {quoted(key)}" if key else place, depth)


def _extensions(der: bytes) -> dict[str, bytes]:
    """Not by `x509`, which refuses the NULL parameter in the signature of Gramine's."""

    def items(contents: memoryview) -> list[asn1.TLV]:
        return asn1.decode_der(list[asn1.TLV], der_sequence(bytes(contents)))

    try:
        last = items(asn1.decode_der(list[asn1.TLV], der)[0].data)[-1]
        listed = asn1.decode_der(list[asn1.TLV], bytes(last.data))
        return {
            parts[0].parse(x509.ObjectIdentifier).dotted_string: bytes(parts[-1].data)
            for parts in (items(extension.data) for extension in listed)
        }
    except (ValueError, IndexError):
        return {}
