"""The collateral that a launcher gives stewards, while its source fails. No broker is needed."""

import threading
from dataclasses import asdict
from datetime import timedelta

import pytest

from strongroom_host.broker.settings.broker import Settings
from strongroom_host.launcher import collateral_cache
from strongroom_host.launcher.hardware import Hardware
from tests.pcs import serving
from tests.site import eventually, fails
from tests.spoils import NOW, World


@pytest.fixture
def world():
    return World()


@pytest.fixture
def source(world):
    with serving(asdict(world.collateral)) as server:
        yield server


@pytest.fixture
def launch(source, tmp_path):
    settings = Settings(listen="127.0.0.1:1", collateral_source=source.url)
    return lambda: Hardware(tmp_path, settings, simulated=False)


def fail(source):
    source.meddle = lambda path, *reply: (503, {}, b"")


def test_silent_source_delays_no_steward_and_is_heard_when_it_answers(world, source, launch):
    quote, answering = world.quote(), threading.Event()
    first = launch().collateral_for(quote)
    world.resign("qe_identity", tcbEvaluationDataNumber=99)
    source.collateral = asdict(world.collateral)
    source.meddle = lambda path, *reply: answering.wait(60) and reply
    restarted = launch()
    try:
        assert [restarted.collateral_for(quote) for _ in range(3)] == [first] * 3
    finally:
        answering.set()
    # Had it waited until a fetch timed out, it would not ask again for a minute.
    eventually(lambda: restarted.collateral_for(quote).qe_identity == world.collateral.qe_identity)


def test_collateral_already_seen_is_used_during_an_outage(world, source, launch):
    first = launch().collateral_for(quote := world.quote())
    fail(source)
    restarted = launch()
    assert [restarted.piece(piece.name) for piece in first.pieces()] == first.pieces()
    asked = len(source.requests)
    assert restarted.collateral_for(quote) == first
    assert restarted.piece("root-crl") == first.pieces()[0]
    assert len(source.requests) == asked


def test_expired_collateral_is_renewed_before_it_is_given(world, source, launch):
    source.collateral = asdict(world.vendor.collateral(NOW - timedelta(days=400)))
    assert all(piece.expires < NOW for piece in launch().collateral_for(world.quote()).pieces())
    source.collateral = asdict(world.collateral)
    assert all(piece.expires > NOW for piece in launch().collateral_for(world.quote()).pieces())


def test_outage_with_nothing_at_hand_is_named_and_then_passes(world, source, launch, tmp_path):
    (tmp_path / collateral_cache.FILE).write_text("damaged")
    hardware, honest = launch(), source.meddle
    fail(source)
    with fails("COLLATERAL_UNAVAILABLE", "it is unavailable"):
        hardware.collateral_for(world.quote())
    source.meddle = honest
    assert hardware.collateral_for(world.quote()).tcb_info == world.collateral.tcb_info
