"""What a steward makes of a release that the operator wrote by hand."""

import hashlib
import json
import shutil
import ssl
import tomllib
from contextlib import closing
from dataclasses import replace

import pytest
import tomli_w

from strongroom_host.broker.settings.measured import NAME, PUBLIC_CAS, Measured
from strongroom_host.broker.settings.sso import Issuer
from strongroom_host.image.folder import read_folder
from strongroom_host.image.store import Store
from strongroom_host.steward import review
from strongroom_host.steward.home import Home
from strongroom_host.steward.review import Release
from tests import outside
from tests.site import fails

COMPANY = {
    "ca": "company-bank.pem",
    "crl": "company-bank.crl",
    "max_identities": 1,
    "identities": [
        {"uri": "", "dns": "a.bank", "email": "", "subject": "", "name": "a", "roles": ["owner"]}
    ],
}


@pytest.fixture(scope="module")
def image(sealed_template):
    return read_folder(next(sealed_template.glob("broker/releases/[0-9a-f]*")))


def with_file(image, name, change):
    content = change(image.read(old := image.source[name]))
    new = hashlib.sha256(content).hexdigest()
    data = image.data.replace(old.encode(), new.encode())
    return Release(
        replace(image, data=data, fetch=lambda d: content if d == new else image.fetch(d))
    )


def with_company(image, ca, /, **changes):
    def change(data):
        public = json.loads(data)
        public["settings"]["company"] = {"bank": COMPANY | changes}
        public["files"]["company-bank.pem"] = ca
        return Measured(**public).write()

    return with_file(image, NAME, change)


def digest_of(ca):
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(ca)).hexdigest()


def test_companys_ca_is_shown_by_its_whole_fingerprint(image, tmp_path):
    ca = outside.make_ca(tmp_path / "ca.pem").read_text()
    said = "\n".join(review.describe(with_company(image, ca).facts))
    assert f"{digest_of(ca)}, can sign in as anyone of the company bank." in said


def test_issuers_fixed_keys_are_shown_as_a_way_to_sign_in(image):
    keys = json.dumps({"keys": [{"kty": "OKP", "crv": "Ed25519", "x": "the-operators"}]})
    issuer = Issuer(issuer="https://a.bank", jwks=keys, client_id="a", groups={"a": ["owner"]})

    def change(data):
        public = json.loads(data)
        # Read twice, as a release's settings are, so that a default of 300 is 300.0.
        public["settings"]["sso"] = {"bank": Issuer(**issuer.model_dump()).model_dump()}
        return Measured(**public).write()

    said = "\n".join(review.describe(with_file(image, NAME, change).facts))
    assert "So can whoever holds a key in `jwks`" in said
    assert "the-operators" in said


@pytest.mark.parametrize("names", [{"crl": "company-bank.pem"}, {"ca": "/image/app/other.pem"}])
def test_settings_that_would_let_the_launcher_supply_a_ca_are_refused(image, tmp_path, names):
    ca = outside.make_ca(tmp_path / "ca.pem").read_text()
    with fails("MEASUREMENT_MISMATCH", "settings are not in the form that Strongroom writes"):
        _ = with_company(image, ca, **names).facts


def test_ca_among_the_public_ones_must_be_known_or_accepted(image, tmp_path):
    ca, before = outside.make_ca(tmp_path / "ca.pem").read_text(), Release(image).facts
    release = with_file(image, PUBLIC_CAS, lambda data: data + ca.encode())
    with fails("MEASUREMENT_MISMATCH", "do not have the SHA-256"):
        _ = release.facts
    digests = (each.source[PUBLIC_CAS].encode() for each in (image, release.image))
    release = with_file(release.image, NAME, lambda data: data.replace(*digests))
    with fails("MEASUREMENT_MISMATCH", "which this machine does not"):
        release.require_known_cas([], before)
    release.require_known_cas([digest_of(ca)], before)
    assert digest_of(ca) in "".join(review.describe(release.facts))
    relabelled = ca.replace(" CERTIFICATE", " TRUSTED CERTIFICATE").encode()
    with fails("MEASUREMENT_MISMATCH", "pem is not in the form that Strongroom writes"):
        _ = with_file(image, PUBLIC_CAS, lambda data: data + relabelled).facts


def test_base_that_came_from_a_broker_is_not_trusted(image, sealed_template, tmp_path, monkeypatch):
    local, base = Store(tmp_path), image.description["base"]
    local.take_base(base, lambda digest: (sealed_template / "broker/images" / digest).read_bytes())
    monkeypatch.setattr(local, "own_base", lambda gramine: "another machine's")
    with fails("MEASUREMENT_MISMATCH", "which this machine has not made"):
        Release(image).rebuild(local, None, None)


@pytest.fixture
def record(sealed_template, tmp_path):
    with closing(
        Home(shutil.copytree(sealed_template / "stewards/bank-a/steward", tmp_path / "a"))
    ) as home:
        return home.read()


@pytest.mark.parametrize("name", ["stewards", "threshold", "root"])
def test_release_cannot_change_the_stewards_their_threshold_or_the_root(image, record, name):
    release = Release(image)
    release.require_fit(record, release.facts)
    with fails("MEASUREMENT_MISMATCH", f"changes sealed.{name}"):
        release.require_fit(record, release.facts | {f"setting sealed.{name}": "another"})


def test_release_must_trust_the_stewards_own_root(image, record):
    record.root = "0" * 64
    with fails("MEASUREMENT_MISMATCH", "another attestation root"):
        Release(image).require_fit(record, None)


def test_release_that_takes_its_environment_from_the_host_is_refused(image, record):
    manifest = tomllib.loads(image.data.decode())
    manifest["loader"].setdefault("env", {})["STRONGROOM_TRACEBACK"] = {"passthrough": True}
    with fails("MEASUREMENT_MISMATCH", "its manifest has .*STRONGROOM_TRACEBACK"):
        Release(replace(image, data=tomli_w.dumps(manifest).encode())).require_fit(record, None)


def test_launcher_cannot_show_one_release_for_another(image):
    def answer(request):
        digest = request.path.rpartition("/")[2]
        request.reply(image.read(digest) if digest else image.data)

    routes = dict.fromkeys(["", *image.files.values()], answer)
    with outside.serving(plain=True, **routes) as server:
        address = server.url.removeprefix("http://")
        assert Release.fetch(address, image.mrenclave.hex()).image.data == image.data
        with fails("MEASUREMENT_MISMATCH", "not a broker with that measurement"):
            Release.fetch(address, "0" * 64)
