"""The code that a review is about, read from images that are checked against their measurements."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from strongroom._broker.connection import Connection
from strongroom._images.manifests import downloader, measured_image
from strongroom_attestation.policy import syntax
from strongroom_host.image.diff import Change as Change
from strongroom_host.image.diff import Difference as Difference
from strongroom_host.image.diff import compare
from strongroom_host.image.manifest import Manifest
from strongroom_proto.errors import Code, StrongroomError, quoted

_GRAVE = {
    "release": "The data itself would go to an enclave outside the jail.",
    "diagnostics": "The caller would see prints and tracebacks, which can contain data.",
    "inspect": "The caller could also read from other callers' runs.",
    "transcript": "The caller could open the tasks and calls of anyone's runs.",
    "write": "The agent could write new versions of the dataset.",
    "approve": "The approvers would see the tasks, calls or results that wait for them.",
}


class Examiner:
    """It keeps the last files that it fetched, as versions have most of theirs in common."""

    def __init__(self, broker: Connection) -> None:
        self._broker, self._fetch = broker, lru_cache(64)(downloader(broker))

    def examine(
        self, reviewed: dict[str, Any], how_to_save: str
    ) -> tuple[Difference | None, list[str]]:
        """What changed since the version last granted, and what an owner should beware of.

        `reviewed` is a review's fields. `how_to_save` is a sentence that follows each caution about
        a file that is not shown whole.
        """
        old, new = (self._reviewed(reviewed[field]) for field in ("since", "version"))
        if reviewed["base_only"] and not (old and new and old.upload == new.upload):
            message = (
                "The broker says that only the base has changed, but the source or wheels have "
                "changed too."
            )
            raise StrongroomError(Code.PROOF_INVALID, message, "Tell the operator.")
        found = compare(old, new) if new else None
        return found, [*_of_the_terms(reviewed), *_of_the_code(found, how_to_save)]

    def difference(self, old: str, new: str) -> Difference:
        """Each is NAME@MRENCLAVE. If `old` is empty, all of the source is new."""
        return compare(self._image(old) if old else None, self._image(new))

    def source_file(self, agent: str, sha256: str) -> bytes:
        if sha256 not in (image := self._image(agent)).source.values():
            raise StrongroomError(Code.NOT_FOUND, "That version has no such source file.")
        return image.read(sha256)

    def _reviewed(self, version: dict[str, Any] | None) -> Manifest | None:
        return self._image(f"{version['name']}@{version['mrenclave']}") if version else None

    def _image(self, agent: str) -> Manifest:
        return measured_image(self._broker, agent, self._fetch)[1]


def _of_the_terms(reviewed: dict[str, Any]) -> Iterator[str]:
    yield from (_GRAVE[action] for action in reviewed["actions"] if action in _GRAVE)
    yield from dict.fromkeys(_of_downloads(reviewed["cedar"]))
    yield from (f"This grant lifts limits of {lifted}." for lifted in reviewed.get("lifts", ()))
    if replaced := reviewed.get("replaces"):
        yield f"Approving this grant revokes {', '.join(replaced)}."
    if looser := reviewed.get("looser_than"):
        yield f"This grant lacks limits that another version has under {looser}."


def _of_downloads(cedar: str) -> Iterator[str]:
    for statement in syntax.parse(cedar):
        if "get" not in syntax.actions_of(statement):
            continue
        name = syntax.pinned(statement, "output_name")
        which = f"the agent's output {quoted(name)}" if name else "every output of the agent"
        if not (syntax.pinned(statement, "measurement") or syntax.pinned(statement, "signer")):
            yield "The caller could download the data, decrypted."
        elif "derived" in map(syntax.fact_named, syntax.conditions(statement)):
            yield f"The caller could download {which}, decrypted, but not this dataset itself."
        else:
            yield f"The caller could download {which}, decrypted."


def _of_the_code(found: Difference | None, how_to_save: str) -> Iterator[str]:
    if not found:
        yield (
            "This grant does not name a single version of an agent, so there is no source to show."
        )
    for change in found.source if found else ():
        if change.caution:
            yield f"{change.name!a}: {change.caution}. {how_to_save}"
        elif not all(line.isascii() for line in change.diff.split("\n") if line.startswith("+")):
            yield (
                f"{change.name!a} gains characters outside ASCII. Such characters can look like "
                "other characters."
            )
