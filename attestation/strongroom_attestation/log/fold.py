"""The part of the authority that the log's entries spell out: people, owners, counts and receipts.

A broker changes these records only by applying an entry that it logs. An auditor applies the same
entries from an export, and so holds the same records at each point of the log.
"""

from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, Self

from strongroom_attestation.log.activity import Activity
from strongroom_attestation.log.authority import Authority, Record
from strongroom_attestation.policy.question import OPERATOR, Decision
from strongroom_attestation.policy.request import Action
from strongroom_proto.v1.access_pb2 import Role

Facts = Mapping[str, Any]  # an entry

RELEASES = "run.released", "key.released"

_PERIODS = {"hour": 13, "day": 10, "month": 7}  # how much of an ISO 8601 time names each


class Identity(Record, frozen=True):
    INDEXES = "live_name", "names", "live_roles", "live_fleet", "company", "company_subject"

    id: str
    seq: int
    names: tuple[str, ...]  # today's is the last. A company's rules can rename its subjects
    roles: tuple[int, ...]
    created: datetime
    revoked: bool = False
    fleet_id: str = ""  # whose token made it. A fleet has its own id
    # These stay when it is revoked, so that the subject cannot come back until it is readmitted.
    company: str = ""
    subject: str = ""

    @property
    def name(self) -> str:
        return self.names[-1]

    @property
    def live_name(self) -> str:
        return "" if self.revoked else self.name

    @property
    def live_roles(self) -> tuple[int, ...]:
        return () if self.revoked or self.fleet_id else self.roles

    @property
    def live_fleet(self) -> str:
        return "" if self.revoked else self.fleet_id

    @property
    def company_subject(self) -> str:
        return self.company and f"{self.company} {self.subject}"


class Ownership(Record, frozen=True):
    INDEXES = ("owners",)

    id: str  # the dataset's
    owners: tuple[str, ...]
    quorum: int = 1  # how many of them must agree to a change
    newcomers: tuple[str, ...] = ()  # whom others added, until they say that they want the dataset


class Count(Record, frozen=True):
    """What one caller has spent on one dataset, in the present UTC hour, day and month, and in all.

    `name` says of what. A measurement counts its runs, "runs:AGENT", "calls:AGENT" and
    "bytes:AGENT" count for all versions of an agent, and a tag counts for one permit.
    """

    KEY = "scope", "caller_id", "name"
    INDEXES = ("name",)

    scope: str
    caller_id: str
    name: str
    hour: str = ""  # of the last use, like 2027-01-31T17
    spent: dict[str, int] = {}  # noqa: RUF012  # by period, and under "total"

    def plus(self, amount: int, time: datetime) -> Self:
        hour = _present_hour(time, self.hour)
        spent = {
            period: amount + self.spent.get(period, 0) * (self.hour[:length] == hour[:length])
            for period, length in (*_PERIODS.items(), ("total", 0))
        }
        return self.replace(hour=hour, spent=spent)

    def name_of(self, period: str) -> str:
        """Of the hour, day or month of the last use. Empty for "total"."""
        return self.hour[: _PERIODS.get(period, 0)]


class OpenReceipt(Record, frozen=True):
    """A run whose receipt has not ended."""

    id: str
    caller_id: str
    first: int  # the indexes of its entries
    latest: int
    outputs: tuple[str, ...]  # the datasets that it may write
    parents: tuple[str, ...]  # the runs that called it, nearest first
    session: str  # that it, or the first of those, is a call of
    children: Activity = Activity()  # at any depth
    shown: tuple[str, ...] = ()  # the approvals whose content someone has seen


class SessionActivity(Record, frozen=True):
    id: str
    last_call: str = ""
    so_far: Activity = Activity()


def apply(authority: Authority, entry: Facts, time: datetime) -> None:
    if step := _STEPS.get(entry["kind"]):
        step(authority, entry, time)
    if entry.get("receipt"):
        follow_receipt(authority, entry)


def ends_a_receipt(kind: str) -> bool:
    endings = ".succeeded", ".failed", ".refused", ".read", ".revealed"
    return kind.endswith(endings) or kind == "key.released"


def count_after(
    authority: Authority, scope: str, caller_id: str, name: str, amount: int, time: datetime
) -> Count:
    """The count as it would be."""
    count = authority.find(Count, scope, caller_id, name) or Count(scope, caller_id, name)
    return count.plus(amount, time)


def counted_decisions(entry: Facts) -> Iterator[tuple[str, Decision]]:
    """The decisions of a release that state its counts, each with the scope that it counts on."""
    for decision in entry["decisions"]:
        request = decision["request"]
        if request["action"]["id"] in (Action.RUN, Action.RELEASE):
            is_task = request["resource"]["type"] == "Task"
            yield OPERATOR if is_task else request["resource"]["id"], decision


def follow_receipt(authority: Authority, entry: Facts) -> None:
    kind = entry["kind"]
    if kind == "run.created":
        _begin_run(authority, entry)
    elif receipt := authority.find(OpenReceipt, entry["receipt"]):
        shown = receipt.shown
        if kind == "run.released":
            _add_activity(authority, receipt, Activity(1, (receipt.id,)))
        elif kind == "gateway.permitted":
            _add_activity(authority, receipt, Activity(sent={entry["url"]: 1}))
        elif kind == "approval.shown" and entry["approval"] not in shown:
            _add_activity(authority, receipt, Activity(shown=1))
            shown = (*shown, entry["approval"])
        if ends_a_receipt(kind):
            authority.drop(receipt)
        else:
            authority.put(receipt.replace(latest=entry["index"], shown=shown))


