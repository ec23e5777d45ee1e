"""Which datasets bound a run, what it wrote, and how its receipt joins those of other runs."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from strongroom_attestation.log.activity import Activity
from strongroom_attestation.policy.question import Input, bound_by
from strongroom_attestation.receipt.documents import from_base64, invalid, read_document
from strongroom_attestation.receipt.logged import Logged
from strongroom_wire import statement


def binding_datasets(logged: Logged, index: int | None = None) -> list[Input]:
    """As of that entry, or else at the end."""
    first = logged.entries[0]
    given = [Input(dataset, "", number) for _, (dataset, number) in sorted(first["inputs"].items())]
    for entry in (first, *logged.joins):
        if index is None or entry["index"] <= index:
            ancestors = entry.get("ancestors", {}).items()
            given = bound_by(given, (Input(dataset, "", number) for dataset, number in ancestors))
    return given


def require_written_as_signed(logged: Logged, signed: Mapping[str, str]) -> None:
    written, asked = _written(logged), logged.entries[0].get("outputs", {})
    kept = {name: version[0] for name, version in written.items()}
    if {name: asked.get(name) for name in signed} != kept:
        raise invalid("The enclave signed for other outputs than were kept.")


def opened_output(
    logged: Logged, signed: Mapping[str, str], disclosure: bytes, digests: Mapping[str, str]
) -> str:
    """`digests` has the SHA-256 of each file by its path, which for a lone file is empty."""
    given = read_document(disclosure, "output", {"run": str, "output": str, "salt": str})
    try:
        name, salt = given["output"], from_base64(given["salt"])
    except ValueError:
        raise invalid("The disclosure's salt is not base64.") from None
    if given["run"] != logged.id or name not in _written(logged):
        raise invalid("The disclosure is of an output that this run did not write.")
    if len(salt) != 32 or statement.commit(salt, statement.canonical(digests)) != signed[name]:
        raise invalid(f"That is not the output '{name}' of this run.")
    return f"'{name}' is exactly what was given"


def relatives(logged: Logged) -> set[str]:
    """The runs that wrote its inputs, its parent and its children."""
    first = logged.entries[0]
    parents = [parent["run"] for parent in first.get("parents", ())[:1]]
    children = [entry["child"] for entry in logged.every("gateway.delegated")]
    return {*first.get("sources", {}).values(), *parents, *children}


def link(one: Logged, other: Logged) -> str:
    """How `other` is related to `one`, once each is shown to have been bound as it should be."""
    if _read_from(one, other):
        return f"{other.id} wrote what this read, and all that bound it binds this"
    if _read_from(other, one):
        return f"{other.id} read what this wrote, and all that bound this binds it"
    for parent, child, words in ((one, other, "was called by"), (other, one, "called")):
        if _called(parent, child):
            return f"{other.id} {words} this run, and the datasets of each bound the other"
    if one.session and one.session == other.session and one.id != other.id:
        first, second = sorted((one, other), key=lambda logged: logged.entries[0]["index"])
        _require_counted(second, second.earlier, first)
        when = "an earlier" if other is first else "a later"
        return f"{other.id} was {when} call of this session"
    raise invalid(f"{other.id} is not linked to {one.id}.", "See `strongroom dataset lineage`.")


def _read_from(reader: Logged, writer: Logged) -> bool:
    first, written = reader.entries[0], _written(writer).values()
    read = {name for name, version in first.get("inputs", {}).items() if version in written}
    if read != {name for name, source in first.get("sources", {}).items() if source == writer.id}:
        raise invalid(
            f"{reader.id} and {writer.id} disagree on which dataset version one wrote and the "
            "other read."
        )
    if read and first["kind"] == "dataset.read":
        _require_same_output(reader, writer)
    if read:
        _require_bound(reader, binding_datasets(reader, first["index"]), binding_datasets(writer))
    return bool(read)


def _require_same_output(download: Logged, writer: Logged) -> None:
    """Downloads that were logged before policy was told the output's name state none."""
    entry = download.entries[0]
    contexts = (decision["request"]["context"] for decision in entry["decisions"])
    for name in {context["output_name"] for context in contexts if "output_name" in context}:
        if _written(writer).get(name) not in entry["inputs"].values():
            raise invalid(f"{download.id} was decided for another output than {writer.id} wrote.")


def _called(parent: Logged, child: Logged) -> bool:
    calls = [entry for entry in parent.every("gateway.delegated") if entry["child"] == child.id]
    above, own = child.entries[0].get("parents", []), parent.entries[0]
    if not calls and [nearest["run"] for nearest in above[:1]] != [parent.id]:
        return False
    said = {"run": parent.id, "agent": own.get("agent"), "mrenclave": own.get("mrenclave")}
    same_caller = own["actor"] == child.entries[0]["actor"]
    if len(calls) != 1 or above != [said, *own.get("parents", [])] or not same_caller:
        raise invalid(f"{parent.id} and {child.id} disagree on who called whom.")
    at_first = binding_datasets(child, child.entries[0]["index"])
    _require_bound(child, at_first, binding_datasets(parent, calls[0]["index"]))
    if child.find("run.released"):
        _require_bound(parent, binding_datasets(parent), binding_datasets(child))
    _require_counted(parent, parent.children, child)
    return True


def _require_counted(run: Logged, logged_sum: Activity | None, part: Logged) -> None:
    whole = sum(filter(None, (part.children, part.earlier)), part.own)
    if logged_sum and Counter(whole.sent) - Counter(logged_sum.sent):
        raise invalid(f"{run.id} hides outside calls that {part.id} shows.")


def _require_bound(run: Logged, by: list[Input], wanted: Iterable[Input]) -> None:
    grown = bound_by(by, wanted)  # the log does not say which versions 0 stands for
    if [replace(dataset, several=()) for dataset in grown] != [
        replace(dataset, several=()) for dataset in by
    ]:
        raise invalid(f"{run.id} escaped the policy of a dataset that should have bound it.")


def _written(logged: Logged) -> dict[str, list[object]]:
    return dict((logged.find("outputs.written") or {}).get("versions", {}))
