"""A plain HTTP client, which keeps one connection."""

import http.client
import json
import ssl
import struct
import tempfile
from dataclasses import dataclass

from strongroom._broker.profiles import Profiles
from strongroom_proto.pem import key_pem

JSON, STREAM = "application/json", "application/connect+json"


def tls_of(ca, chain="", key=""):
    context = ssl.create_default_context(cadata=ca)
    if chain:
        with tempfile.NamedTemporaryFile("w") as file:
            print(key + chain, file=file, flush=True)
            context.load_cert_chain(file.name)
    return context


def framed(*messages, flag=0):
    encoded = (each if isinstance(each, bytes) else json.dumps(each).encode() for each in messages)
    return b"".join(struct.pack(">BI", flag, len(data)) + data for data in encoded)


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def messages(self):
        """Of a stream, only the last may have the flag that ends it, and it must."""
        if self.headers["Content-Type"] != STREAM:
            return [json.loads(self.body)]
        rest, found = self.body, []
        while rest:
            flag, size = struct.unpack_from(">BI", rest)
            found.append(json.loads(rest[5 : 5 + size]))
            rest = rest[5 + size :]
            assert flag == (0 if rest else 2)
        return found

    @property
    def error(self):
        if self.headers["Content-Type"] == STREAM:
            assert self.status == 200
            return self.messages[-1].get("error")
        return None if self.status == 200 else self.messages[0]

    @property
    def reason(self):
        return self.error["details"][0]["debug"]["reason"] if self.error else "OK"

    @property
    def info(self):
        return self.error["details"][0]["debug"]["metadata"]


class Http(http.client.HTTPSConnection):
    """As a profile of the site, with other credentials, or with what a company has issued."""

    def __init__(self, site, profile=None, *, credentials=None, issued=None):
        own = credentials or Profiles(site.home).load(profile)
        pair = (issued.chain, key_pem(issued.key)) if issued else (own.certificate, own.key)
        super().__init__(site.http, context=tls_of(own.ca, *pair), timeout=30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def begin(self, name, body=None, headers=(), verb="POST"):
        path = name if name.startswith("/") else f"/strongroom.v1.{name}"
        body = json.dumps(body or {}).encode() if isinstance(body, dict | None) else body
        self.request(verb, path, body, {"Content-Type": JSON} | dict(headers))

    def reply(self):
        response = self.getresponse()
        return Reply(response.status, response.headers, response.read())

    def post(self, *arguments, **options):
        self.begin(*arguments, **options)
        return self.reply()

    def stream(self, name, body, headers=()):
        return self.post(name, body, {"Content-Type": STREAM} | dict(headers))

    def ask(self, name, body=None):
        reply = self.post(name, body)
        assert reply.status == 200, reply
        return reply.messages[0]
