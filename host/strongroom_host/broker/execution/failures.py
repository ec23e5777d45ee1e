"""Checks an enclave's claim of which exception ended a run, and where.

The agent has seen data and can claim anything. What passes is a choice among Python's built-in
exceptions and the lines of the agent's measured source, and never a word of its own.
"""

import builtins
from collections.abc import Callable, Mapping
from functools import lru_cache

from strongroom_host.blobs import Blobs
from strongroom_host.broker.core.runs.release import Failure
from strongroom_host.image.manifest import Manifest

EXCEPTIONS = frozenset(
    value.__name__
    for value in vars(builtins).values()
    if isinstance(value, type) and issubclass(value, BaseException)
)


def check(claim: object, source: Mapping[str, str], read: Callable[[str], bytes]) -> Failure | None:
    """Keeps as much of the claim as holds. `source` maps the agent's own paths to digests."""
    match claim:
        case {"exception": str(exception), "file": str(file), "line": line} if (
            exception in EXCEPTIONS
        ):
            is_own = file.endswith(".py") and file in source
            # bytes.splitlines ends a line exactly where Python's compiler does.
            if is_own and type(line) is int and 1 <= line <= len(read(source[file]).splitlines()):
                return Failure(exception, file, line)
            return Failure(exception)
    return None


def check_against_image(claim: object, image: str, images: Blobs) -> Failure | None:
    """This may wait for a bucket, so no transaction can call it."""
    return check(claim, _source_of(image, images), images.read)


@lru_cache(16)
def _source_of(image: str, images: Blobs) -> Mapping[str, str]:
    return Manifest(images.read(image), images.read).source
