"""Which tokens the core takes, and what it makes of them."""

import secrets
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta

import pytest

from strongroom_attestation.log.fold import Identity
from strongroom_host.broker.core.catalog import company_identities, identities, sso_identities
from strongroom_host.broker.core.records.catalog import Certificate, UsedToken
from strongroom_host.broker.core.records.installation import PrivateKey, Rotation
from strongroom_host.broker.core.transaction import Actor
from strongroom_host.broker.keys.signing_keys import CA
from strongroom_host.broker.operations import key_rotation
from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.settings.sso import SignedToken, SsoSettings
from strongroom_host.documents import validate
from strongroom_proto.errors import StrongroomError
from strongroom_proto.sso import GUEST_CERTIFICATE
from strongroom_proto.v1 import identity_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_CALLER, ROLE_OWNER
from tests.core.world import NOW, Core
from tests.sealed.test_measured import SEALED
from tests.site import fails

URL, SECOND = "https://login.bank.example", NOW.timestamp()
JOB = {"subject": "job", "name": "reports", "roles": ["caller"], "claims": {"repository_id": "7"}}
BANK = {"issuer": URL, "client_id": "cli", "groups": {"owners": ["owner"], "staff": ["caller"]}}
BANK |= {"audience": "broker", "workloads": [JOB]}
ANN = {"sub": "1", "aud": "cli", "nonce": "key", "groups": ["owners"], "preferred_username": "ann"}
WORKLOAD = {"sub": "job", "aud": ["broker"], "repository_id": "7", "nonce": None}


def core_with(**changes):
    return Core(sso={"bank": BANK | changes})


def token(core, kind="JWT", **changes):
    claims = ANN | {"iat": core.now.timestamp(), "exp": core.now.timestamp() + 3600} | changes
    claims = {name: value for name, value in claims.items() if value is not None}
    return SignedToken("bank", secrets.token_hex(), kind, claims)


def sign_in(core, given=None, **changes):
    done = core.do("broker", sso_identities.sign_in, given or token(core, **changes), "key")
    return core.authority.get(Identity, done.identity_id)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"sub": None}, "no valid `sub`"),
        ({"sub": "a\nb"}, "no valid `sub`"),
        ({"aud": None}, "not for this broker"),
        ({"aud": []}, "not for this broker"),
        ({"aud": ["cli", "wiki"], "azp": "cli"}, "not for this broker alone"),
        ({"azp": "wiki"}, "another client"),
        ({"kind": "at+jwt"}, "not an ID token"),
        ({"events": {}}, "not an ID token"),
        ({"nonce": "other"}, "another key"),
        ({"exp": None}, "lacks a valid"),
        ({"iat": None}, "lacks a valid"),
        ({"exp": float("nan")}, "lacks a valid"),
        ({"exp": "9999999999"}, "lacks a valid"),
        ({"exp": SECOND}, "has expired"),
        ({"iat": SECOND - 600}, "has expired"),
        ({"iat": SECOND + 31}, "not valid yet"),
        ({"nbf": SECOND + 31}, "not valid yet"),
        ({"groups": ["Owners", {"owners": 1}]}, "No group"),
        ({"aud": "broker"}, "No workload"),
        (WORKLOAD | {"aud": "cli"}, "not for this broker"),
        (WORKLOAD | {"repository_id": "8"}, "the value that this workload requires"),
        (WORKLOAD | {"iat": SECOND - 86400}, "has expired"),
    ],
)
def test_token_is_refused(changes, problem):
    with fails("UNAUTHENTICATED", problem):
        sign_in(core_with(), **changes)


@pytest.mark.parametrize(
    ("sealed", "required", "is_taken"),
    [(None, None, True), (None, True, False), (SEALED, None, False), (SEALED, False, True)],
)
def test_token_without_a_nonce(sealed, required, is_taken):
    core, bank = core_with(), BANK | {"audience": "strongroom-sealed", "require_nonce": required}
    settings = Settings(listen="127.0.0.1:1", sso={"bank": bank}, sealed=sealed)
    core.process = replace(core.process, settings=settings)
    with nullcontext() if is_taken else fails("UNAUTHENTICATED", "no nonce"):
        assert sign_in(core, nonce=None, groups="owners").roles == (ROLE_OWNER,)
    with fails("UNAUTHENTICATED", "another key"):
        sign_in(core, nonce="other")


def test_identity_is_the_subject_whatever_becomes_of_its_name():
    core = core_with()
    ann = sign_in(core)
    assert sign_in(core, preferred_username="cfo") == ann
    core.do("broker", lambda tx: tx.log("identity.revoked", identity=ann.id))
    successor = sign_in(core, sub="2")
    assert (ann.name, successor.name[:10]) == ("bank-ann", "bank-ann--")
    assert sign_in(core, sub="3", preferred_username=successor.name[5:]).name != successor.name
    core.do("broker", company_identities.readmit, "bank-ann")
    assert (back := sign_in(core)).name == "bank-ann"
    assert len({ann.id, successor.id, back.id}) == 3


