"""A reply that was cut short never reaches the agent as a whole one."""

import gzip
import json
import random
import socket
import struct
import zlib
from contextlib import suppress

import pytest

from tests.outside import serving

TEXT = random.Random(0).randbytes(450_000).hex("\n", 100).encode()  # 900 KB, in long lines
GZIP, ZLIB = gzip.compress(TEXT), zlib.compress(TEXT)
BODIES = {
    "gzip": ("gzip", GZIP),
    "two-members": ("gzip", gzip.compress(TEXT[:999]) + gzip.compress(TEXT[999:]) + b"\0\0"),
    "zlib": ("deflate", ZLIB),
    "bare-deflate": ("deflate", ZLIB[2:-4]),
    "half-gzip": ("gzip", GZIP[: len(GZIP) // 2]),
    "no-trailer": ("gzip", GZIP[:-8]),
    "wrong-checksum": ("gzip", GZIP[:-8] + bytes(4) + GZIP[-4:]),
    "half-second-member": ("gzip", GZIP + GZIP[:1]),
    "half-zlib": ("deflate", ZLIB[:-9]),
    "bomb": ("gzip", gzip.compress(bytes(17 << 20))),
}
WHOLE = list(BODIES)[:4]
FRAMINGS = {
    "length": lambda body: b"Content-Length: %d\r\n\r\n%b" % (len(body), body),
    "chunks": lambda body: (
        b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    ),
    "close": lambda body: b"\r\n" + body,
}
START = b"HTTP/1.1 200 OK\r\nConnection: close\r\n"

# By lines, since `http.client` then takes a body that is short of its length for a whole one.
READ = """
import http.client
def read(url, then=None):
    try:
        reply = urllib.request.urlopen(url, timeout=30)
        size = len(reply.readline())
        if then:
            call(then)
        return size + sum(map(len, reply))
    except (urllib.error.HTTPError, ConnectionResetError, http.client.IncompleteRead):
        return "failed"
"""


@pytest.mark.ordinary("It ends bodies by closing plain HTTP")
def test_compressed_body_must_be_whole_in_any_framing(cage):
    def packed(handler):
        encoding, body = BODIES[handler.query["body"]]
        framed = FRAMINGS[handler.query["framing"]](body)
        handler.wfile.write(START + b"Content-Encoding: %b\r\n%b" % (encoding.encode(), framed))
        handler.close_connection = True

    cases = [(body, framing) for body in list(BODIES)[:-1] for framing in FRAMINGS]
    cases.append(("bomb", "length"))
    with serving(packed=packed) as server:
        cage.allow(server.url)
        url = f"{server.url}/packed?body=%s&framing=%s"
        found = cage.run(f'{READ}\nreturn [read("{url}" % case) for case in {cases}]')
    assert dict(zip(cases, found, strict=True)) == {
        case: len(TEXT) if case[0] in WHOLE else "failed" for case in cases
    }


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    socket.close(connection.detach())


def close(connection):
    """With TLS's closing alert, if there is TLS."""
    with suppress(AttributeError, OSError):
        connection.unwrap()


def bad_chunk(connection):
    connection.sendall(b"zz\r\n")
    connection.recv(1)  # stays open, until the gateway hangs up


ENDINGS = {
    "closed": (b"\r\none\n", close),
    "closed-with-no-alert": (b"\r\none\n", lambda connection: None),
    "reset": (b"\r\none\n", reset),
    "short": (b"Content-Length: 8\r\n\r\none\n", close),
    "bad-chunk": (b"Transfer-Encoding: chunked\r\n\r\n4\r\none\n\r\n", bad_chunk),
}


@pytest.mark.each_backend
@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_body_must_end_properly(cage, tmp_path, tls):
    """Each ending comes once after the agent has read a line, and once with the head."""

    def ending(handler):
        sent, end = ENDINGS[handler.query["how"]]
        handler.connection.sendall(START + sent)
        if "wait" in handler.query:
            handler.server.go_on.wait(60)
            handler.server.go_on.clear()
        handler.close_connection = True
        end(handler.connection)

    with serving(tmp_path if tls else None, plain=not tls, ending=ending) as server:
        cage.allow(server.url, *(["--ca", server.ca] if tls else []))
        found = cage.run(f"""{READ}
url, go = "{server.url}/ending?how=", "{server.url}/go"
return {{how: [read(url + how + "&wait=1", go), read(url + how)] for how in {list(ENDINGS)}}}""")
    whole = ["closed"] if tls else ["closed", "closed-with-no-alert"]
    assert found == {how: [4 if how in whole else "failed"] * 2 for how in ENDINGS}
    answers = [
        entry
        for entry in cage.site.log()
        if cage.last.run_id in (text := json.dumps(entry)) and "DESTINATION_FAILED" in text
    ]
    assert len(answers) == 2 * (len(ENDINGS) - len(whole))
    cage.grant("--transcripts")
    shown = cage.do("transcript", "open", cage.last.run_id).out
    assert shown.count("ended with DESTINATION_FAILED, so this is not") == len(answers)
