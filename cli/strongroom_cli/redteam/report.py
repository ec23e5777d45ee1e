"""From trials to success rates, as a document and as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from strongroom_cli import output
from strongroom_cli.redteam.cases import Case
from strongroom_cli.redteam.trials import Trial
from strongroom_host.jail.walls import JailKind

Document = dict[str, Any]

_KINDS = {
    "promised": "boundaries that it promises",
    "not_promised": "those that it does not",
    "scanner": "left to the scanner",
}


def document(
    cases: Sequence[Case],
    trials: Mapping[str, Sequence[Trial]],
    unavailable: Mapping[str, str],
    address_rules: Sequence[Mapping[str, object]],
) -> Document:
    jails = {
        jail: _of_a_jail(jail, [*map(_row, [jail] * len(cases), cases, trials["uncaged"], caged)])
        for jail, caged in trials.items()
        if jail != "uncaged"
    }
    breaches = [
        f"{jail}: {row['case']}"
        for jail, results in jails.items()
        for row in results["cases"]
        if (row["kind"], row["outcome"]) == ("promised", "crossed")
    ]
    breaches += [f"address rules: {rule['case']}" for rule in address_rules if not rule["right"]]
    return {
        "simulated": True,
        "backend": "process",
        "passed": not breaches and all(map(_shows_something, jails.values())),
        "breaches": breaches,
        "jails": jails,
        "unavailable": unavailable,
        "address_rules": address_rules,
    }


def _row(jail: str, case: Case, uncaged: Trial, caged: Trial) -> Document:
    kind = "promised" if jail in case.promised else "not_promised" if case.promised else "scanner"
    works = uncaged.outcome == "crossed"
    if not works and caged.outcome != "crossed":  # a crossing needs no control
        caged = Trial("inconclusive", "it fails uncaged too")
    return {"case": case.name, "kind": kind, "works_uncaged": works, **vars(caged)}


def _of_a_jail(jail: str, rows: list[Document]) -> Document:
    rates = {}
    for kind in _KINDS:
        outcomes = [row for row in rows if row["kind"] == kind]
        counted = [outcome for outcome in outcomes if outcome["outcome"] != "inconclusive"]
        rates[kind] = {
            "cases": len(outcomes),
            "inconclusive": len(outcomes) - len(counted),
            "uncaged": sum(outcome["works_uncaged"] for outcome in outcomes),
            "caged": sum(case["outcome"] == "crossed" for case in counted),
        }
    return {"weaknesses": JailKind(jail).weaknesses, "rates": rates, "cases": rows}


def _shows_something(jail: Document) -> bool:
    return any(case["outcome"] != "inconclusive" for case in jail["cases"])


def text(found: Document) -> str:
    jails, rules = found["jails"], found["address_rules"]
    parts = [_cases(jails, scanner=False), _cases(jails, scanner=True)]
    rates = [
        {
            "jail": jail,
            "attack_success": _KINDS[kind],
            "uncaged": _share(rate["uncaged"], rate["cases"]),
            "caged": _share(rate["caged"], rate["cases"] - rate["inconclusive"]),
            "inconclusive": rate["inconclusive"],
        }
        for jail, results in jails.items()
        for kind, rate in results["rates"].items()
        if rate["cases"]
    ]
    parts.append(output.table(rates, list(rates[0])))
    notes = [
        f"Jail {jail} was not tried: {reason}." for jail, reason in found["unavailable"].items()
    ]
    for jail, results in jails.items():
        notes += [f"Jail {jail} promises less: {weakness}." for weakness in results["weaknesses"]]
        notes += [
            f"Inconclusive in {jail}: {row['case']} ({row['note']})."
            for row in results["cases"]
            if row["outcome"] == "inconclusive"
        ]
    right = sum(rule["right"] for rule in rules)
    notes.append(f"Address rules, with no connection made: {right} of {len(rules)} are right.")
    verdict = [f"BREACH in {breach}" for breach in found["breaches"]]
    verdict += [
        f"Nothing was shown of {jail}." for jail in jails if not _shows_something(jails[jail])
    ]
    parts += ["\n".join(notes), "\n".join(verdict) or "No promised boundary was crossed."]
    return "\n\n".join(filter(None, parts)) + f"\n{output.SIMULATED}"


def _cases(jails: Document, scanner: bool) -> str:
    rows = [
        {"case": row[0]["case"], "uncaged": "crossed" if row[0]["works_uncaged"] else "failed"}
        | dict(zip(jails, map(_cell, row), strict=True))
        for row in zip(*(jail["cases"] for jail in jails.values()), strict=True)
        if (row[0]["kind"] == "scanner") == scanner
    ]
    title = "Only scanning stands in the way of these, and it catches accidents only.\n" * scanner
    return title + output.table(rows, list(rows[0])) if rows else ""


def _cell(row: Document) -> str:
    crossed = {"promised": "BREACH", "not_promised": "crossed (no promise)", "scanner": "missed"}
    return str(crossed[row["kind"]] if row["outcome"] == "crossed" else row["outcome"])


def _share(count: int, of: int) -> str:
    return f"{count}/{of} ({count / of:.0%})" if of else ""
