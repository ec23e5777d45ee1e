"""Tokens that a fleet shares."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from strongroom._broker import enrolment
from strongroom._broker.profiles import Profiles
from strongroom_attestation.log import fold
from strongroom_host.broker.core.catalog.identities import MAX_FLEET
from strongroom_host.broker.core.records.catalog import Certificate
from strongroom_host.broker.keys.ca import CertificateAuthority
from strongroom_host.worker.identity import Identity
from strongroom_proto import pem
from strongroom_proto.transport import Credentials
from strongroom_proto.v1.access_pb2 import ROLE_WORKER
from strongroom_proto.v1.broker_pb2 import GetStatusRequest
from tests.site import LONG_AGO, fails, unique

REUSABLE = "--role", "worker", "--invite", "--reusable"


@pytest.fixture
def fleet(bare, command):
    return command("identity", "add", unique("fleet"), *REUSABLE, "--json", site=bare)


def join(site, fleet):
    name = unique("profile")
    return name, enrolment.log_in(Profiles(site.home), name, pem.read_token(fleet["token"]))


def use(site, profile):
    with site.connect(profile) as broker:
        broker.broker.GetStatus(GetStatusRequest())


def days_until(time):
    return round((time - datetime.now(UTC)) / timedelta(days=1))


def test_each_use_makes_a_logged_worker_that_can_be_revoked_alone_or_with_all(bare, fleet, command):
    (one, first), (two, second) = join(bare, fleet), join(bare, fleet)
    assert len({first.id, second.id, fleet["id"]}) == 3
    assert (first.roles, first.fleet_id) == ([ROLE_WORKER], fleet["id"])
    assert days_until(first.expire_time.ToDatetime(UTC)) == 7
    assert days_until(datetime.fromisoformat(fleet["token_expire_time"])) == 90
    made = [it["identity"] for it in bare.log() if it.get("fleet") == fleet["id"]]
    assert made == [fleet["id"], first.id, second.id]

    command("identity", "revoke", first.name, site=bare)
    with fails("UNAUTHENTICATED"):
        use(bare, one)
    use(bare, two)
    command("identity", "revoke", fleet["name"], site=bare)
    with fails("UNAUTHENTICATED"):
        use(bare, two)
    with fails("UNAUTHENTICATED"):
        join(bare, fleet)
    ended = [it["identity"] for it in bare.log() if it["kind"] == "identity.revoked"]
    assert sorted(ended[-3:]) == sorted(made)


def test_identities_that_were_not_renewed_lapse(bare, fleet, command):
    (_, gone), (_, kept) = join(bare, fleet), join(bare, fleet)
    bare.change(Certificate, {"identity_id": gone.id}, expires=LONG_AGO)
    _, new = join(bare, fleet)
    listed = command("identity", "list", "--json", site=bare)["identities"]
    own = {it["id"] for it in listed if it["fleet_id"] == fleet["id"]}
    assert own == {fleet["id"], kept.id, new.id}
    assert [it["identity"] for it in bare.log() if it.get("lapsed")] == [gone.id]


@pytest.mark.slow
def test_fleet_has_a_greatest_size(bare, fleet, command):
    (own,) = bare.records(fold.Identity, id=fleet["id"])
    crowd = [
        record
        for name in (f"x{n}" for n in range(1, MAX_FLEET))
        for record in (
            own.replace(id=name, names=(name,)),
            Certificate(name, name, LONG_AGO.replace(year=2999), 0),
        )
    ]
    with bare.opened() as opened:
        opened.run(lambda tx: [*map(tx.put, crowd)])
        try:
            join(bare, fleet)
            with fails("TOO_LARGE", str(MAX_FLEET)):
                join(bare, fleet)
        finally:
            opened.run(lambda tx: tx.drop(*crowd))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("a", "--role", "admin", "--invite", "--reusable"), "Only workers"),
        (("a", "--role", "worker", "--reusable"), "Add --invite"),
        (("a", *REUSABLE, "--expires", "366d"), "within 365 days"),
        (("a", *REUSABLE, "--expires", "2020-01-01"), "in the future"),
        (("a" * 53, *REUSABLE), "at most 52"),
    ],
)
def test_token_that_cannot_be_made(bare, command, arguments, said):
    assert said in command("identity", "add", *arguments, code=2, site=bare).text


def test_token_ends_when_it_was_told_to(bare, command):
    made = command("identity", "add", "brief", *REUSABLE, "--expires", "2d", "--json", site=bare)
    token = Credentials.of(pem.read_token(made["token"]))
    assert days_until(pem.expiry_of(token.certificate)) == 2


@pytest.mark.parametrize(("age", "due"), [(2, False), (3, True)])
def test_certificate_is_renewed_after_a_third_of_its_life(age, due):
    now, key = datetime.now(UTC), pem.new_key().public_key()
    ca = CertificateAuthority.create(now)
    certificate = ca.for_client("id", key, now - timedelta(days=age), timedelta(days=7))
    own = Credentials("", pem.pem(ca.certificate), pem.pem(certificate), "")
    identity, authority = Identity(lambda: own, print), pem.fingerprint(own.ca)
    assert identity.is_due(own, authority) == due
    assert not identity.is_due(replace(own, certificate_file="a company's"), authority)
