"""Limits and forms of input. Clients check early to fail fast; the broker's check is the guard."""

import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Set

from strongroom_proto.errors import Code, StrongroomError, quoted

MAX_TASK = 1 << 20
MAX_TASK_DEPTH = 100
MAX_POLICY = 1 << 20
MAX_SECRET = 64 << 10
MAX_AGENT = 8 << 30  # as it is uploaded, with its wheels
MAX_UPLOADED_FILES = 50_000  # of an agent. A wheel counts as one
MAX_INSTALLED_FILES = 200_000  # that an agent's wheels unpack to
MAX_BASE = 2 << 30  # unpacked
MAX_BUNDLED_FILE = 2 << 30  # of an image in an audit bundle, which is read whole
MAX_FILES = 100_000  # in a version of a dataset
MAX_FILES_AT_ONCE = 10_000  # that one transaction records
MAX_PARTS = 1000  # in one message of an upload
MAX_DATASET = 1 << 40
MAX_SEALED = MAX_DATASET + (1 << 30)  # with age's headers and tags
MAX_SEGMENTS = 120_000  # age files in a version of a dataset
MAX_REPLACED = 500_000  # segments, in a version and all that it was appended to
MAX_REPLACING = 1000  # paths that one append names to replace
MAX_INPUTS = 16
MAX_OUTPUTS = 8
MAX_OUTPUT_FILES = 1000  # of one run
MAX_PATH = 512
MAX_REQUEST = 4 << 20
MAX_RESPONSE = 20 << 20
PIECE = 1 << 20  # how much a streamed message carries

_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,62}")
_UNSAFE_IN_PATH = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\\\\]")
_BRACKET_OR_STRING = re.compile(r'[\[\]{}]|"(?:[^"\\]|\\.)*+"?', re.DOTALL)


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def check_name(name: str, what: str) -> str:
    if not is_name(name):
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            f"{quoted(name)} is not a valid {what} name.",
            "Use up to 63 lower-case letters, digits, '.', '_' and '-', starting with a letter "
            "or a digit.",
        )
    return name


def check_path(path: str) -> str:
    """A path within an agent or a dataset: relative, normal, and the same on every system."""
    if (
        _UNSAFE_IN_PATH.search(path)
        or len(path.encode()) > MAX_PATH
        or any(part in ("", ".", "..") or len(part.encode()) > 255 for part in path.split("/"))
    ):
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            f"{quoted(path)} is not a valid file path.",
            f"Use a relative UTF-8 path of at most {MAX_PATH} bytes, without '..', backslashes "
            "or control characters.",
        )
    return path


def check_tree(paths: Set[str]) -> None:
    """The paths can all exist at once."""
    for path in paths:
        folder = path
        while folder := folder.rpartition("/")[0]:
            if folder in paths:
                message = f"{quoted(folder)} is both a file and a folder."
                raise StrongroomError(Code.INVALID_ARGUMENT, message, "Rename one of them.")


def check_installed(packages: Mapping[str, str]) -> None:
    """`packages` maps each path that an agent's wheels install to the name of its package."""
    hint = "Remove the dependencies that the agent does not need."
    _check_total(Counter(packages.values()), MAX_INSTALLED_FILES, "files", "packages", hint)
    check_tree(packages.keys())


def check_upload(sizes: Mapping[str, int]) -> None:
    """`sizes` maps each path of an agent's upload to the size of the file."""
    files, size = Counter[str](), Counter[str]()
    for path in sizes:
        files[part := _part_of(path)] += 1
        size[part] += sizes[path]
    hint = "List what the agent does not need in .gitignore, or remove it from the dependencies."
    _check_total(files, MAX_UPLOADED_FILES, "files of its own", "parts", hint)
    _check_total(size, MAX_AGENT, "bytes", "parts", hint)
    check_tree(sizes.keys())


def _part_of(path: str) -> str:
    """The wheel or local package that a path belongs to, or else its top folder or file."""
    from strongroom_proto.target import LOCAL, WHEELS  # it is slow to import for every command

    top, slash, rest = path.partition("/")
    return rest.partition("/")[0] if top + slash in (WHEELS, LOCAL) else top + slash


def _check_total(parts: Counter[str], limit: int, unit: str, kind: str, hint: str) -> None:
    if parts.total() > limit:
        named = ", ".join(f"{quoted(name)} ({amount:,})" for name, amount in parts.most_common(5))
        message = (
            f"The agent has {parts.total():,} {unit}, and the limit is {limit:,}. "
            f"The largest {kind} are {named}."
        )
        raise StrongroomError(Code.TOO_LARGE, message, hint)


def check_at_most(size: int, limit: int, what: str, unit: str = " bytes") -> None:
    if size > limit:
        raise StrongroomError(Code.TOO_LARGE, f"{what} is over the limit of {limit:,}{unit}.")


def check_task(task: str) -> None:
    """Messages give a position and never the text: a task is as secret as the data."""
    check_at_most(len(task.encode(errors="replace")), MAX_TASK, "The task")
    depth = 0
    for token in _BRACKET_OR_STRING.finditer(task):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        check_at_most(depth, MAX_TASK_DEPTH, "The task's nesting", " levels")
    try:
        task.encode()
        json.loads(task, parse_constant=_finite, parse_float=_finite, object_pairs_hook=_unique)
    except ValueError as error:
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            f"The task is not valid JSON: {error}.",
            """Write it like '{"over": 500}', or put it in a file and pass --task @FILE.""",
        ) from None


def _finite(number: str) -> None:
    if not math.isfinite(float(number)):
        raise ValueError("a number is infinite or NaN")


def _unique(pairs: list[tuple[str, object]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
