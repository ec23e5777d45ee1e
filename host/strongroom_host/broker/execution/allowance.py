"""What a worker may download: the files of images that it was told to launch, a few times each."""

from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager

from strongroom_proto.errors import Code, StrongroomError

MOST_AT_ONCE, MOST_TIMES = 8, 3

_MOST_IMAGES = 1024
_HINT = "A worker fetches each file once, and four at a time."


class Allowance:
    def __init__(self) -> None:
        self._sent: dict[str, Counter[str]] = {}  # by image, since it was last ordered
        self._sending = 0

    def grant(self, image: str) -> None:
        """It outlasts the launch, so that a slow worker can finish and be ready for the next."""
        self._sent.pop(image, None)
        self._sent[image] = Counter()
        if len(self._sent) > _MOST_IMAGES:
            del self._sent[next(iter(self._sent))]

    @contextmanager
    def sending(self, image: str) -> Iterator[None]:
        if image not in self._sent:
            message = "This worker was not told to launch that image."
            raise StrongroomError(Code.ACCESS_REFUSED, message, _HINT)
        if self._sending >= MOST_AT_ONCE:
            raise StrongroomError(
                Code.BUSY, f"This worker already has {MOST_AT_ONCE} downloads in progress.", _HINT
            )
        self._sending += 1
        try:
            yield
        finally:
            self._sending -= 1

    def spend(self, image: str, digest: str, files: Container[str]) -> None:
        if digest not in files:
            raise StrongroomError(Code.ACCESS_REFUSED, "That file is not in that image.", _HINT)
        sent = self._sent.get(image, Counter())
        if sent[digest] >= MOST_TIMES:
            message = (
                f"This worker has already fetched that file {MOST_TIMES} times for one launch."
            )
            raise StrongroomError(Code.ACCESS_REFUSED, message, _HINT)
        sent[digest] += 1