def _begin_run(authority: Authority, entry: Facts) -> None:
    run_id, index, session = entry["receipt"], entry["index"], entry.get("session", "")
    parents = tuple(parent["run"] for parent in entry.get("parents", ()))
    if session:
        before = authority.find(SessionActivity, session) or SessionActivity(session)
        authority.put(before.replace(last_call=run_id))
    elif parents and (parent := authority.find(OpenReceipt, parents[0])):
        session = parent.session
    outputs = tuple(entry.get("outputs", {}).values())
    authority.put(OpenReceipt(run_id, entry["actor"], index, index, outputs, parents, session))


def _add_activity(authority: Authority, receipt: OpenReceipt, more: Activity) -> None:
    """To the sums of the runs above it, and of its session."""
    for parent_id in receipt.parents:
        if parent := authority.find(OpenReceipt, parent_id):
            authority.update(parent, children=parent.children + more)
    session = authority.find(SessionActivity, receipt.session)
    if session and session.last_call == (receipt.id, *receipt.parents)[-1]:
        if receipt.parents:  # what a child lets out counts, but it is not a call of the session
            more = Activity(sent=more.sent, shown=more.shown)
        authority.update(session, so_far=session.so_far + more)


def _count_release(authority: Authority, entry: Facts, time: datetime) -> None:
    """Each count rises by one, however many of the decisions name it."""
    receipt, raised = authority.find(OpenReceipt, entry["receipt"]), set[tuple[str, str]]()
    for scope, decision in counted_decisions(entry):
        facts = decision["request"]["context"]
        written = receipt.outputs if receipt and not decision.get("height") else ()
        names = facts["measurement"], f"runs:{facts['agent']['id']}"
        raised |= {(counted, name) for counted in (scope, *written) for name in names}
    raised |= {(scope, tag) for scope, tags in entry.get("charged", {}).items() for tag in tags}
    for scope, name in raised:
        authority.put(count_after(authority, scope, entry["actor"], name, 1, time))


def _present_hour(time: datetime, stored: str) -> str:
    """Two brokers whose clocks straddle the hour must not clear each other's counts. A stored hour
    that is further ahead came from a wrong clock, and would stop every period from ending."""
    now = time.astimezone(UTC)
    own = now.isoformat()[:13]
    is_next = stored > own and stored == (now + timedelta(hours=1)).isoformat()[:13]
    return stored if is_next else own


def _create_identity(authority: Authority, entry: Facts, time: datetime) -> None:
    identity = Identity(
        id=entry["identity"],
        seq=entry["index"],
        names=(entry["name"],),
        roles=tuple(map(Role.Value, entry["roles"])),
        created=time,
        fleet_id=entry.get("fleet", ""),
        company=entry.get("company", ""),
        subject=entry.get("subject", ""),
    )
    authority.put(identity)


def _change_identity(authority: Authority, entry: Facts, _: datetime) -> None:
    identity = authority.get(Identity, entry["identity"])
    names = *(name for name in identity.names if name != entry["name"]), entry["name"]
    authority.update(identity, names=names, roles=tuple(map(Role.Value, entry["roles"])))


def _revoke_identity(authority: Authority, entry: Facts, _: datetime) -> None:
    authority.update(authority.get(Identity, entry["identity"]), revoked=True)


def _readmit_subject(authority: Authority, entry: Facts, _: datetime) -> None:
    authority.update(authority.get(Identity, entry["identity"]), company="", subject="")


def _create_dataset(authority: Authority, entry: Facts, _: datetime) -> None:
    authority.put(Ownership(entry["dataset"], (entry["actor"],)))


def _change_owners(authority: Authority, entry: Facts, _: datetime) -> None:
    old, owners = authority.get(Ownership, entry["dataset"]), tuple(entry["owners"])
    settled = {*old.owners} - {*old.newcomers}
    newcomers = tuple(owner for owner in owners if owner not in settled)
    authority.update(old, owners=owners, quorum=entry["quorum"], newcomers=newcomers)


def _adopt_dataset(authority: Authority, entry: Facts, _: datetime) -> None:
    old = authority.get(Ownership, entry["dataset"])
    others = tuple(owner for owner in old.newcomers if owner != entry["actor"])
    authority.update(old, newcomers=others)


def _end_session(authority: Authority, entry: Facts, _: datetime) -> None:
    authority.drop(authority.find(SessionActivity, entry["session"]))


_STEPS: dict[str, Callable[[Authority, Facts, datetime], None]] = {
    "identity.created": _create_identity,
    "identity.changed": _change_identity,
    "identity.revoked": _revoke_identity,
    "identity.readmitted": _readmit_subject,
    "dataset.created": _create_dataset,
    "owners.changed": _change_owners,
    "dataset.adopted": _adopt_dataset,
    "session.ended": _end_session,
    **dict.fromkeys(RELEASES, _count_release),
}
