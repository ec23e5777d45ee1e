"""Which entries make a whole receipt, and what they cite."""

import re
from collections.abc import Iterable, Sequence

from strongroom_attestation.log.replay import Entry

_APPROVAL = r"approval\.(requested|shown|granted|denied|lapsed) "
_ASIDE = rf"({_APPROVAL})*"
_REJECTED = r"(enclave\.rejected )*"  # a run may try several workers before its release
_AT_WORK = (
    r"run\.released (gateway\.(permitted|delegated|handled|denied|answered) |alert\.raised "
    rf"|run\.joined |pieces\.(released|withheld) |{_APPROVAL})*"
)
STORIES = re.compile(
    rf"run\.created {_ASIDE}{_REJECTED}enclave\.attested {_AT_WORK}run\.stated {_ASIDE}"
    r"(outputs\.written )?run\.succeeded"
    rf"|run\.created {_ASIDE}{_REJECTED}"
    rf"(enclave\.attested ({_AT_WORK}(run\.stated {_ASIDE})?)?)?"
    r"run\.(failed|refused)"
    r"|key\.released|key\.refused|call\.refused|run\.read|dataset\.read|pseudonyms\.revealed"
)


def is_refusal(entry: Entry) -> bool:
    return bool(entry["kind"].endswith(".refused") or entry["kind"] == "gateway.denied")


def of_refusals_alone(entries: Sequence[Entry]) -> dict[str, set[str]]:
    """The policies and mandates that let nothing out, by SHA-256, with the scopes of each."""
    needed = citations(entry for entry in entries if not is_refusal(entry))
    found: dict[str, set[str]] = {}
    for entry in filter(is_refusal, entries):
        policies = [
            (decision["scope"], decision["policy"]) for decision in entry.get("decisions", ())
        ]
        for scope, digest in (*policies, *entry.get("mandates", {}).items()):
            if digest not in needed:
                found.setdefault(digest, set()).add(scope)
    return found


def citations(entries: Iterable[Entry]) -> set[str]:
    """The SHA-256 of each text that these entries cite."""
    found = set()
    for entry in entries:
        found |= {entry[name] for name in ("collateral", "schema", "evidence") if name in entry}
        found.update(entry.get("mandates", {}).values())
        found |= {decision["policy"] for decision in entry.get("decisions", ())}
    return found
