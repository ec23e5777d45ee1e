"""A real OpenID Connect provider, and a person who signs in to it."""

import json
import re
import shutil
import ssl
import subprocess
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import parse_qsl, urlencode, urlsplit
from urllib.request import (
    HTTPCookieProcessor,
    HTTPRedirectHandler,
    HTTPSHandler,
    ProxyHandler,
    build_opener,
)

from cryptography.hazmat.primitives.asymmetric import rsa
from jwt.algorithms import RSAAlgorithm

from strongroom._broker.profiles import Profiles
from strongroom._sso.exchange import Applicant
from strongroom._sso.provider import Provider as Client
from strongroom_host.broker.keys.ca import CertificateAuthority
from strongroom_proto import pem
from tests.shared import CHECKOUT, lacking, program
from tests.site import unique

AUDIENCE = "strongroom-sealed-test"  # which needs --trust
GROUPS = {"owners": ["owner"], "staff": ["caller"], "audit": ["auditor"], "ops": ["admin"]}
WORKLOADS = "reports", "scorer", "leaver"
_CALLBACK, _SEALED = "http://127.0.0.1/callback", "http://127.0.0.1/sealed"  # on any port


def server_certificate(folder, name):
    """Gives the file of a new CA, and one with a key and a certificate for 127.0.0.1."""
    ca, key = CertificateAuthority.create(now := datetime.now(UTC)), pem.new_key()
    (ca_file := folder / f"{name}-ca.pem").write_text(pem.pem(ca.certificate))
    certificate = ca.for_server(["127.0.0.1"], key.public_key(), now)
    (own := folder / f"{name}.pem").write_text(pem.key_pem(key) + pem.pem(certificate))
    return ca_file, own


def new_jwk():
    key = rsa.generate_private_key(65537, 2048)
    jwk = RSAAlgorithm.to_jwk(key, as_dict=True) | {"kid": unique("key")}
    del jwk["key_ops"]  # which the provider refuses
    return jwk


class Provider:
    def __init__(self, process, ca):
        self._process, self.ca = process, ca
        person = {"token_endpoint_auth_method": "none", "application_type": "native"}
        person["grant_types"] = [
            "authorization_code",
            "urn:ietf:params:oauth:grant-type:device_code",
        ]
        workload = {
            "grant_types": ["client_credentials"],
            "response_types": [],
            "client_secret": "s",
        }
        self.settings = {"people": {}, "seconds": 600, "keys": [new_jwk()], "clients": []}
        for name in ("strongroom", "wiki"):
            self.settings["clients"].append(
                person | {"client_id": name, "redirect_uris": [_CALLBACK, _SEALED]}
            )
        self.change(
            clients=[
                *self.settings["clients"],
                *(workload | {"client_id": name} for name in (*WORKLOADS, "other")),
            ]
        )

    def change(self, **settings):
        self.settings |= settings
        print(json.dumps(self.settings), file=self._process.stdin, flush=True)
        self.url = next(line for line in self._process.stdout if line.startswith("ready ")).split()[
            1
        ]

    def person(self, *groups, sub=None, name=None):
        """Gives the subject."""
        sub = sub or unique("sub")
        claims = {"preferred_username": f"{name or sub}@bank.example", "groups": groups}
        self.change(people=self.settings["people"] | {sub: claims})
        return sub

    def table(self, audience=AUDIENCE, **more):
        """For broker.toml."""
        workloads = [{"subject": name, "name": name, "roles": ["caller"]} for name in WORKLOADS]
        own = {"issuer": self.url, "ca": str(self.ca), "client_id": "strongroom", "groups": GROUPS}
        return own | {"audience": audience, "workloads": workloads} | more

    def workload_token(self, name, audience=AUDIENCE):
        form = {"grant_type": "client_credentials", "client_id": name, "client_secret": "s"}
        body = urlencode(form | {"resource": f"urn:{audience}"}).encode()
        return json.load(self._browser().open(f"{self.url}/token", body))["access_token"]

    def id_token(self, sub, applicant, client_id="strongroom", issuer=None):
        client = Client(issuer or applicant.issuer("bank"), client_id)
        flow = client.begin(_CALLBACK, applicant.nonce)
        return client.finish(flow, dict(parse_qsl(urlsplit(self.sign_in(flow.url, sub)).query)))

    def sign_in(self, url, sub):
        """As a browser would. Gives the URL that it is sent back to."""
        browser = self._browser()
        try:
            browser.open(f"{browser.open(url).url}?who={sub}")
        except HTTPError as stopped:
            return stopped.headers["Location"]
        raise AssertionError("the provider did not send the browser back")

    def enter_code(self, url, code, sub):
        browser = self._browser()
        xsrf = re.search('name="xsrf" value="(.+?)"', browser.open(url).read().decode())[1]
        form = urlencode({"xsrf": xsrf, "user_code": code, "confirm": "yes"}).encode()
        browser.open(f"{browser.open(url, form).url}?who={sub}")

    @property
    def key_fetches(self):
        return int(self._browser().open(f"{self.url}/key-fetches").read())

    def _browser(self):
        tls = HTTPSHandler(context=ssl.create_default_context(cafile=self.ca))
        return build_opener(tls, HTTPCookieProcessor(), ProxyHandler({}), _WithinTheProvider)


class _WithinTheProvider(HTTPRedirectHandler):
    def redirect_request(self, request, *reply):
        is_within = urlsplit(reply[-1]).netloc == request.host
        return super().redirect_request(request, *reply) if is_within else None


@contextmanager
def providing(folder):
    if not (modules := CHECKOUT / ".venv/provider/node_modules").exists():
        lacking("`make .venv/.provider` has not installed oidc-provider")
    (folder := folder / unique("provider")).mkdir()
    (folder / "node_modules").symlink_to(modules)
    script = shutil.copy(Path(__file__).parent / "provider/serve.js", folder / "serve.mjs")
    ca, own = server_certificate(folder, "provider")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([program("node"), script, own], **pipes) as process:
        try:
            yield Provider(process, ca)
        finally:
            process.kill()


def applicant_at(site):
    own = Profiles(site.home).load("admin")
    return Applicant(site.address, own.ca, sealed=bool(site.stewards))
