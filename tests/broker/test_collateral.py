"""What a broker holds and fetches, seen through VerifyQuote."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path

import pytest

from strongroom_attestation.dcap import pki
from strongroom_attestation.dcap.errors import Check
from strongroom_attestation.simulation.vendor import Signer
from strongroom_host.broker.core.records.catalog import HeldCollateral
from strongroom_proto.v1 import attestation_pb2 as pb
from strongroom_proto.v1.broker_pb2 import GetStatusRequest
from tests.pcs import serving
from tests.shared import names_in, real_case
from tests.site import LONG_AGO, Site, eventually, fails
from tests.spoils import FUTURE, NOW, REPORT, World

EARLIER = NOW - timedelta(days=1)


@pytest.fixture(scope="module")
def simulated(template, tmp_path_factory, backend):
    site = Site.copy_of(template, tmp_path_factory.mktemp("site"), backend)
    site.simulated = site.vendor()
    yield site.start("--no-worker")
    site.stop()


@pytest.fixture(scope="module")
def production(template, tmp_path_factory, backend):
    """As `init` without --simulation leaves it."""
    site = Site.copy_of(template, tmp_path_factory.mktemp("site"), backend)
    site.trust_intel()
    yield site.start("--no-worker")
    site.stop()


@pytest.fixture
def world(simulated):
    simulated.forget(HeldCollateral)
    return World(simulated.simulated)


@pytest.fixture
def bring(simulated, command):
    def run(world, code=0):
        Path("c.json").write_text(world.collateral.to_json())
        return command("collateral", "import", "c.json", "--json", site=simulated, code=code)

    return run


def verify(site, quote, archive=None, **expectations):
    request = pb.VerifyQuoteRequest(quote=quote, expectations=expectations, archive=archive)
    with site.connect() as broker:
        return broker.attestation.VerifyQuote(request)


def warnings(site):
    with site.connect() as broker:
        return "\n".join(broker.broker.GetStatus(GetStatusRequest()).warnings)


@pytest.mark.parametrize("name", names_in("vectors/dcap/cases"))
def test_quote_from_real_hardware_has_its_expected_outcome(production, name):
    case = real_case(name)
    archive = {"collateral": json.dumps(case.collateral).encode(), "time": case.time}
    expected, lenient = case.expected, {"accepted_statuses": ["any"], "allow_debug": True}
    if expected.get("rejected"):
        with fails("ATTESTATION_REFUSED", "debug|expired|no level"):
            verify(production, case.quote, archive, accepted_statuses=["any"])
    if "tcb_status" in expected:
        got = verify(production, case.quote.hex().encode(), archive, **lenient)
        assert (got.tcb_status, got.advisory_ids) == (
            expected["tcb_status"],
            expected["advisory_ids"],
        )
        assert (got.claims["report_data"], got.simulated) == (expected["report_data"], False)


def test_broker_with_no_source_takes_imports_and_says_what_it_lacks(production, command):
    old, new = real_case("sgx-teepot-azure"), real_case("sgx-automata")
    with fails("COLLATERAL_UNAVAILABLE", "has no root-crl. No `collateral_source` is set"):
        verify(production, old.quote)
    for case in (old, new):
        said = command("collateral", "import", case.folder, site=production).text
        assert "pck-crl/platform has expired" in said
    assert (
        "has seen a newer"
        in command("collateral", "import", old.folder, site=production, code=3).text
    )
    assert "qe-identity/sgx" in command("collateral", "list", site=production).out
    with fails("COLLATERAL_UNAVAILABLE", "expired at"):
        verify(production, new.quote)
    assert "qe-identity/sgx expired at" in warnings(production)
    assert "Intel" in production.cli("quote", "simulate", "--mrenclave", "00" * 32, code=1).text


def test_verify_quote_applies_the_expectations(simulated, world):
    expected = {"mrenclave": REPORT.mrenclave.hex(), "report_data": REPORT.report_data.hex()}
    got = verify(simulated, world.quote(), claims=expected)
    assert (got.simulated, got.tcb_status, got.claims["debug"]) == (True, "UpToDate", "false")
    for wrong in (
        {"claims": {"mrsigner": "00" * 32}},
        {"min_svn": 5},
        {"machines": ["00"]},
        {"min_evaluation_number": 2},
    ):
        with fails("ATTESTATION_REFUSED"):
            verify(simulated, world.quote(), **wrong)
    world.certify((1,) * 16)
    with fails("ATTESTATION_REFUSED", "OutOfDate"):
        verify(simulated, world.quote())
    assert verify(simulated, world.quote(), accepted_advisories=["SIMULATED-SA-SGX"]).advisory_ids


def test_revocation_takes_effect_at_once_and_cannot_be_rolled_back(simulated, world, bring):
    world.collateral = before = world.vendor.collateral(EARLIER)
    assert len(bring(world)["stored"]) == 4
    quote = world.quote()
    assert verify(simulated, quote).tcb_status == "UpToDate"
    world.set(pck_crl=world.vendor.ca.crl(NOW, [world.pck.certificate]))
    assert [it["name"] for it in bring(world)["stored"]] == ["pck-crl/processor"]
    world.collateral = before
    bring(world, code=3)
    with fails("ATTESTATION_REFUSED", "is revoked"):
        verify(simulated, quote)


def test_earlier_evaluation_is_older_though_issued_later(simulated, world, bring):
    later = world.collateral
    world.resign("tcb_info", tcbEvaluationDataNumber=2, issueDate=pki.iso(EARLIER))
    bring(world)
    world.collateral = later
    assert "newer tcb-info" in bring(world, code=3)["error"]["message"]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda it: it.set(tcb_info=it.collateral.tcb_info.replace("OutOfDate", "UpToDate")),
        lambda it: it.resign("qe_identity", it.pck),
        lambda it: it.resign("qe_identity", issueDate=FUTURE),
        lambda it: it.resign("qe_identity", it.signer(pki.TCB_SIGNER, NOW - timedelta(400))),
        lambda it: it.set(pck_crl=World().collateral.pck_crl),
        lambda it: it.set(root_ca_crl=it.vendor.root.crl(NOW, [it.vendor.tcb_signer.certificate])),
    ],
    ids=[
        "edited",
        "by a PCK",
        "from the future",
        "by an expired signer",
        "foreign",
        "by a revoked signer",
    ],
)
def test_import_keeps_nothing_if_any_piece_is_not_genuine(simulated, world, bring, spoil):
    spoil(world)
    assert "is refused" in bring(world, code=3)["error"]["message"]
    assert simulated.records(HeldCollateral) == []


def test_what_a_revoked_signer_issued_holds_nothing_back(simulated, world, bring):
    stolen, honest = world.signer(pki.TCB_SIGNER), world.collateral
    world.collateral = world.vendor.collateral(EARLIER)
    world.resign("tcb_info", stolen, tcbEvaluationDataNumber=999)
    bring(world)
    world.collateral = honest
    world.set(root_ca_crl=world.vendor.root.crl(NOW, [stolen.certificate]))
    assert len(bring(world)["stored"]) == 4
    assert verify(simulated, world.quote()).evaluation_number == 1


def test_piece_lasts_only_as_long_as_its_signer_and_a_longer_chain_replaces_it(
    simulated, world, bring
):
    whole = world.collateral
    signer = Signer.issue(
        pki.TCB_SIGNER, world.vendor.root, NOW - timedelta(364), key=world.vendor.tcb_signer.key
    )
    world.resign("tcb_info", signer)
    bring(world)
    assert "tcb-info" in warnings(simulated)
    world.collateral = whole
    assert len(bring(world)["stored"]) == 1
    assert not warnings(simulated)


@pytest.mark.slow
def test_broker_fetches_once_and_heeds_retry_after(own_site):
    world = World(own_site.vendor())
    with serving(asdict(world.collateral)) as server, ThreadPoolExecutor(8) as crowd:
        own_site.configure(collateral_source=server.url)
        own_site.start("--no-worker")
        with fails("ATTESTATION_REFUSED", Check.CHAIN):
            verify(own_site, World().quote())
        assert server.requests == []
        assert len(list(crowd.map(lambda _: verify(own_site, world.quote()), range(16)))) == 16
        assert sum("/tcb" in it for it in server.requests) == 1

        server.collateral = asdict(world.vendor.collateral(NOW - timedelta(31)))
        own_site.forget(HeldCollateral, id="root-crl")
        for _ in range(3):
            with fails("COLLATERAL_UNAVAILABLE", "source's root-crl has expired too"):
                verify(own_site, world.quote())
        assert sum("rootcacrl" in it for it in server.requests) == 2
        expire_at(own_site, LONG_AGO.replace(year=2999))

        server.meddle = lambda *_: (429, {"Retry-After": "600"}, b"")
        for name, said in (("tcb-info", "too many requests"), ("pck-crl", "asked not to be")):
            (held,) = (
                each for each in own_site.records(HeldCollateral) if each.id.startswith(name)
            )
            own_site.forget(HeldCollateral, id=held.id)
            with fails("COLLATERAL_UNAVAILABLE", said):
                verify(own_site, world.quote())
        assert sum("pckcrl" in it for it in server.requests) == 1


@pytest.mark.slow
def test_newer_collateral_that_comes_during_a_fetch_is_used(own_site, tmp_path):
    """From an import, as here, or from another broker's fetch."""
    world, imported = World(own_site.vendor()), threading.Event()
    (path := tmp_path / "c.json").write_text(world.collateral.to_json())
    older = asdict(world.vendor.collateral(NOW - timedelta(days=2)))
    with serving(older) as server, ThreadPoolExecutor(1) as other:
        server.meddle = lambda _, *reply: imported.wait(60) and reply
        own_site.configure(collateral_source=server.url)
        waiting = other.submit(verify, own_site.start("--no-worker"), world.quote())
        eventually(lambda: server.requests)
        own_site.cli("collateral", "import", path)
        imported.set()
        assert waiting.result().tcb_status == "UpToDate"


