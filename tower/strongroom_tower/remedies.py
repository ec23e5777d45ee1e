"""Errors and notices for people with no terminal: what to do, with no command and no option."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from strongroom_proto.errors import Code, StrongroomError
from strongroom_tower.visit import Page, Visit

_Arguments = ParamSpec("_Arguments")
_Outcome = TypeVar("_Outcome")

_REWORDED = {
    r"add --replace": "tick “Replace”",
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


def plain(error: StrongroomError) -> StrongroomError:
    """A sentence of the hint that only a terminal could follow is left out."""
    sentences = re.split(r"(?<=[.?]) +", reworded(error.hint))
    hint = " ".join(sentence for sentence in sentences if not _FOR_A_TERMINAL.search(sentence))
    said = StrongroomError(error.code, reworded(error.message))
    said.hint = hint or _OTHERWISE.get(error.code, "")
    return said


def plainly(
    view: Callable[Concatenate[Visit, _Arguments], _Outcome],
) -> Callable[Concatenate[Visit, _Arguments], _Outcome]:
    @wraps(view)
    def with_plain_errors(
        visit: Visit, /, *arguments: _Arguments.args, **named: _Arguments.kwargs
    ) -> _Outcome:
        try:
            with visit.broker.errors():
                return view(visit, *arguments, **named)
        except StrongroomError as error:
            raise plain(error) from None

    return with_plain_errors


def or_back_to(
    form: Callable[..., Page],
) -> Callable[[Callable[..., _Outcome]], Callable[..., _Outcome | Page]]:
    """A view that fails shows its form again, with the problem and with what was typed."""

    def decorate(view: Callable[..., _Outcome]) -> Callable[..., _Outcome | Page]:
        @wraps(view)
        def keeping_the_form(visit: Visit, **path: str) -> _Outcome | Page:
            try:
                return plainly(view)(visit, **path)
            except StrongroomError as error:
                return form(visit, **path, problem=error)

        return keeping_the_form

    return decorate
