"""Servers on loopback that stand in for what agents call, and short ways to call them."""

import gzip
import json
import ssl
import tempfile
import textwrap
import threading
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from strongroom_host.broker.keys.ca import CertificateAuthority
from strongroom_proto.pem import key_pem, new_key, pem

# In a sealed site's home, each with its key beside it. Its broker has measured the first among the
# public CAs, and the second as one that a destination may name.
PUBLIC_CA, PRIVATE_CA = "test-cas/public.pem", "test-cas/private.pem"
_sealed_homes = []

# Put before a script. `call` gives the status, and the body as JSON or text.
CALL = """
import json, urllib.error, urllib.request
def call(url, body=None, headers={}, method=None, **options):
    data = body.encode() if isinstance(body, str) else body
    request = urllib.request.Request(url, data, headers, method=method)
    try:
        reply = urllib.request.urlopen(request, **options)
    except urllib.error.HTTPError as error:
        reply = error
    text = reply.read().decode()
    return [reply.status, json.loads(text) if text.startswith("{") else text]
"""


def script(code):
    return CALL + textwrap.dedent(code)


class Handler(BaseHTTPRequestHandler):
    """The path's last part names what it does. Any other is echoed."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm, wbufsize = True, -1

    def answer(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode(errors="replace")
        headers = {name.lower(): it for name, it in self.headers.items()}
        self.seen = {"method": self.command, "path": self.path, "headers": headers, "body": body}
        self.server.seen.append(SimpleNamespace(**self.seen))
        name = url.path.rpartition("/")[2]
        if name in self.server.routes:
            return self.server.routes[name](self)
        return getattr(self, f"at_{name}", self.at_echo)()

    do_GET = do_POST = do_PUT = do_HEAD = do_DELETE = answer

    def at_echo(self):
        echoed = {"X-Echo": self.headers["Authorization"] or "", "Set-Cookie": "session=1"}
        self.reply(json.dumps(self.seen).encode(), headers=echoed)

    def at_ok(self):
        self.reply(b"ok")

    def at_gzip(self):
        encoding = {"Content-Encoding": self.query.get("as", "gzip")}
        self.reply(gzip.compress(json.dumps(self.seen).encode()), headers=encoding)

    def at_redirect(self):
        self.reply(b"", 302, {"Location": self.query["to"]})

    def at_hold(self):
        self.server.go_on.wait(60)
        self.reply(b"late")

    def at_stream(self):
        """The second event comes only once /go has been called, so the first cannot be buffered."""
        self.stream([b"data: one\n\n", self.server.go_on, b"data: two\n\n"])
        self.server.go_on.clear()

    def at_go(self):
        self.server.go_on.set()
        self.reply(b"ok")

    def at_dribble(self):
        self.stream([it.encode() for it in self.headers["Authorization"]])

    def at_cut(self):
        self.stream([b"half"], end=b"")
        self.close_connection = True

    def stream(self, pieces, end=b"0\r\n\r\n"):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for it in pieces:
            if isinstance(it, threading.Event):
                it.wait(60)
            else:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(it), it))
                self.wfile.flush()
        self.wfile.write(end)

    def reply(self, body, status=200, headers=()):
        self.send_response(status)
        own = {"Content-Type": "application/json", "Content-Length": len(body)}
        for name, value in (own | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *arguments):
        """Clients hang up on purpose."""


def make_ca(file):
    authority = CertificateAuthority.create(datetime.now(UTC))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(pem(authority.certificate))
    file.with_suffix(".key").write_text(key_pem(authority.key))
    return file


@contextmanager
def reachable_by(site):
    """A sealed broker calls only TLS servers under its own CAs, so meanwhile all are such."""
    before, _sealed_homes[:] = [*_sealed_homes], [site.home] * bool(site.stewards)
    try:
        yield
    finally:
        _sealed_homes[:] = before


def tls_if_sealed():
    """For a server of another make: a context, or None if it may speak plain HTTP."""
    return _tls_for("localhost", _sealed_homes[0] / PUBLIC_CA, None) if _sealed_homes else None


def _tls_for(name, issuer, keep_in):
    signer = load_pem_private_key(issuer.with_suffix(".key").read_bytes(), None)
    authority = CertificateAuthority(signer, x509.load_pem_x509_certificate(issuer.read_bytes()))
    certificate = authority.for_server([name], (key := new_key()).public_key(), datetime.now(UTC))
    with tempfile.TemporaryDirectory() as folder:
        (own := keep_in or Path(folder, "own.pem")).write_text(key_pem(key) + pem(certificate))
        (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(own)
    return context


@contextmanager
def serving(tls_folder=None, name="localhost", handler=Handler, issuer=None, plain=False, **routes):
    """With a folder or a CA's file it speaks TLS, and `ca` is the file to trust."""
    if _sealed_homes and not issuer and not plain:
        issuer = _sealed_homes[0] / (PRIVATE_CA if tls_folder else PUBLIC_CA)
    with Server(("127.0.0.1", 0), handler) as server:
        server.seen, server.go_on, server.routes = [], threading.Event(), routes
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.connection = f"http.client.HTTPConnection(*{server.server_address})"  # for a script
        if tls_folder or issuer:
            server.ca = issuer or make_ca(tls_folder / f"{server.server_port}.ca")
            own = tls_folder and tls_folder / f"{server.server_port}.pem"
            server.socket = _tls_for(name, server.ca, own).wrap_socket(server.socket, True, False)
            server.url = f"https://{name}:{server.server_port}"
            server.connection = f"http.client.HTTPSConnection({name!r}, {server.server_port})"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.go_on.set()
            server.shutdown()
