"""One self-contained page for a compliance officer. Every value is escaped, in `_text` alone."""

import html
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from strongroom_attestation.receipt import findings
from strongroom_attestation.receipt.documents import Trust
from strongroom_attestation.receipt.verify import Verified

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1b1f24; max-width: 60rem; margin: 2rem auto;
       padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere }
h2 { font-size: 1.1rem; margin: 1.8rem 0 .4rem; break-after: avoid }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3rem .8rem .3rem 0;
         border-bottom: 1px solid #d4d8dd }
td { overflow-wrap: anywhere; min-width: 6rem }
th { white-space: nowrap } tr { break-inside: avoid }
.whole { white-space: nowrap; font-size: .85em }
.good, .bad, .simulated { padding: .7rem 1rem; border: 2px solid; font-weight: 600 }
.good { color: #11602b } .bad { color: #a3161b } .simulated { color: #7a4b00 }
footer { margin-top: 2rem; font-size: .85rem; color: #4d555e; overflow-wrap: anywhere }
@media print { body { margin: 0; font-size: 10pt; max-width: none } }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_ACCESS = "run.released", "key.released", "dataset.read", "run.read", "pseudonyms.revealed"
COLUMNS = ("time", "id", "caller", "agent", "outcome", "reason", "what_left")


def of_a_receipt(found: Verified, trust: Trust) -> str:
    said = findings.facts(found)
    left = said.pop("what_left")
    verdict = f"This receipt is valid. The outcome: {found.outcome}. What left: {left}."
    steps = [{"check": name, "found": finding} for name, finding in found.steps]
    return _page(
        f"Receipt {said.pop('id')}",
        trust,
        _verdict(verdict, good=True, simulated=found.simulated),
        _section("Who, what and where", _pairs(said)),
        _section("Timeline", _table(findings.timeline(found))),
        _section("Exceptions relied on", _table(found.exceptions)),
        _section("What was proved", _table(steps)),
        _sealed([found]),
        _limits(findings.brokers_word(found), findings.not_decided_again(found)),
    )


def of_a_dataset(
    name: str,
    period: str,
    valid: Sequence[Verified],
    invalid: Mapping[str, str],
    unfinished: Sequence[str],
    trust: Trust,
) -> str:
    said = [findings.facts(receipt) for receipt in valid]
    counts = ", ".join(
        f"{n} {outcome}" for outcome, n in Counter(receipt.outcome for receipt in valid).items()
    )
    verdict = f"All {len(valid)} receipts are valid: {counts}."
    if not valid:
        verdict = "No use of the dataset ended in this period."
    if invalid:
        verdict = f"{len(invalid)} of {len(valid) + len(invalid)} receipts are NOT valid."
    if unfinished:
        verdict += f" {len(unfinished)} more had not ended, and may have used the dataset."
    uses = Counter(
        (facts["caller"], _means(found, facts), facts["mrenclave"])
        for found, facts in zip(valid, said, strict=True)
        if found.logged.every(*_ACCESS)
    )
    users = [
        dict(zip(("caller", "through", "mrenclave"), use, strict=True), times=n)
        for use, n in uses.items()
    ]
    exceptions = Counter(
        tuple(exception.items()) for receipt in valid for exception in receipt.exceptions
    )
    failures = [{"id": key, "problem": problem} for key, problem in invalid.items()]
    closed = [
        f"{receipt.logged.id}: {reason}"
        for receipt in valid
        for reason in findings.not_decided_again(receipt)
    ]
    words = [*map(findings.brokers_word, valid)] or [[findings.UNWITNESSED, *findings.WORD]]
    word = dict.fromkeys(chain(*words))
    return _page(
        f"Use of {name}, {period}",
        trust,
        _verdict(verdict, good=not invalid, simulated=bool(trust.simulated_root)),
        _section("Receipts that are not valid", _table(failures)) * bool(invalid),
        _section("Runs that had not ended", _list(unfinished)) * bool(unfinished),
        _section("Who had access, with what code", _table(users)),
        _section(
            "Exceptions relied on",
            _table([dict(exception, times=n) for exception, n in exceptions.items()]),
        ),
        _section("Timeline", _table([{key: line[key] for key in COLUMNS} for line in said])),
        _sealed(valid),
        _limits([*word, "that this list is complete (an audit bundle can prove it)"], closed),
    )


def _sealed(receipts: Sequence[Verified]) -> str:
    """Each release that gave them out, as of its last. Nothing, unless they are all sealed."""
    brokers = {receipt.sealed.measurement: receipt.sealed for receipt in receipts if receipt.sealed}
    if not brokers or not all(receipt.sealed for receipt in receipts):
        return ""
    facts = "".join(_pairs(findings.broker_facts(broker)) for broker in brokers.values())
    advice = _list(findings.sealed_advice(any(receipt.simulated for receipt in receipts)))
    word = _section("Taken on the stewards' word", _list(findings.STEWARDS_WORD))
    return _section("The sealed broker", facts + advice) + word


def _means(found: Verified, facts: Mapping[str, Any]) -> str:
    if found.logged.find("dataset.read"):
        return "a download, in the clear"
    if found.logged.find("pseudonyms.revealed"):
        return "the values of the tokens in a result"
    if read := found.logged.find("run.read"):
        return f"a run's stored {read['part']}"
    return str(facts["agent"])


def _page(title: str, trust: Trust, *parts: str) -> str:
    made = f"Made {datetime.now(UTC):%Y-%m-%d %H:%M} UTC, using the trust file {trust.fingerprint}."
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<meta name="viewport" content="width=device-width">'
        f"<title>{_text(title)}</title><style>{_STYLE}</style>\n<h1>{_text(title)}</h1>\n"
        f"{''.join(parts)}<footer>{made} This page is a summary, and can be edited. The receipts "
        f"are the proof: check them with <code>strongroom verify</code>.</footer></html>\n"
    )


def _verdict(text: str, *, good: bool, simulated: bool) -> str:
    warning = '<p class="simulated">SIMULATED: no hardware protected the data.</p>\n' * simulated
    return f'{warning}<p class="{"good" if good else "bad"}">{_text(text)}</p>\n'


def _limits(word: Sequence[str], closed: Sequence[str]) -> str:
    return _section(
        "Taken on the broker's word", f"{_list(word)}<p>{findings.WORKERS_WORD}</p>"
    ) + (_section("Not decided again", _list(closed)) * bool(closed))


def _section(title: str, body: str) -> str:
    return f"<h2>{_text(title)}</h2>\n{body}\n"


def _list(items: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{_text(item)}</li>' for item in items)}</ul>"


def _pairs(fields: Mapping[str, Any]) -> str:
    rows = (
        f"<tr><th>{_label(key)}</th><td>{_text(value)}</td></tr>"
        for key, value in fields.items()
        if value
    )
    return f"<table>{''.join(rows)}</table>"


def _table(rows: Sequence[Mapping[str, Any]]) -> str:
    if not rows:
        return "<p>None.</p>"
    head = "".join(f"<th>{_label(key)}</th>" for key in rows[0])
    cells = ("".join(_cell(*pair) for pair in row.items()) for row in rows)
    body = "".join(f"<tr>{row}</tr>" for row in cells)
    return f"<table><thead><tr>{head}</tr></thead>{body}</table>"


def _cell(key: str, value: object) -> str:
    opening = '<td class="whole">' if key in ("time", "id") or str(value).isupper() else "<td>"
    return f"{opening}{_text(value)}</td>"


def _label(key: str) -> str:
    special = {
        "mrenclave": "Code (MRENCLAVE)",
        "tcb_status": "Patch status",
        "advisory_ids": "Advisories",
    }
    return _text(special.get(key) or key.replace("_", " ").capitalize())


def _text(value: object) -> str:
    text = ", ".join(value) if isinstance(value, list) else str(value)
    return html.escape(
        "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    )
