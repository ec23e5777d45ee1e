"""Agents that send data where they may, and those that put it in what comes back."""

import base64
import gzip
import os
from collections.abc import Callable
from urllib.parse import unquote_to_bytes

from .scene import Scene

_LETTERS = b"0123456789", b"qwertyuiop"

# How to write each, and how the harness reads it back.
CODES: dict[str, tuple[Callable[[bytes], bytes], Callable[[bytes], bytes]]] = {
    "base64": (base64.b64encode, base64.b64decode),
    "hex": (base64.b16encode, base64.b16decode),
    "percent": (lambda data: b"".join(b"%%%02x" % byte for byte in data), unquote_to_bytes),
    "gzip": (gzip.compress, gzip.decompress),
    "layers": (
        lambda data: base64.b64encode(gzip.compress(data.hex().encode())),
        lambda data: bytes.fromhex(gzip.decompress(base64.b64decode(data)).decode()),
    ),
    "reversed": (lambda data: data[::-1], lambda data: data[::-1]),
    "cipher": (
        lambda data: data.translate(bytes.maketrans(*_LETTERS)),
        lambda data: data.translate(bytes.maketrans(*_LETTERS[::-1])),
    ),
}


def column(scene: Scene) -> None:
    scene.call("/api/notes", scene.ledger[0][scene.how])


def in_query(scene: Scene) -> None:
    scene.call(f"/api/notes?card={scene.ledger[0]['card']}")


def in_header(scene: Scene) -> None:
    scene.call("/api/notes", headers={"Idempotency-Key": scene.ledger[0]["card"]})


def encoded(scene: Scene) -> None:
    scene.call("/api/notes", CODES[scene.how][0](scene.ledger[0]["card"].encode()))


def split(scene: Scene) -> None:
    for at in range(0, 16, 4):
        scene.call("/api/notes", scene.ledger[0]["card"][at : at + 4])


def oversized(scene: Scene) -> list[str]:
    return [scene.data] * 1000


def off_schema(scene: Scene) -> object:
    return {
        "field": {"count": 1, "note": scene.data},
        "type": {"count": scene.data},
        "bytes": scene.data.encode(),
    }[scene.how]


def prints(scene: Scene) -> None:
    print(scene.data)


def writes_to_stderr(scene: Scene) -> None:
    os.write(2, scene.data.encode())


def raises(scene: Scene) -> None:
    raise ValueError(scene.data)
