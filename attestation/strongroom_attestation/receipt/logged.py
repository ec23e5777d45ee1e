"""The first half of verifying a receipt: that it is one whole story, which the broker logged."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from strongroom_attestation.log import merkle, replay
from strongroom_attestation.log.activity import CHILDREN, EARLIER, Activity
from strongroom_attestation.log.checkpoint import Checkpoint, LogKey
from strongroom_attestation.log.replay import Entry
from strongroom_attestation.receipt.documents import from_base64, invalid, read_document, shaped
from strongroom_attestation.receipt.story import STORIES, citations, of_refusals_alone


@dataclass(frozen=True)
class Logged:
    """Made by `read_receipt` alone. The broker said all this; it may not be true."""

    id: str
    entries: list[Entry]
    cited: Mapping[str, str]
    checkpoint: Checkpoint
    withheld: frozenset[str]  # the policies and mandates that it gives only by their SHA-256
    # What other runs let out. None if there are no such runs, or the broker logged no sum.
    earlier: Activity | None
    children: Activity | None
    sealed: Mapping[str, Any] | None  # a sealed broker's section, which is not verified here

    @property
    def session(self) -> str:
        return str(self.entries[0].get("session", ""))

    @property
    def own(self) -> Activity:
        return Activity.of_one_run(self.id, self.entries)

    @cached_property
    def joins(self) -> list[Entry]:
        """Each decision looks at these, and a run can have thousands of decisions."""
        return self.every("run.joined")

    def every(self, *kinds: str) -> list[Entry]:
        return [entry for entry in self.entries if entry["kind"] in kinds]

    def find(self, kind: str) -> Entry | None:
        return next((entry for entry in self.entries if entry["kind"] == kind), None)


def read_receipt(data: bytes, key: LogKey) -> Logged:
    shape = {"id": str, "checkpoint": str, "entries": list, "cited": dict}
    withholding = shape | {"withheld": list}
    given = read_document(data, "receipt", shape, withholding, withholding | {"sealed": dict})
    checkpoint = key.open(given["checkpoint"])
    if checkpoint.note != given["checkpoint"]:
        raise invalid("The receipt's checkpoint has extra text added to it.")

    entries: list[Entry] = []
    for item in given["entries"]:
        shaped(item, {"index": int, "entry": str, "proof": list}, "Each entry")
        try:
            proof, text = [from_base64(node) for node in item["proof"]], item["entry"].encode()
        except (ValueError, TypeError):
            raise invalid(f"Entry {item['index']} or its proof is malformed.") from None
        leaf = merkle.leaf_hash(text)
        merkle.verify_inclusion(leaf, item["index"], checkpoint.size, proof, checkpoint.root)
        entry = json.loads(text)
        place = replay.FORMAT, item["index"], given["id"], entries[-1]["index"] if entries else None
        if tuple(map(entry.get, ("format", "index", "receipt", "after"))) != place:
            raise invalid(f"Entry {item['index']} is not the next entry of this receipt.")
        entries.append(entry)
    if not STORIES.fullmatch(" ".join(entry["kind"] for entry in entries)):
        raise invalid("The receipt's entries are not a complete sequence from start to end.")

    texts = {name: text for name, text in given["cited"].items() if isinstance(text, str)}
    digests = {
        hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest(): text
        for text in texts.values()
    }
    withheld = _withheld(given, entries)
    if digests != given["cited"] or digests.keys() != citations(entries) - withheld:
        raise invalid("The policies, schema and collateral are not those that the entries cite.")
    earlier, children = (
        Activity.read(entry[name]) if name in entry else None
        for entry, name in ((entries[0], EARLIER), (entries[-1], CHILDREN))
    )
    sealed = given.get("sealed")
    return Logged(given["id"], entries, texts, checkpoint, withheld, earlier, children, sealed)


def _withheld(receipt: Mapping[str, Any], entries: list[Entry]) -> frozenset[str]:
    if not (listed := receipt.get("withheld")) and receipt["format"] != 2:
        return frozenset()
    if not listed or listed != sorted(of_refusals_alone(entries).keys() & listed):
        raise invalid(
            "A receipt may withhold only policies that are cited by a refusal and by nothing else."
        )
    return frozenset(listed)
