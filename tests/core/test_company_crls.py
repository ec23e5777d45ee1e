"""Which of a CA's CRLs count, in whatever order they come."""

from datetime import UTC, datetime

import pytest
from cryptography import x509

from strongroom_host.broker.core.catalog import company_crls
from strongroom_host.broker.settings.company import Member, Rule, SignedCrl
from strongroom_proto.errors import StrongroomError
from tests.keys import pki
from tests.keys.pki import HOUR

START = datetime.now(UTC)
ROOT = pki.root("CN=Root")
CA = ROOT.intermediate("CN=Bank")
LEAVES = {name: CA.leaf(f"{name}@bank.example") for name in "xy"}
RULE = Rule(email="*@bank.example", name="bank-*", roles=["caller"])
PARTITION = x509.IssuingDistributionPoint(None, None, True, False, None, False, False)


@pytest.fixture(autouse=True)
def today(core):
    core.now = START


def crl(hours, number, revoked="", life=99, ca=CA, **options):
    """Dated that many hours from START, however long after it the test runs."""
    listed = (LEAVES[name] for name in revoked)
    late = datetime.now(UTC) - START
    age, life = late - hours * HOUR, life * HOUR - late
    return signed(ca, ca.crl(*listed, age=age, number=number, life=life, **options))


def signed(ca, text):
    return company_crls.Crl.of(SignedCrl("bank", ca.certificate, x509.load_pem_x509_crl(text)))


def show(core, *crls):
    for each in crls:
        core.do("broker", company_crls.admit_all, [each])


def refusal(core, leaf, ca=CA):
    path = leaf.certificate, ca.certificate, ROOT.certificate
    try:
        company_crls.require_unrevoked(core.authority, Member("bank", "", "", RULE, path), core.now)
    except StrongroomError as error:
        return error.message
    return ""


def refused(core):
    return "".join(name for name, leaf in LEAVES.items() if refusal(core, leaf))


CASES = {
    "older": ([crl(-1, 2, "x"), crl(-2, 1)], "x"),
    "older, with no numbers": ([crl(-1, 0, "x"), crl(-2, 0)], "x"),
    "off hold": ([crl(-2, 1, "x"), crl(-1, 2)], ""),
    "off hold, with no numbers": ([crl(-2, 0, "x"), crl(-1, 0)], ""),
    "off hold, and then the older again": ([crl(-2, 1, "x"), crl(-1, 2), crl(-2, 1, "x")], ""),
    "numbers of 20 bytes": ([crl(-2, 2**158, "x"), crl(-1, 2**158 + 1, "y")], "y"),
    "numbers reset": ([crl(-3, 500, "x"), crl(-2, 1, "y"), crl(-1, 2)], "xy"),
    "numbers reset, then raised": ([crl(-3, 500, "x"), crl(-2, 1), crl(-1, 501)], ""),
    "backdated": ([crl(-1, 1, "x"), crl(-2, 2, "y")], "xy"),
    "from the future": ([crl(-1, 1, "x"), crl(50, 2, "y")], "xy"),
    "from the future, then corrected": ([crl(50, 1, "x"), crl(0.01, 2, "y")], "y"),
    "from the future, then an earlier": ([crl(-2, 0), crl(50, 0, "x"), crl(-1, 0)], "x"),
    "partitions": ([crl(-1, 2, "x", more=[PARTITION]), crl(-2, 1, "y", more=[PARTITION])], "xy"),
    "delta": ([crl(-2, 1, "x"), crl(-1, 2, "y", more=[x509.DeltaCRLIndicator(1)])], "xy"),
}


@pytest.mark.parametrize("case", CASES)
def test_only_a_newer_crl_lifts_a_revocation(core, case):
    crls, expected = CASES[case]
    show(core, *crls)
    assert refused(core) == expected
    logged = len(core.entries)
    core.wait(minutes=1)
    show(core, *crls)  # as after a restart, or by another broker
    assert (refused(core), len(core.entries)) == (expected, logged)


def test_misdated_crl_lifts_nothing_when_its_date_comes(core):
    show(core, misdated := crl(50, 1), crl(0.01, 2, "x"))
    core.wait(hours=51)
    show(core, misdated)
    assert refused(core) == "x"


def test_older_crl_does_not_outlast_the_newest(core):
    show(core, crl(-1, 2, life=1), crl(-2, 1, life=99))
    core.wait(hours=2)
    assert "out of date" in refusal(core, LEAVES["x"])
    show(core, crl(2, 1))  # from a CA that has lost count
    assert not refused(core)


def test_revoked_intermediate_stays_revoked_without_its_roots_crl(core):
    show(core, signed(ROOT, ROOT.crl(CA)))
    core.wait(hours=2)
    show(core, crl(2, 1))
    assert "or its CA has" in refusal(core, LEAVES["x"])
    other = ROOT.intermediate("CN=Other")
    assert not refusal(core, other.leaf("z@bank.example"), other)


def test_new_key_has_a_list_of_its_own_and_a_new_certificate_does_not(core):
    rekeyed, renewed = ROOT.intermediate("CN=Bank"), ROOT.intermediate("CN=Bank", key=CA.key)
    show(core, crl(-2, 9, "x"), crl(-1, 10, "y", ca=rekeyed), crl(-3, 8, ca=renewed))
    assert refused(core) == "x"
    assert refusal(core, LEAVES["x"], renewed)
    for name, leaf in LEAVES.items():
        assert company_crls.has_revoked(core.authority, "bank", leaf.pem.encode()) == (name == "x")
