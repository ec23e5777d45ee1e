import base64
import json
import re
from dataclasses import asdict, replace
from datetime import timedelta

import dcap_qvl
import pytest
from cryptography.hazmat.primitives import serialization
from hypothesis import given
from hypothesis import strategies as st

from strongroom_attestation.dcap import pki, verify
from strongroom_attestation.dcap.collateral import Collateral
from strongroom_attestation.dcap.errors import Check, QuoteError
from strongroom_attestation.dcap.quote import parse_quote
from strongroom_attestation.dcap.verify import verify_quote
from tests.shared import CHECKOUT, real_case
from tests.spoils import NOW, REPORT, SPOILS, World, spoiled, svns


def test_simulated_quote_verifies_and_says_that_it_is_simulated():
    verified = World().verify()
    assert (verified.report, verified.platform.ppid) == (REPORT, b"p" * 16)
    assert (verified.tcb.status, verified.tcb.advisories, verified.simulated) == (
        "UpToDate",
        (),
        True,
    )


@pytest.mark.parametrize("name", SPOILS)
def test_each_fault_fails_its_own_check(name):
    check, world = spoiled(name)
    with pytest.raises(QuoteError) as caught:
        world.verify()
    assert caught.value.check == check


def test_components_are_compared_one_by_one_and_levels_in_any_order():
    world = World()
    world.resign("tcb_info", tcbLevels=json.loads(world.collateral.tcb_info)["tcbLevels"][::-1])
    assert world.verify().tcb.status == "UpToDate"
    world.certify((9,) * 15 + (1,))
    assert world.verify().tcb.status == "OutOfDate"


@pytest.mark.parametrize(
    ("platform", "merged"),
    [
        ("UpToDate", "OutOfDate"),
        ("SWHardeningNeeded", "OutOfDate"),
        ("ConfigurationNeeded", "OutOfDateConfigurationNeeded"),
        ("ConfigurationAndSWHardeningNeeded", "OutOfDateConfigurationNeeded"),
    ],
)
def test_old_quoting_enclave_lowers_the_status(platform, merged):
    world = World()
    world.level("tcb_info", platform)
    world.qe(svn=1)
    verified = world.verify()
    assert (verified.tcb.status, verified.tcb.advisories) == (merged, ("SIMULATED-SA-QE",))


def second_opinion(world, quote):
    collateral = dcap_qvl.QuoteCollateralV3.from_json(json.dumps(asdict(world.collateral)))
    root = world.vendor.root.certificate.public_bytes(serialization.Encoding.DER)
    return dcap_qvl.verify_with_root_ca(quote, collateral, root, int(NOW.timestamp()))


@pytest.mark.parametrize(("svn", "status"), [(2, "UpToDate"), (1, "OutOfDate")])
def test_dcap_qvl_accepts_simulated_quotes(svn, status):
    world = World()
    world.certify((svn,) * 16)
    assert second_opinion(world, world.processor.quote(REPORT)).status == status


@pytest.mark.parametrize("version", [4, 5])
def test_later_versions_nest_the_qe_report(version):
    world = World()
    world.version = version
    assert (world.verify().report, world.verify().version) == (REPORT, version)


@pytest.mark.parametrize(
    ("launch", "now", "platform", "status"),
    [
        (svns(5, 1), b"", "UpToDate", "UpToDate"),
        (svns(4, 0), b"", "UpToDate", "UpToDate"),
        (svns(3, 1), b"", "UpToDate", "OutOfDate"),  # the platform's own first byte is not compared
        (svns(5, 1, 1), b"", "UpToDate", "OutOfDate"),
        (svns(3, 1), svns(3, 1), "UpToDate", "OutOfDate"),
        (svns(3, 1), svns(5, 1), "UpToDate", "TDRelaunchAdvised"),
        (svns(3, 1), svns(5, 1), "ConfigurationNeeded", "TDRelaunchAdvisedConfigurationNeeded"),
        (svns(5, 1), svns(5, 1), "SWHardeningNeeded", "SWHardeningNeeded"),
    ],
)
def test_td_is_judged_by_its_module_at_launch_and_now(launch, now, platform, status):
    world = World().td(5, tee_tcb_svn=launch, tee_tcb_svn2=now, mrservicetd=now and bytes(48))
    if platform != "UpToDate":
        world.level("tcb_info", platform)
    verified = world.verify()
    assert (verified.tcb.status, verified.report) == (status, world.report)
    assert ("SIMULATED-SA-MODULE" in verified.tcb.advisories) == (launch[0] == 3)


