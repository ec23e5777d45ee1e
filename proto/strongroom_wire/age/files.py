"""Whole age files, streamed a chunk at a time."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import IO

from strongroom_wire.age import HeaderError, NoMatchError, PayloadError
from strongroom_wire.age.header import read_header, write_header
from strongroom_wire.age.keys import Identity, Recipient, require_alike
from strongroom_wire.age.payload import CHUNK, NONCE_SIZE, SEALED_CHUNK, Payload


@dataclass(frozen=True)
class PayloadKey:
    """All that is needed to open any chunk of one file."""

    file_key: bytes = field(repr=False)
    nonce: bytes


def seal(read: Callable[[int], bytes], recipient: Recipient, *others: Recipient) -> Iterator[bytes]:
    """Encrypt all that `read` gives. It must return short only at the end, as a buffer does."""
    require_alike(recipient, *others)
    file_key, nonce = os.urandom(16), os.urandom(NONCE_SIZE)
    yield (
        write_header(tuple(reader.wrap(file_key) for reader in (recipient, *others)), file_key)
        + nonce
    )
    payload = Payload(file_key, nonce)
    chunk = read(CHUNK)
    for index in count():
        following = read(CHUNK) if len(chunk) == CHUNK else b""
        yield payload.seal(index, chunk, last=not following)
        if not following:
            return
        chunk = following


def unlock(source: IO[bytes], *identities: Identity) -> PayloadKey:
    """Read and authenticate the header, leaving `source` at the first chunk."""
    header = read_header(source)
    for identity in identities:
        for stanza in header.stanzas:
            if file_key := identity.unwrap(stanza):
                header.authenticate(file_key)
                if len(nonce := source.read(NONCE_SIZE)) != NONCE_SIZE:
                    raise HeaderError("the file ends after its header")
                return PayloadKey(file_key, nonce)
    raise NoMatchError("it was sealed to another recipient")


def open_chunks(source: IO[bytes], key: PayloadKey) -> Iterator[bytes]:
    """Yield authenticated plaintext. The file is whole only if this runs to its end."""
    payload = Payload(key.file_key, key.nonce)
    for index in count():
        sealed = source.read(SEALED_CHUNK)
        try:
            chunk = payload.open(index, sealed, last=False)
        except PayloadError:
            break
        if len(chunk) < CHUNK:
            raise PayloadError("the last chunk is missing")
        yield chunk
    chunk = payload.open(index, sealed, last=True)
    if index and not chunk:
        raise PayloadError("the last chunk is empty")
    yield chunk
    if source.read(1):
        raise PayloadError("there are bytes after the last chunk")
