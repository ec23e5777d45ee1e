"""Wheels made on the spot, and a package index for them on loopback."""

import base64
import hashlib
import io
import re
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from packaging.utils import parse_wheel_filename


def wheel(name, version="1.0", files=None, requires=(), tag="py3-none-any"):
    """Returns the file's name and its bytes. A key of `files` may be a ZipInfo."""
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    contents = {
        f"{info}/METADATA": metadata + "".join(f"Requires-Dist: {it}\n" for it in requires),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/RECORD": "",
    }
    default = {f"{name}/__init__.py": f"VERSION = {version!r}\n"}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, content in (contents | (files or default)).items():
            archive.writestr(zipfile.ZipInfo(path) if isinstance(path, str) else path, content)
    return f"{name}-{version}-{tag}.whl", buffer.getvalue()


def pin(name, *wheels):
    hashes = (f"--hash=sha256:{hashlib.sha256(data).hexdigest()}" for _, data in wheels)
    return f"{name} {' '.join(hashes)}\n"


def link_to(name, data):
    """A large wheel's metadata is offered apart, as PyPI does, or uv would unpack it all."""
    apart = ' data-core-metadata="true"' if len(data) > 1 << 20 else ""
    return f'<a href="/files/{name}#sha256={hashlib.sha256(data).hexdigest()}"{apart}>{name}</a>'


def metadata_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        (name,) = filter(re.compile(r"[^/]+\.dist-info/METADATA").fullmatch, archive.namelist())
        return archive.read(name)


class Index(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.strip("/").rpartition("/")[2]
        server.requests.append(self.path)
        expected = server.login and f"Basic {base64.b64encode(server.login.encode()).decode()}"
        if expected and self.headers["Authorization"] != expected:
            return self.reply(401, b"")
        if name in server.files:
            return self.reply(200, server.swapped.get(name) or server.files[name])
        if (wheel_name := name.removesuffix(".metadata")) in server.files:
            return self.reply(200, metadata_of(server.files[wheel_name]))
        links = [
            link_to(it, data)
            for it, data in server.files.items()
            if (parse_wheel_filename(it)[0] if it.endswith(".whl") else it.partition("-")[0])
            == name
        ]
        return self.reply(200 if links else 404, "\n".join(links).encode())

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(files, login=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Index) as server:
        server.files, server.login, server.requests, server.swapped = dict(files), login, [], {}
        server.url = f"http://127.0.0.1:{server.server_port}/simple"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