@pytest.mark.slow
def test_broker_refreshes_early_and_works_through_an_outage_until_expiry(own_site):
    world = World(own_site.vendor())
    quote, oldest = world.quote(), world.vendor.collateral(NOW - timedelta(days=27))

    def issued():
        times = [held.piece.issued for held in own_site.records(HeldCollateral)]
        return min(times), max(times)

    with serving(asdict(oldest)) as server:
        own_site.configure(collateral_source=server.url, collateral_refresh_seconds=0.2)
        verify(own_site.start("--no-worker"), quote)
        assert "tcb-info/sgx/53494D534758 expires at" in warnings(own_site)
        eventually(lambda: "expires at" in own_site.output)
        server.collateral = asdict(world.collateral)
        eventually(lambda: not warnings(own_site))
        newest, server.collateral = issued(), asdict(oldest)
        eventually(lambda: "has an older" in own_site.output)
        assert issued() == newest
    eventually(lambda: "cannot be reached" in own_site.output)
    own_site.stop()
    assert verify(own_site.start("--no-worker"), quote).tcb_status == "UpToDate"
    expire_at(own_site, LONG_AGO)
    with fails("COLLATERAL_UNAVAILABLE", "expired at .* cannot be reached"):
        verify(own_site, quote)


def expire_at(site, time):
    for held in site.records(HeldCollateral):
        site.change(HeldCollateral, {"id": held.id}, piece=replace(held.piece, expires=time))
