"""Reviews and proposals as a person reads them.

Other people's text is set behind a margin, with nothing left invisible. The terms and the digest
come last, so that they are what stays on the screen.
"""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from strongroom._broker.connection import Connection
from strongroom._images.examiner import Difference, Examiner
from strongroom._images.manifests import before_and_after, kind_of
from strongroom._policy import grants
from strongroom._policy.reviews import Proposed, Review, policy_diff
from strongroom_cli import output
from strongroom_proto.text import lines_of, visible
from strongroom_proto.v1.policy_pb2 import Grant

Shown = tuple[dict[str, Any], str]  # for --json, and for a terminal

_WIDTH = 120  # a longer line is folded here, where it keeps the margin
_USES = "inputs", "ancestors", "outputs", "downloads"


class Reader:
    def __init__(self, broker: Connection) -> None:
        self._examiner = Examiner(broker)

    def review(self, review: Review) -> Shown:
        reviewed = review.fields
        found, cautions = self._examiner.examine(
            reviewed, "`strongroom agent export` saves its source."
        )
        lines = [f"== {reviewed['request']} for {reviewed['dataset']['name']} =="]
        lines += _difference(found) if found else ()
        facts = {
            "request": reviewed["request"],
            "dataset": _named(reviewed["dataset"]),
            "asked by": _named(reviewed["asker"]),
            "caller": _named(reviewed["caller"]),
            "approvers": [*map(_named, reviewed["approvers"])],
            "agent": _version(reviewed["version"]),
            "compared with": found
            and (_version(reviewed["since"]) or "nothing: no version is granted"),
            "change": found and _extent(found, reviewed["base_only"]),
            "may": reviewed["actions"],
        }
        facts |= {f"job's {use}": reviewed.get("job", {}).get(use) for use in _USES}
        lines += ["", "Cedar:", *margin(reviewed["cedar"]), "", output.details(facts)]
        for grant in reviewed.get("grants", ()):
            words = {name: grant[name] for name in ("permits", "limits", "unlimited")}
            summary = grants.summary(Grant(**words))
            lines += ["", output.details({"grant": grant["id"], **summary})]
        lines += [f"\nDestinations:{'' if reviewed['destinations'] else ' none'}"]
        lines += [
            f"  {visible(_destination(destination))}" for destination in reviewed["destinations"]
        ]
        lines += [f"Caution: {visible(caution)}" for caution in cautions]
        lines += [f"Digest: {review.digest}"]
        more = {"difference": found and asdict(found), "cautions": cautions}
        return reviewed | more | {"digest": review.digest}, "\n".join(lines)

    def proposal(self, proposed: Proposed) -> Shown:
        reviews = [self.review(review) for review in proposed.reviews]
        fields, text = proposal(proposed)
        return (
            fields | {"reviews": [text for text, _ in reviews]},
            "\n\n".join([*(cautions for _, cautions in reviews), text]),
        )


def proposal(proposed: Proposed) -> Shown:
    motion, given = proposed.motion, proposed.given
    old, new, labels = motion.replaces, motion.result, dict(sorted(given.labels.items()))
    diff = policy_diff(proposed)
    lines = [f"== {motion.proposal} for {motion.dataset_name} =="]
    lines += margin(diff) if diff else ["The policy's lines stay as they are."]
    lines += [f"  {name} is {visible(label)}" for name, label in labels.items() if name in diff]
    names = labels | {owner["id"]: owner["name"] for owner in motion.detail.get("add", ())}
    facts = {
        "proposal": motion.proposal,
        "dataset": f"{motion.dataset_name} ({motion.dataset})",
        "proposed by": given.proposal.proposer,
        "change": visible(motion.summary),
        "replaces": f"version {old.version}",
        "signed by": f"{', '.join(given.proposal.signers) or 'nobody'}, of {old.quorum} needed",
    }
    if (old.owners, old.quorum) != (new.owners, new.quorum):
        for title, charter in (("owners now", old), ("owners after", new)):
            owners = (
                _named({"id": owner_id, "name": names.get(owner_id, "")})
                for owner_id in charter.owners
            )
            facts[title] = f"{charter.quorum} of {', '.join(owners)}"
    lines += ["", output.details(facts)]
    lines += [
        f"Caution: an owner can give access to the data. Ask {owner['name']} to run `strongroom "
        f"identity fingerprint`, which must print\n  {owner['certificate']}"
        for owner in motion.detail.get("add", ())
    ]
    if motion.kind == "upload":
        lines += [
            "Caution: existing grants would cover this data, and only its uploader has seen it. "
            "To list its files:",
            f"  strongroom dataset files {motion.dataset_name}@{motion.proposal}",
        ]
    fields = output.plain(given.proposal) | {"motion": asdict(motion), "digest": motion.digest}
    lines.append(f"Digest: {motion.digest}")
    return fields | {"diff": diff, "labels": labels}, "\n".join(lines)


def margin(text: str) -> Iterator[str]:
    for line in lines_of(text.removesuffix("\n")):
        line = visible(line.removesuffix("\r")).expandtabs()
        yield f"| {line[:_WIDTH]}"
        yield from (f"|> {line[at : at + _WIDTH]}" for at in range(_WIDTH, len(line), _WIDTH))


def _difference(found: Difference) -> Iterator[str]:
    for title, changes in (("Settings", found.settings), ("Packages", found.packages)):
        yield from [f"\n{title}:"] * bool(changes)
        for change in changes:
            yield from margin(visible(before_and_after(change)))
    yield from ["\nSource:"] * bool(found.source)
    for change in found.source:
        how = f"{change.name} is {kind_of(change)}, and {change.caution or 'empty'}."
        yield from margin(change.diff or how)


def _extent(found: Difference, base_only: bool) -> str:
    if base_only:
        return "BASE ONLY: the same source and wheels on another base, and no wider terms"
    counts = {"source files": found.source, "packages": found.packages}
    counts |= {"settings": found.settings, "other measured files": found.files}
    said = ", ".join(f"{name}: {len(changes)}" for name, changes in counts.items() if changes)
    return said or "none in the code, so see the terms"


def _named(thing: dict[str, str]) -> str:
    return f"{thing['name']} ({thing['id']})"


def _version(version: dict[str, Any] | None) -> str | None:
    if not version:
        return None
    label, uploader = visible(version["label"]) or "no label", version["uploader"]["name"]
    return f"{version['name']}@{version['mrenclave']} ({label}, uploaded by {uploader})"


def _destination(destination: dict[str, Any]) -> str:
    limits = (
        f"{name} {', '.join(destination[name])}"
        for name in ("methods", "paths", "tools")
        if destination[name]
    )
    said = [f"{_named(destination)} at {destination['url']}", *limits]
    if "digest" in destination:
        whose = destination["credential_owner"] or "nobody"
        said += [f"credential owner {whose}", f"digest {destination['digest']}"]
    return "; ".join(said)
