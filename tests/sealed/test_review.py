"""What a steward makes of a release that the operator wrote by hand."""

import hashlib
import json
import ssl
from dataclasses import replace

import pytest

from strongroom_host.broker.settings.measured import NAME, PUBLIC_CAS, Measured
from strongroom_host.image.folder import read_folder
from strongroom_host.image.store import Store
from strongroom_host.steward import review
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


@pytest.mark.parametrize("names", [{"crl": "company-bank.pem"}, {"ca": "/image/app/other.pem"}])
def test_settings_that_would_let_the_launcher_supply_a_ca_are_refused(image, tmp_path, names):
    ca = outside.make_ca(tmp_path / "ca.pem").read_text()
    with fails("MEASUREMENT_MISMATCH", "not as Strongroom writes them"):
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
    with fails("MEASUREMENT_MISMATCH", "not as Strongroom writes it"):
        _ = with_file(image, PUBLIC_CAS, lambda data: data + relabelled).facts


def test_base_that_came_from_a_broker_is_not_trusted(image, sealed_template, tmp_path, monkeypatch):
    local, base = Store(tmp_path), image.description["base"]
    local.take_base(base, lambda digest: (sealed_template / "broker/images" / digest).read_bytes())
    monkeypatch.setattr(local, "own_base", lambda gramine: "another machine's")
    with fails("MEASUREMENT_MISMATCH", "which this machine does not make"):
        Release(image).rebuild(local, None, None)
