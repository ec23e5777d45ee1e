"""What a policy can name and test, from the Cedar schema and its comments."""

import re
from collections.abc import Iterator

from scripts.manual.markdown import codes, prose, table
from strongroom_attestation.policy.evaluate import _NAMED, SCHEMA_TEXT
from strongroom_attestation.policy.request import Action

_FIELD = re.compile(r"(\w+): ([\w<>]+),")
_HEAD = "Fact", "Type", "Notes"


def actions() -> str:
    def meaning(name: str) -> str:
        found = re.search(rf"^// {name}: +(.*(?:\n//  .*)*)", SCHEMA_TEXT, re.MULTILINE)
        if not found:
            raise LookupError(f"The schema has no comment on the action {name}")
        text = prose(found[1].replace("//", "")).removesuffix(" Here too, a permit must name it.")
        return text[0].upper() + text[1:]

    rows = ((f"`{it.value}`", meaning(it.value), "Yes" * (it in _NAMED)) for it in Action)
    return table(("Action", "Means", "Must be named"), rows)


def facts() -> str:
    return table(_HEAD, _rows("Facts", set()))


def call_facts() -> str:
    return _further("CallFacts")


def reveal_facts() -> str:
    return _further("RevealFacts")


def _further(record: str) -> str:
    return table(_HEAD, _rows(record, {name for name, _ in _FIELD.findall(_body("Facts"))}))


def _body(record: str) -> str:
    return SCHEMA_TEXT.partition(f"type {record} = {{\n")[2].partition("};")[0]


def _rows(record: str, known: set[str]) -> Iterator[tuple[str, str, str]]:
    """One for each line of fields, with the comment above it."""
    for comment, line in re.findall(r"((?: *//.*\n)*)( *\w.*\n)", _body(record)):
        if fields := {name: kind for name, kind in _FIELD.findall(line) if name not in known}:
            kinds = dict.fromkeys(fields.values())
            yield codes(fields), codes(kinds), prose(comment.replace("//", ""))
