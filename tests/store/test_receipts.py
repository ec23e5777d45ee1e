"""No change to the log's tables gets anyone a receipt, or a part of one, that is not theirs."""

import pytest

from strongroom import Client
from tests.site import fails, pinned


@pytest.fixture
def runs(site):
    """A plain caller's client, a run of theirs, and someone else's."""
    ann, agent = site.identity("caller"), site.scripted()
    theirs = site.run("return 1", site.granted()).run_id
    with fails("POLICY_REFUSED") as refused, Client(ann.name, home=site.home) as client:
        client.run(pinned(agent), inputs={"data": site.dataset()})
    with Client(ann.name, home=site.home) as client:
        assert client.receipt(refused.value.run_id)
        yield ann, client, refused.value.run_id, theirs


def test_forged_tag(site, runs):
    ann, client, _, theirs = runs
    site.sql("INSERT INTO log_tags VALUES (?, ?)", site.log(theirs)[0]["index"], ann.id)
    with fails("NOT_FOUND"):
        client.receipt(theirs)


def test_entries_that_are_relabelled(site, runs):
    _, client, own, _ = runs
    later = site.run("return 1", site.granted()).run_id
    site.sql("UPDATE log SET receipt = ? WHERE receipt = ?", own, later)
    with fails("NOT_FOUND"):
        client.receipt(own)


def test_entry_that_is_edited(site, runs):
    _, client, own, _ = runs
    site.sql("UPDATE log SET entry = entry || ' ' WHERE receipt = ?", own)
    with fails("DATA_CORRUPT"):
        client.receipt(own)