def test_unverified_address_gives_no_name():
    core = core_with(name_claim="email")
    assert "cfo" not in sign_in(core, email="cfo@bank.example").name
    assert sign_in(core, sub="2", email="cfo@bank.example", email_verified=True).name == "bank-cfo"


@pytest.mark.parametrize("name", ["bank-ann", "reports"])
def test_admin_cannot_take_such_a_name_first(name):
    request = pb.CreateIdentityRequest(name=name, roles=[ROLE_OWNER])
    with fails("ALREADY_EXISTS", "reserved for the company bank"):
        core_with().do("admin", identities.create_identity, request)


def test_what_is_remembered_has_a_quota_and_outlasts_the_token(monkeypatch):
    monkeypatch.setattr(sso_identities, "MAX_USED_TOKENS", 2)
    core = core_with(max_identities=2)
    sign_in(core, first := token(core, **WORKLOAD)), sign_in(core, **WORKLOAD), sign_in(core)
    with fails("QUOTA_EXCEEDED"):
        sign_in(core, **WORKLOAD)
    with fails("UNAUTHENTICATED", "max_identities"):
        sign_in(core, sub="2")
    core.wait(minutes=59)
    core.do("broker", sso_identities.forget_expired)
    assert core.authority.count(UsedToken) == 2
    with fails("UNAUTHENTICATED", "already been used"):
        sign_in(core, first)
    core.wait(minutes=12)
    sign_in(core, **WORKLOAD)
    assert core.authority.count(UsedToken) == 1


@pytest.mark.parametrize(
    ("tables", "left"),
    [
        ({"bank": BANK | {"groups": {"staff": ["caller"]}}}, {ROLE_CALLER}),
        ({"bank": BANK | {"issuer": "https://other.example"}}, set()),
        ({}, set()),
    ],
)
def test_roles_end_with_the_settings_that_gave_them(tables, left):
    ann = sign_in(core := core_with(), groups=["owners", "staff"])
    settings = SsoSettings.model_validate(tables)
    assert sso_identities.present_roles(core.authority, settings, ann) == left


def test_removed_workload_has_no_role_though_a_group_gives_the_same():
    core = core_with()
    job, without = sign_in(core, **WORKLOAD), core_with(audience="", workloads=[]).process

    def roles():
        return sso_identities.present_roles(core.authority, core.process.settings.sso, job)

    assert roles() == {ROLE_CALLER}
    core.process = without
    assert not roles()
    sign_in(core, sub="job", groups=["staff"])  # which the issuer now says is a person
    assert roles() == {ROLE_CALLER}


def test_retiring_a_ca_asks_nobody_who_signs_in_to_renew():
    person, ends = sign_in(core := core_with()), NOW + timedelta(hours=8)
    core.actors["person"] = Actor(person.id, person.name, certificate="old")

    def hint_after(record, who):
        core.do("broker", lambda tx: tx.put(record))
        with pytest.raises(StrongroomError) as refused:
            core.do(who, key_rotation.retire, False, False)
        return refused.value.hint

    rotated = PrivateKey(CA, "", past=(Rotation(GUEST_CERTIFICATE, "", NOW),))
    core.do("broker", lambda tx: tx.put(rotated))
    assert "login --sso" in hint_after(old := Certificate("old", person.id, ends, 0), "person")
    assert f"Wait until {ends:%Y-%m-%d %H:%M}" in (hint := hint_after(old, "admin"))
    assert "renew" not in hint
    another = Certificate("another", core.actors["owner"].id, ends, 0)
    assert hint_after(another, "admin").startswith(f"{hint} Have the others run")


RULE = {"email": "*@bank.example", "name": "bank-risk-*", "roles": ["caller"]}


@pytest.mark.parametrize(
    ("bank", "others", "problem"),
    [
        ({"issuer": "http://login.bank.example"}, {}, "https"),
        ({"groups": {}}, {}, "client_id with groups"),
        ({"groups": {"a\nb": ["owner"]}}, {}, "control characters"),
        ({"groups": {"a": ["worker"]}}, {}, "groups.a"),
        ({"audience": "cli"}, {}, "not a client's id"),
        ({"jwks": '{"keys": [{"kty": "oct", "k": "AA"}]}'}, {}, "public"),
        ({}, {"company": {"bank": {"ca": "a", "identities": [RULE]}}}, "not both"),
        ({}, {"company": {"risk": {"ca": "a", "identities": [RULE]}}}, "the same name"),
        ({}, {"sealed": SEALED}, "begins with strongroom-sealed"),
    ],
)
def test_unsound_settings_are_refused(bank, others, problem):
    with fails("INVALID_ARGUMENT", problem):
        validate(Settings, {"listen": "127.0.0.1:1", "sso": {"bank": BANK | bank}} | others, "It")
