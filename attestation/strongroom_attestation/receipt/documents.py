"""The files that an auditor is handed, read strictly. docs/reference/formats.md describes them."""

import hashlib
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from strongroom_attestation.dcap.pki import INTEL_ROOT
from strongroom_attestation.log.checkpoint import LogKey
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.text import decode

FORMAT = 1
MAX_RECEIPT = 128 << 20  # each of seventeen policies may be cited in three versions
# A transcript has a tool's arguments as they came, as they left, and as policy saw them. Written
# again as JSON, and then in base64, a run's 128 MiB of requests can grow to twelve times that.
MAX_DISCLOSURE = 2 << 30


def write_document(kind: str, **fields: object) -> bytes:
    document = {"type": f"strongroom-{kind}", "format": FORMAT, **fields}
    return json.dumps(document, indent=1).encode() + b"\n"


def read_document(data: bytes, kind: str, *shapes: Mapping[str, type]) -> dict[str, Any]:
    """Exactly the fields of its format, of those types. `shapes` begins with that of format 1."""
    try:
        document = json.loads(decode(data, f"The {kind} file"), object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        message = f"The {kind} file is not JSON, or is cut short: {error}."
        raise StrongroomError(
            Code.INVALID_ARGUMENT, message, "Get a complete copy of the file."
        ) from None
    if not isinstance(document, dict) or document.get("type") != f"strongroom-{kind}":
        if kind == "output":
            hint = "With --output, give the file that `dataset get --disclosure` saved."
            raise invalid("This is not the disclosure of a download.", hint)
        raise invalid(f"This is not a {kind} file.", "Check that you have not swapped two files.")
    if type(number := document.get("format")) is not int or not 1 <= number <= len(shapes):
        raise invalid(
            f"The {kind} file is in a format that this release cannot read.", "Upgrade Strongroom."
        )
    return shaped(document, {"type": str, "format": int, **shapes[number - 1]}, f"The {kind} file")


def shaped(value: object, shape: Mapping[str, type], what: str) -> dict[str, Any]:
    if not isinstance(value, dict) or {key: type(item) for key, item in value.items()} != shape:
        raise invalid(f"{what} should have exactly the fields {', '.join(shape)}.")
    return value


def to_base64(data: bytes) -> str:
    return b64encode(data).decode()


def from_base64(text: str) -> bytes:
    """Only in its one spelling. Raises ValueError or TypeError."""
    if to_base64(data := b64decode(text)) != text:
        raise ValueError("not base64")
    return data


def invalid(message: str, hint: str = "") -> StrongroomError:
    return StrongroomError(Code.PROOF_INVALID, message, hint)


@dataclass(frozen=True)
class Trust:
    """A broker's public keys. It cannot name a hardware root: any but Intel's is a simulation."""

    log_key: LogKey
    broker_key: str
    simulated_root: str  # or empty
    ca: str = ""  # its SHA-256, if a steward made the file

    @classmethod
    def read(cls, data: bytes) -> "Trust":
        fields = "log_key", "successions", "broker_key", "simulated_root"
        shapes = dict.fromkeys(fields, str), dict.fromkeys([*fields, "ca"], str)
        given = read_document(data, "trust", *shapes)
        key, root, ca = given["broker_key"], given["simulated_root"], given.get("ca", "")
        try:
            if not re.fullmatch("[0-9a-f]{64} ([0-9a-f]{64})?", f"{key} {root}"):
                raise ValueError
            if "ca" in given and not re.fullmatch("[0-9a-f]{64}", ca):
                raise ValueError
            log_key = LogKey.parse(given["log_key"], from_base64(given["successions"]))
            return cls(log_key, key, root, ca)
        except ValueError:
            raise invalid(
                "The trust file has a damaged key.", "Export the trust file again."
            ) from None

    def write(self) -> bytes:
        return write_document("trust", format=2 if self.ca else 1, **self._fields())

    @property
    def fingerprint(self) -> str:
        lines = "".join(f"{value}\n" for value in self._fields().values())
        return hashlib.sha256(lines.encode()).hexdigest()

    @property
    def roots(self) -> list[str]:
        return [INTEL_ROOT.hex(), *[self.simulated_root] * bool(self.simulated_root)]

    def require_extends(self, pinned: "Trust") -> None:
        if replace(pinned, log_key=pinned.log_key.later(self.log_key), ca=self.ca) != self:
            raise invalid("The broker's keys are not those of the trust file, or their successors.")

    def _fields(self) -> dict[str, str]:
        return {
            "log_key": str(self.log_key),
            "successions": to_base64(self.log_key.successions),
            "broker_key": self.broker_key,
            "simulated_root": self.simulated_root,
            **({"ca": self.ca} if self.ca else {}),
        }


@dataclass(frozen=True)
class Disclosure:
    """Salts, and the bytes that they commit to. A transcript has the calls, and no result."""

    run: str
    salts: Mapping[str, bytes]
    values: Mapping[str, bytes]
    calls: Mapping[int, Mapping[str, bytes]] = field(default_factory=dict)  # each one's parts
    batches: Sequence[bytes] = ()  # of the pieces that left
    rest: str = ""  # the commitment to the pieces after them, if the enclave signed

    @classmethod
    def read(cls, data: bytes) -> "Disclosure":
        shape = {"run": str, "salts": dict, "values": dict, "calls": dict}
        given = read_document(data, "disclosure", shape, shape | {"batches": list, "rest": str})
        try:
            salts, values = _decoded(given["salts"]), _decoded(given["values"])
            calls = {int(number): _decoded(call) for number, call in given["calls"].items()}
            batches = [*map(from_base64, given.get("batches", ()))]
        except (ValueError, TypeError, AttributeError):
            raise invalid("The disclosure holds something that is not base64.") from None
        others = {"transcript", *("pieces", "end") * bool(batches)}
        if not {"task"} <= values.keys() <= salts.keys() - others <= {"task", "result"}:
            raise invalid("The disclosure must contain a task, and may also contain a result.")
        if not re.fullmatch("([0-9a-f]{64})?", rest := given.get("rest", "")):
            raise invalid("The disclosure's `rest` is not a commitment.")
        return cls(given["run"], salts, values, calls, batches, rest)

    def write(self) -> bytes:
        salts, values = _encoded(self.salts), _encoded(self.values)
        calls = {number: _encoded(call) for number, call in self.calls.items()}
        fields: dict[str, object] = {
            "run": self.run,
            "salts": salts,
            "values": values,
            "calls": calls,
        }
        if self.batches:
            fields |= {"format": 2, "batches": [*map(to_base64, self.batches)], "rest": self.rest}
        return write_document("disclosure", **fields)


def _encoded(parts: Mapping[str, bytes]) -> dict[str, str]:
    return {name: to_base64(part) for name, part in parts.items()}


def _decoded(parts: Mapping[str, str]) -> dict[str, bytes]:
    return {name: from_base64(part) for name, part in parts.items()}


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(found := dict(pairs)) < len(pairs):
        raise invalid("The file has the same field twice.")
    return found
