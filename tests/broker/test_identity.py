import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import grpc
import pytest
from cryptography.hazmat.primitives.serialization import pkcs12

from strongroom import StrongroomError
from strongroom._broker import enrolment
from strongroom._broker.connection import Connection
from strongroom._broker.profiles import Profiles
from strongroom_host.broker.core.records.catalog import Certificate
from strongroom_host.broker.keys.ca import CertificateAuthority
from strongroom_proto import pem
from strongroom_proto.v1 import broker_pb2, broker_pb2_grpc
from tests.site import LONG_AGO, Site, fails, unique


def status(credentials):
    with Connection(credentials) as broker:
        return broker.broker.GetStatus(broker_pb2.GetStatusRequest(), timeout=20)


def test_invitation_works_once_and_the_key_stays_on_the_client(site, tmp_path):
    name, laptop = unique("bob"), Site(tmp_path)
    invited = site.json("identity", "add", name, "--role", "caller", "--invite")
    token = invited["token"]
    wrapped = "\r\n".join(token[at : at + 72] for at in range(0, len(token), 72))
    saved = laptop.json("login", "-", stdin=wrapped.encode())
    ca = hashlib.sha256(pem.read_token(token).ca_certificate).hexdigest()
    assert (saved["address"], saved["ca_fingerprint"]) == (site.address, ca)
    assert laptop.json("status")["identity"]["roles"] == ["caller"]

    key = Profiles(laptop.home).load(name).key
    assert key.splitlines()[2] not in token
    assert not any(
        key.splitlines()[2].encode() in it.read_bytes() for it in site.home.glob("*/*.db*")
    )
    assert (
        laptop.json("login", token, "--as", "again", code=3)["error"]["code"] == "UNAUTHENTICATED"
    )


def test_of_many_who_race_for_an_invitation_one_wins(site, tmp_path):
    invitation = site.invite("caller")

    def attempt(number):
        try:
            return enrolment.log_in(Profiles(tmp_path / str(number)), "me", invitation)
        except StrongroomError:
            return None

    with ThreadPoolExecutor(8) as pool:
        assert sum(map(bool, pool.map(attempt, range(8)))) == 1


def test_failed_login_neither_spends_the_token_nor_replaces_a_profile(site, command):
    token = pem.write_token(site.invite("caller"))
    assert "already a profile" in command("login", token, "--as", "admin", site=site, code=2).text
    assert "cut short" in command("login", token[:-40], site=site, code=2).text
    assert command("login", token, "--json", site=site)["roles"] == ["caller"]


def test_no_call_without_a_certificate_from_this_ca(site):
    own = Profiles(site.home).load(None)
    channels = [
        grpc.insecure_channel(site.address),
        grpc.secure_channel(site.address, grpc.ssl_channel_credentials(own.ca.encode())),
    ]
    for channel in channels:
        with pytest.raises(grpc.RpcError) as caught, channel:
            broker_pb2_grpc.BrokerServiceStub(channel).GetStatus(broker_pb2.GetStatusRequest())
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE

    now, key, identity = datetime.now(UTC), pem.new_key(), status(own).identity.id
    stranger = CertificateAuthority.create(now)
    forged = stranger.for_client(identity, key.public_key(), now, timedelta(1))
    with pytest.raises(StrongroomError, match=r"handshake|cannot be reached"):
        status(replace(own, certificate=pem.pem(forged), key=pem.key_pem(key)))
    with fails("UNAUTHENTICATED", "TLS handshake"):
        status(replace(own, ca=pem.pem(stranger.certificate)))


def test_renewal_keeps_the_identity_and_ends_the_old_key_unless_told(site, command):
    identity = site.identity("caller")
    first = Profiles(site.home).load(identity.name)
    command("identity", "renew", "--keep-old", "--as", identity.name, site=site)
    second = Profiles(site.home).load(identity.name)
    assert first.key != second.key
    assert status(first).identity.id == status(second).identity.id == identity.id
    command("identity", "renew", "--as", identity.name, site=site)
    for old in (first, second):
        with fails("UNAUTHENTICATED"):
            status(old)
    assert (
        command("status", "--as", identity.name, "--json", site=site)["identity"]["id"]
        == identity.id
    )


def test_expired_certificate_is_refused_and_can_be_recovered_on_the_brokers_machine(site, command):
    identity = site.identity("owner")
    site.change(Certificate, {"identity_id": identity.id}, expires=LONG_AGO)
    command("status", "--as", identity.name, site=site, code=3)
    command(
        "login",
        command("identity", "recover", identity.name, "--json", site=site)["token"],
        site=site,
    )
    assert (
        command("status", "--as", identity.name, "--json", site=site)["identity"]["id"]
        == identity.id
    )


def test_name_that_is_invited_again_inherits_nothing(site, command):
    name = site.identity("caller", "owner").name
    granted, owned = site.granted(caller=name), site.dataset(profile=name)
    run = site.run("return 1", granted, profile=name)
    command("identity", "revoke", name, site=site)
    command("identity", "add", name, "--role", "caller", "--role", "owner", site=site)
    with fails("POLICY_REFUSED"):
        site.run("return 1", granted, profile=name)
    with fails("ACCESS_REFUSED", "revoked"):
        site.grant(owned, site.scripted(), profile=name)
    with fails("NOT_FOUND"):
        site.read(run.run_id, "result", name)


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["revoke", "admin"], 1, "last admin"),
        (["revoke", "embedded-worker"], 2, "cannot be revoked"),
        (["add", "admin", "--role", "caller", "--invite"], 2, "already an identity"),
        (["add", "w", "--role", "worker", "--role", "owner"], 2, "no other"),
        (["add", "../x", "--role", "caller"], 2, "not a valid"),
    ],
)
def test_identity_changes_that_are_refused(site, command, arguments, code, said):
    assert said in command("identity", *arguments, site=site, code=code).text


def test_exports_hold_the_profiles_key_and_every_key_file_is_private(site):
    site.cli("identity", "export", "--out", "pem")
    site.cli("identity", "export", "--format", "pkcs12", "--out", "me.p12", stdin=b"sesame\r\n")
    key, certificate, (ca,) = pkcs12.load_key_and_certificates(
        (site.folder / "me.p12").read_bytes(), b"sesame"
    )
    texts = [(site.folder / f"pem/{it}.pem").read_text() for it in ("key", "cert", "ca")]
    assert texts == [pem.key_pem(key), pem.pem(certificate), pem.pem(ca)]
    secrets = [
        "me.p12",
        "pem/key.pem",
        "home/profiles/*.json",
        "home/broker/*.json",
        "home/broker/*.db*",
    ]
    for pattern in secrets:
        assert {it.stat().st_mode & 0o777 for it in site.folder.glob(pattern)} == {0o600}
