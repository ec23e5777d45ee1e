"""Whether a genuine quote is acceptable, for those who have expectations and no Cedar policy."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from strongroom_attestation.dcap.pck import Platform
from strongroom_attestation.dcap.quote import Report, TdReport
from strongroom_attestation.dcap.tcb import TcbStatus
from strongroom_attestation.dcap.verify import VerifiedQuote
from strongroom_proto.errors import Code, StrongroomError, quoted

ACCEPTABLE = [status for status in TcbStatus if status != TcbStatus.REVOKED]

_WORDS = ("tee", "debug", "pck_ca")
_INTELS_NAMES = {"product_id": "isv_prod_id", "svn": "isv_svn"}


class Unacceptable(StrongroomError):
    passed: Mapping[str, str]


@dataclass(frozen=True)
class Expectations:
    """The default is an up-to-date machine, and no debug enclave."""

    statuses: Collection[str] = ()  # or "any"
    advisories: Collection[str] = ()
    allow_debug: bool = False
    min_evaluation_number: int = 0
    min_svn: int | None = None
    machines: Collection[str] = ()
    equal: Mapping[str, str] = field(default_factory=dict)  # by the names of `claims`

    def __post_init__(self) -> None:
        for status in self.statuses:
            if status.lower() not in ("any", *map(str.lower, ACCEPTABLE)):
                message = f"{quoted(status)} is not a status that can be accepted."
                hint = f"Use any, or some of {', '.join(ACCEPTABLE)}."
                raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
        machines = [("machine", machine) for machine in self.machines]
        for name, value in [*self.equal.items(), *machines]:
            if name not in _WORDS and not re.fullmatch("[0-9a-f]+", _plain(value)):
                message = f"The expected {quoted(name)} is not hexadecimal: {quoted(value)}."
                raise StrongroomError(Code.INVALID_ARGUMENT, message)


def claims(version: int, report: Report | TdReport, platform: Platform | None) -> dict[str, Any]:
    """What a quote says, ready for JSON."""
    said: dict[str, Any] = {"tee": report.tee, "quote_version": version}
    for name in (member.name for member in fields(report)):
        if (value := getattr(report, name)) != b"":
            said[_INTELS_NAMES.get(name, name)] = value.hex() if isinstance(value, bytes) else value
    said["debug"] = report.debug
    if platform:
        fmspc = platform.fmspc.hex().upper()
        said |= {"fmspc": fmspc, "pck_ca": platform.ca, "machine": platform.ppid.hex()}
    return said


def appraise(quote: VerifiedQuote, wanted: Expectations) -> dict[str, str]:
    """Each point that was checked, with how it passed. Raises at the first that does not."""
    passed: dict[str, str] = {}
    try:
        for point, how in _points(quote, wanted):
            passed[point] = how
    except Unacceptable as refusal:
        refusal.passed = passed
        refusal.details |= {"tcb_status": quote.tcb.status, "advisory_ids": quote.tcb.advisories}
        raise
    return passed


def _points(quote: VerifiedQuote, wanted: Expectations) -> Iterator[tuple[str, str]]:
    said, tcb = claims(quote.version, quote.report, quote.platform), quote.tcb

    status = tcb.status + f" ({', '.join(tcb.advisories)})" * bool(tcb.advisories)
    accepted = {status.lower() for status in (TcbStatus.UP_TO_DATE, *wanted.statuses)}
    named = {advisory.upper() for advisory in wanted.advisories}
    excused = tcb.explained and named.issuperset(tcb.advisories)
    if accepted.isdisjoint(("any", tcb.status.lower())) and not excused:
        message = f"The machine's TCB status is {status}, which is not accepted."
        hint = f"Update the machine, or accept the risk: --accept-tcb {tcb.status}"
        raise _refusal("TCB status", message, hint)
    yield "TCB status", status

    # The other bits of a TD's first byte open it to its host's profiling.
    profiled = isinstance(quote.report, TdReport) and quote.report.td_attributes[0]
    exposed = quote.report.debug or profiled
    if exposed and not wanted.allow_debug:
        message = "The enclave is in debug or profiling mode, so its host can read its memory."
        hint = "Use a production build, or accept the risk: --allow-debug"
        raise _refusal("debug", message, hint)
    yield "debug", "on, and allowed" if exposed else "off"

    for what, actual, floor in (
        ("TCB evaluation number", quote.evaluation_number, wanted.min_evaluation_number or None),
        ("SVN", said.get("isv_svn"), wanted.min_svn),
    ):
        if floor is not None:
            if actual is None or actual < floor:
                raise _refusal(what, f"The {what} should be at least {floor}, but it is {actual}.")
            yield what, f"{actual} is at least {floor}"

    if wanted.machines:
        if said["machine"] not in map(_plain, wanted.machines):
            message = f"The machine {said['machine']} is not one of those expected."
            raise _refusal("machine", message)
        yield "machine", "is one of those expected"

    for name, given in wanted.equal.items():
        # Report data is most often a 32-byte hash, then zeros.
        value = _plain(given).ljust(128 * (name == "report_data"), "0")
        if name not in said:
            raise _refusal(name, f"This {said['tee'].upper()} quote has no {quoted(name)}.")
        if name not in _WORDS and isinstance(said[name], str) and len(value) != len(said[name]):
            message = (
                f"The expected {name} has {len(value)} digits, but it must have {len(said[name])}."
            )
            raise StrongroomError(Code.INVALID_ARGUMENT, message)
        if value != str(said[name]).lower():
            message = f"The {name} should be {quoted(value)}, but the quote says {said[name]}."
            raise _refusal(name, message)
        yield name, "is as expected"


def _plain(value: str) -> str:
    return value.strip().lower().removeprefix("0x")


def _refusal(
    point: str,
    message: str,
    hint: str = "The quote is genuine, but it does not match the values that you required.",
) -> Unacceptable:
    refusal = Unacceptable(Code.ATTESTATION_REFUSED, message, hint)
    refusal.details["check"] = point
    return refusal
