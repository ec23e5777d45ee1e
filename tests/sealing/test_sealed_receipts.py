"""What a broker that holds its own keys, and can make quotes, still cannot put in a receipt."""

import asyncio
import json
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from strongroom_attestation.log import merkle
from strongroom_attestation.log.checkpoint import LogKey
from strongroom_attestation.log.history import History
from strongroom_attestation.receipt import sealed
from strongroom_attestation.receipt.documents import Trust
from strongroom_attestation.receipt.logged import Logged
from strongroom_attestation.sealing.rounds import Cosignatures
from strongroom_attestation.sealing.statement import Statement, report_data
from strongroom_host.broker import clock
from strongroom_host.broker.operations.audit import Draft
from strongroom_host.broker.operations.receipts import Receipts
from strongroom_proto.errors import StrongroomError
from tests.sealing.parties import Parties, hardware
from tests.spoils import NOW, REPORT, World

SIGNER = Ed25519PrivateKey.generate()
BROKER_KEY = SIGNER.public_key().public_bytes_raw()
LOG_KEY = LogKey("log", BROKER_KEY)
MINUTE = timedelta(minutes=1)


def checkpoint(entries):
    tree = merkle.Tree()
    for entry in entries:
        tree.add(merkle.leaf_hash(entry.encode()))
    return LOG_KEY.open(LOG_KEY.sign(SIGNER, tree.size, tree.root()))


@dataclass
class Broker:
    """Honest by default, with three of four stewards. Its receipt is of the entries "ab"."""

    log_key: LogKey = LOG_KEY
    broker_key: bytes = BROKER_KEY
    settings: dict = field(default_factory=dict)  # what differs
    report: dict = field(default_factory=dict)
    another_vendor: bool = False
    witnessed: str = "abc"
    cosigners: dict = field(default_factory=lambda: {"a": "a", "b": "b", "c": "c"})  # name: whose
    times: tuple[datetime, ...] = (NOW,) * 4
    logged_at: datetime = NOW

    def verify(self):
        stewards, root = Parties("abcd", 3).stewards, hardware().root.hex()
        keys = [str(steward.key) for steward in stewards.values()]
        measured = {"stewards": keys, "threshold": 3, "root": root} | self.settings
        settings = json.dumps({"settings": {"sealed": measured}}).encode()
        claims = sealed.claims(self.log_key, self.broker_key, settings, NOW)
        world = World() if self.another_vendor else hardware()
        quote = world.quote(**{"report_data": report_data(claims)} | self.report)
        section = sealed.quote_fields(Statement(claims, quote, world.collateral), settings, SIGNER)

        later, stewards = checkpoint(self.witnessed), Parties("e", 1).stewards | stewards
        lines = {
            name: stewards[whose].key.cosign(stewards[whose].private_key, later, time)
            for (name, whose), time in zip(self.cosigners.items(), self.times, strict=False)
        }
        section |= sealed.cosignature_fields(
            Cosignatures(later, lines), 3, [merkle.leaf_hash(b"c")]
        )
        entries = [
            {"index": 0, "time": NOW.isoformat(), "root": root},
            {"index": 1, "time": self.logged_at.isoformat()},
        ]
        logged = Logged("run", entries, {}, checkpoint("ab"), frozenset(), None, None, section)
        return sealed.verify_section(logged, Trust(LOG_KEY, BROKER_KEY.hex(), root))


def test_honest_section_has_the_threshold_of_cosignatures_and_no_more():
    found = Broker(cosigners={name: name for name in "dcba"}, logged_at=NOW + MINUTE).verify()
    assert (found.measurement, list(found.cosigned)) == (REPORT.mrenclave.hex(), ["a", "b", "c"])


LATE = NOW + timedelta(days=1, seconds=1)
LIES = {
    "another log": {"log_key": replace(LOG_KEY, public=bytes(32))},
    "another broker key": {"broker_key": bytes(32)},
    "not bound to the claims": {"report": {"report_data": bytes(64)}},
    "debug": {"report": {"attributes": bytes([7]) + REPORT.attributes[1:]}},
    "fails the .*chain": {"another_vendor": True},
    "another root": {"settings": {"root": "00" * 32}},
    "the threshold must be 3 to 4": {"settings": {"threshold": 1}},
    "only an earlier checkpoint": {"witnessed": "a"},
    "has forked": {"witnessed": "axc"},
    "2 of the 3": {"cosigners": {"a": "a", "b": "b"}},
    "checkpoint by c": {"cosigners": {"a": "a", "b": "b", "c": "a"}},
    "'e' is not one of": {"cosigners": {"a": "a", "b": "b", "e": "e"}},
    "Entry 1 is dated after": {"logged_at": NOW + MINUTE + timedelta(seconds=1)},
    "is dated after": {"logged_at": NOW + 2 * MINUTE, "times": (LATE, LATE, NOW)},
    "more than a day older": {"times": (LATE,) * 3},
}


@pytest.mark.parametrize("said", LIES)
def test_lie_is_refused(said):
    with pytest.raises(StrongroomError, match=said) as caught:
        Broker(**LIES[said]).verify()
    assert caught.value.code.exit_code == 3


def test_cosignature_of_a_steward_whose_clock_is_slow_is_not_kept_for_receipts():
    parties = Parties("abcd", 3, liar="a")
    parties.stewards["a"].time = NOW - 2 * MINUTE
    broker = parties.start().unlock().round()
    assert sorted(broker.rounds.cosignatures.lines) == ["b", "c", "d"]


def test_log_says_which_releases_logged_some_entries():
    history = History()
    for index, measurement in ((3, "old"), (10, "old"), (20, "new")):
        history.follow({"kind": "broker.unlocked", "index": index, "measurement": measurement}, NOW)
    found = [history.releases_between(*span) for span in ((0, 2), (4, 19), (11, 21), (21, 30))]
    assert found == [[], ["old"], ["old", "new"], ["new"]]


def test_quote_is_renewed_hourly_and_outlasts_bad_collateral_for_less_than_a_day(monkeypatch):
    parties, collateral = Parties(), hardware().collateral
    broker = parties.start().unlock().round()

    async def state(claims):
        return Statement(claims, hardware().quote(report_data=report_data(claims)), collateral)

    cosigned = {"council": parties.council, "cosignatures": broker.rounds.cosignatures}
    keys = {"broker_key": BROKER_KEY, "channel_key": SIGNER}
    receipts = Receipts(
        SimpleNamespace(constants=hardware()),
        SimpleNamespace(committed=broker, **keys),
        SimpleNamespace(state=state, settings=b"{}", **cosigned),
    )

    def quoted_at(minutes):
        monkeypatch.setattr(clock, "now", lambda: NOW + minutes * MINUTE)
        section = json.loads(asyncio.run(receipts.write(Draft(1, [], {}))))["sealed"]
        return (datetime.fromisoformat(json.loads(section["claims"])["time"]) - NOW) // MINUTE

    assert [*map(quoted_at, (0, 59, 60))] == [0, 0, 60]
    collateral = World().collateral
    assert [*map(quoted_at, (120, 24 * 60))] == [60, 60]
    with pytest.raises(StrongroomError, match="CRL"):
        quoted_at(25 * 60)
    collateral = hardware().collateral
    assert quoted_at(25 * 60) == 25 * 60