def test_every_check_has_a_fault_and_a_step_in_the_code_and_the_docs():
    assert {check for check, _ in SPOILS.values()} == set(Check)
    steps = re.findall(r"^ ?\d+\. (.*)", verify.__doc__, re.MULTILINE)
    assert len(steps) == len(Check)
    page = (CHECKOUT / "docs/reference/auditing.md").read_text()
    assert all(f"| {check} | {step} |" in page for check, step in zip(Check, steps, strict=True))


def test_only_the_verifier_makes_a_verified_quote():
    fields = vars(World().verify())
    with pytest.raises(TypeError, match="call verify_quote"):
        verify.VerifiedQuote(object(), **fields)


def test_collateral_must_be_under_the_root_of_the_quote_though_both_are_trusted():
    ours, theirs = World(), World()
    roots = [ours.root, theirs.root]
    assert verify_quote(theirs.quote(), theirs.collateral, roots, NOW).simulated
    signed = ("tcb_info", "tcb_info_signature", "tcb_info_issuer_chain")
    ours.set(**{it: getattr(theirs.collateral, it) for it in signed})
    with pytest.raises(QuoteError, match="TCB info check: its root is"):
        verify_quote(ours.quote(), ours.collateral, roots, NOW)


def test_nothing_remembered_outlives_an_expiry_or_a_revocation():
    world = World()
    quote, until = world.quote(), world.verify().valid_until
    verify_quote(quote, world.collateral, [world.root], until)
    with pytest.raises(QuoteError, match="has expired"):
        verify_quote(quote, world.collateral, [world.root], until + timedelta(seconds=1))
    with pytest.raises(QuoteError, match="is trusted"):
        verify_quote(quote, world.collateral, [pki.INTEL_ROOT], NOW)
    world.set(pck_crl=world.vendor.ca.crl(NOW, [world.pck.certificate]))
    with pytest.raises(QuoteError, match="is revoked"):
        verify_quote(quote, world.collateral, [world.root], NOW)


WORLD = World()
QUOTE = WORLD.quote()


@given(st.integers(0, len(QUOTE) - 1))
def test_cut_quote_is_refused(length):
    with pytest.raises(QuoteError):
        verify_quote(QUOTE[:length], WORLD.collateral, [WORLD.root], NOW)


@given(
    st.sampled_from([it for it in vars(WORLD.collateral) if it != "pck_crl_issuer_chain"]),
    st.text(),
)
def test_any_other_text_in_the_collateral_is_refused(field, text):
    with pytest.raises(QuoteError):
        verify_quote(QUOTE, replace(WORLD.collateral, **{field: text}), [WORLD.root], NOW)


def flipped(data):
    return (data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in range(len(data)))


@pytest.mark.parametrize("name", ["sgx-phala", "tdx-teepot", "tdx-phala-v5-td15ex"])
@pytest.mark.filterwarnings("ignore")  # cryptography's, about the certificates that this spoils
def test_no_signed_byte_of_a_real_quote_can_be_changed(name):
    case = real_case(name)
    collateral = Collateral(**{it: case.collateral[it] for it in vars(WORLD.collateral)})
    verify_quote(case.quote, collateral, [pki.INTEL_ROOT], case.time)
    start = case.quote.index(parse_quote(case.quote).pck_chain())
    changed = [head + case.quote[start:] for head in flipped(case.quote[:start])]
    for block in re.finditer(rb"(?<=BEGIN CERTIFICATE-----)[^-]+", case.quote):
        before, after = case.quote[: block.start()], case.quote[block.end() :]
        encoded = map(base64.b64encode, flipped(base64.b64decode(block[0])))
        changed += [before + it.center(len(block[0]), b"\n") + after for it in encoded]
    assert len(changed) > 3500
    for quote in changed:
        with pytest.raises(QuoteError):
            verify_quote(quote, collateral, [pki.INTEL_ROOT], case.time)
