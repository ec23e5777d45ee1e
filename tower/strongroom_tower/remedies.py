"""Errors and notices for people with no terminal: what to do, with no command and no option."""

import re
from collections.abc import Callable
from functools import wraps
from typing import TypeVar

from strongroom_proto.errors import Code, StrongroomError
from strongroom_tower.visit import Page, Visit

_Outcome = TypeVar("_Outcome")

_REWORDED = {
    r"add --replace": "tick “Replace”",
    r"grant it with --replace": "grant it again, and tick “Replace”",
    r"To have them hold: strongroom revoke .*?--grant (\S+).*": (
        r"To have them hold, revoke \1, and grant again what is still wanted of it."
    ),
    r"To limit them: strongroom revoke .*": "To limit them, revoke it and grant it again.",
    r"Correct it with `strongroom policy set`": "Have whoever wrote it correct it",
    r"permit it: strongroom destination allow (\S+)": r"allow calls to \1.",
    r": see `strongroom [^`]*`": "",
    r"check its grants again, and then run `strongroom log accept.*": (
        "whoever runs this tower must first accept the restored log."
    ),
    r"If it is lost, run .*": "Check it with whoever restored the broker.",
    r"Add --allow\.": "Tick a destination, or leave those terms empty.",
    r": --approver NAME": "",
    r"--write": "Writing new versions",
    r"The operator must permit it too, as by: .* (\S+)$": r"An admin must also allow calls to \1.",
    r"Ask .*`strongroom identity fingerprint`.*? If it is the same": (
        "Ask them again for their fingerprint. If it is the same"
    ),
    r"Ask .*`strongroom identity fingerprint`.*": (
        "Ask them, and not an admin, for the fingerprint at the foot of their own inbox."
    ),
}
_FOR_A_TERMINAL = re.compile(r"`|strongroom |(?<!\w)--\w|docs/")
_OTHERWISE = {
    Code.BROKER_UNREACHABLE: "Try again soon, or tell the operator.",
    Code.STEWARDS_MISSING: "Try again soon, or tell the operator.",
    Code.UNSUPPORTED: "Tell whoever runs this tower.",
    Code.UNCONFIRMED: "See your inbox for what waits to be reconfirmed.",
    Code.ROLE_REFUSED: "Ask an admin for that role.",
}


def reworded(text: str) -> str:
    for pattern, words in _REWORDED.items():
        text = re.sub(pattern, words, text)
    return text


def advice(hint: str) -> str:
    """A sentence that only a terminal could follow is left out."""
    return " ".join(
        sentence for sentence in _sentences(hint) if not _FOR_A_TERMINAL.search(sentence)
    )


def warning(text: str) -> str:
    """Its first sentence says what is wrong, and so is never left out."""
    fact, *rest = _sentences(text)
    return f"{fact} {advice(' '.join(rest))}".strip()


def remedy(error: StrongroomError) -> str:
    return advice(error.hint) or _OTHERWISE.get(error.code) or advice(error.code.hint)


def _sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.?]) +", reworded(text))


def or_back_to(
    form: Callable[..., Page],
) -> Callable[[Callable[..., _Outcome]], Callable[..., _Outcome | Page]]:
    """A view that fails shows its form again, with the problem and with what was typed."""

    def decorate(view: Callable[..., _Outcome]) -> Callable[..., _Outcome | Page]:
        @wraps(view)
        def keeping_the_form(visit: Visit, **path: str) -> _Outcome | Page:
            try:
                with visit.broker.errors():
                    return view(visit, **path)
            except StrongroomError as error:
                return form(visit, **path, problem=error)

        return keeping_the_form

    return decorate
