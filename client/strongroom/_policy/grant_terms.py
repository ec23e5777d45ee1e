"""A grant's terms as people give them, and the request that is drafted from them."""

import difflib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import TypedDict, Unpack

from google.protobuf.timestamp_pb2 import Timestamp

from strongroom._arguments import INT32, listed, parse_moment, parsed, wrong_usage
from strongroom_proto.errors import quoted
from strongroom_proto.text import parse_seconds, parse_size
from strongroom_proto.v1.policy_pb2 import CreateGrantRequest

_DAY = 24 * 60 * 60
_THOUSANDS = re.compile(r"\b\d{1,3}(,\d{3})+(?!\d)")


class GrantTerms(TypedDict, total=False):
    """The keywords of `Client.grant`. Each means what that option of `strongroom grant` does.

    `passed` is `--pass`, and `machines` is `--machine`. Give a list to repeat an option.
    `result_schema` is the schema itself, and a datetime in `expires` needs a time zone.
    """

    to: str
    expires: str | date | timedelta | None
    allow: str | Sequence[str] | None
    passed: str | Sequence[str] | None
    max_runs: int | str | Sequence[int | str] | None
    max_calls: int | str | Sequence[int | str] | None
    max_bytes_out: int | str | Sequence[int | str] | None
    require_approval: str | Sequence[str] | None
    approver: str | Sequence[str] | None
    result_schema: str | Mapping[str, object] | None
    max_result: int | str | None
    version: int | None
    diagnostics: bool | None
    failures: bool | None
    tracebacks: bool
    signer: str
    min_svn: int | None
    transcripts: bool
    outputs: bool
    write: bool
    delegate: bool
    reveal: int | str | Sequence[int | str] | None
    derived: bool
    get: str
    output_name: str
    machines: str | Sequence[str] | None
    min_evaluation: int | None
    release: bool
    mrenclave: str
    product_id: int | None
    replace: bool


def draft(dataset: str, agent: str, **terms: Unpack[GrantTerms]) -> CreateGrantRequest:
    """Parses the terms, without a broker. The broker checks later that they fit together."""
    if unknown := terms.keys() - GrantTerms.__annotations__.keys():  # it may be a misspelt limit
        close = difflib.get_close_matches(min(unknown), GrantTerms.__annotations__, 1)
        hint = (
            f"Did you mean '{close[0]}'?" if close else "See GrantTerms in docs/reference/sdk.md."
        )
        raise wrong_usage(f"A grant has no term {quoted(min(unknown))}.", hint)
    if not terms.get("release") and (terms.get("mrenclave") or terms.get("product_id") is not None):
        message = "--mrenclave and --product-id go with --release."
        raise wrong_usage(message, "For an agent: --agent NAME@MRENCLAVE.")
    try:
        return _request(dataset, agent, terms)
    except (TypeError, ValueError, OverflowError) as error:
        message = f"A term of the grant has the wrong type or is out of range: {error}."
        raise wrong_usage(message, "See GrantTerms in docs/reference/sdk.md.") from None


def repeatable(dataset: str, agent: str, **terms: Unpack[GrantTerms]) -> CreateGrantRequest:
    """As `draft`, but the broker answers a repeat with the first grant.

    An expiry like 7d is a later time at each attempt. So an earlier grant still matches if it ends
    sooner, by less than a day and less than half the duration. Any later call is a renewal.
    """
    request, expires = draft(dataset, agent, **terms), terms.get("expires")
    request.unless_granted.SetInParent()
    if isinstance(expires, timedelta) or (isinstance(expires, str) and _is_duration(expires)):
        duration = request.expire_time.seconds - int(datetime.now(UTC).timestamp())
        request.unless_granted.expiry_slack_seconds = max(0, min(duration // 2, _DAY))
    return request


def _is_duration(text: str) -> bool:
    with suppress(ValueError):
        return not text.strip().isdigit() and parse_seconds(text) > 0  # digits are a date
    return False


def _request(dataset: str, agent: str, terms: GrantTerms) -> CreateGrantRequest:
    budgets = _budgets("runs", terms.get("max_runs"), _count, "--max-runs")
    budgets |= _budgets("calls", terms.get("max_calls"), _count, "--max-calls")
    budgets |= _budgets("bytes", terms.get("max_bytes_out"), parse_size, "--max-bytes-out")
    budgets |= _budgets("reveals", terms.get("reveal"), _count, "--reveal")
    schema, size = terms.get("result_schema"), terms.get("max_result")
    enclave = CreateGrantRequest.Release(
        mrenclave=terms.get("mrenclave", ""), product_id=terms.get("product_id")
    )
    return CreateGrantRequest(
        dataset=dataset,
        agent=agent,
        caller=terms.get("to", ""),
        expire_time=_expiry(terms.get("expires")),
        max_runs=budgets.pop("runs_in_total", None),
        budgets=budgets,
        destinations=listed(terms.get("allow")),
        passed=listed(terms.get("passed")),
        need_approval=listed(terms.get("require_approval")),
        approvers=listed(terms.get("approver")),
        result_schema=json.dumps(dict(schema)) if isinstance(schema, Mapping) else schema or "",
        max_result_bytes=(
            None if size in (None, "") else parsed(parse_size, str(size), "--max-result")
        ),
        version=terms.get("version"),
        diagnostics=terms.get("diagnostics"),
        failures=terms.get("failures"),
        tracebacks=terms.get("tracebacks", False),
        mrsigner=terms.get("signer", ""),
        min_svn=terms.get("min_svn"),
        machines=listed(terms.get("machines")),
        min_evaluation_number=terms.get("min_evaluation"),
        transcripts=terms.get("transcripts", False),
        outputs=terms.get("outputs", False),
        write=terms.get("write", False),
        delegate=terms.get("delegate", False),
        derived=terms.get("derived", False),
        get=terms.get("get", ""),
        output_name=terms.get("output_name", ""),
        replace=terms.get("replace", False),
        release=enclave if terms.get("release") else None,
    )


def _expiry(given: str | date | timedelta | None) -> Timestamp | None:
    if given is None or given == "":
        return None
    if isinstance(given, datetime) and given.utcoffset() is None:
        raise wrong_usage("The expiry has no time zone.", "Give one, as datetime.now(UTC) has.")
    if isinstance(given, timedelta):
        given = datetime.now(UTC) + given
    text = given.isoformat() if isinstance(given, date) else str(given)
    return Timestamp(seconds=int(parsed(parse_moment, text, "--expires").timestamp()))


def _budgets(
    what: str,
    given: str | int | Iterable[str | int] | None,
    parse: Callable[[str], int],
    option: str,
) -> dict[str, int]:
    """From AMOUNT or AMOUNT/PERIOD, to the name of the fact."""
    found, usual = {}, "total" if what in ("runs", "reveals") else "run"
    if number := _THOUSANDS.search(str(given)):
        message = f"In {option}, {number[0]} could be one number or two."
        raise wrong_usage(message, "Leave out the comma, or give the option twice.")
    for word in listed(given):
        amount, _, period = word.lower().partition("/")
        if period not in ("", "hour", "day", "month", *["run"] * (usual == "run")):
            message = f"{option} cannot be {quoted(word)}."
            raise wrong_usage(message, "The period is hour, day or month.")
        if (fact := f"{what}_in_{period or usual}") in found:
            raise wrong_usage(f"{option} is given twice for one period.")
        found[fact] = parsed(parse, amount, option)
    return found


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) > INT32:
        raise ValueError("expected a whole number, like 100 or 100/day")
    return int(text)
