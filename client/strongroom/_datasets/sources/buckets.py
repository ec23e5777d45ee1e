"""An S3 object, or the objects under a prefix, read with boto3's usual settings.

Each read names the ETag that was listed, and the listing is compared again before the commit. So a
version never mixes an object's old bytes with its new ones.
"""

import io
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import boto3
import urllib3
from botocore import exceptions

from strongroom._datasets.sources import origins
from strongroom._datasets.sources.origins import SAMPLE, Found, Origin
from strongroom._files import first_few
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError, quoted

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_ADDRESS = re.compile(r"s3a?://([\w.-]+)(?:/(.*))?", re.ASCII | re.DOTALL | re.IGNORECASE)
_AHEAD = 8  # small objects that are fetched while an earlier one is sealed
_CUT = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)
_SETTINGS = (
    "Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. For a store other than "
    "AWS, also set AWS_ENDPOINT_URL."
)


class _Listed(NamedTuple):
    key: str
    size: int
    etag: str


@contextmanager
def find(address: str, is_litter: Callable[[str], object]) -> Iterator[Found]:
    """`a/b` is that object if there is one, and otherwise `a/b/`, which never has `a/bc`."""
    if not (parts := _ADDRESS.fullmatch(address)):
        message = "An address in S3 is s3://BUCKET/KEY or s3://BUCKET/PREFIX/, with no credentials."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, _SETTINGS)
    with closing(_Bucket(parts[1])) as bucket:
        key = parts[2] or ""
        prefix = key if key.endswith("/") or not key else f"{key}/"
        if key != prefix and (single := _single(bucket, key)):
            files = {_path(bucket, single, key.rpartition("/")[2]): _Object(bucket, single)}
            yield Found(files, require_unchanged=partial(bucket.require_same, single))
        else:
            yield _folder(bucket, prefix, is_litter)


def _single(bucket: "_Bucket", key: str) -> _Listed | None:
    try:
        single = bucket.head(key)
    except StrongroomError as error:
        # Whoever may read only a folder is refused its bare name. A listing's error says more, too.
        if error.code != Code.STORAGE_FAILED and any(bucket.listing(f"{key}/")):
            return None
        raise
    if single and not single.size:  # some tools mark a folder with an empty object of its name
        return None if any(bucket.listing(f"{key}/")) else single
    return single


def _folder(bucket: "_Bucket", prefix: str, is_litter: Callable[[str], object]) -> Found:
    kept, left_out = dict[str, _Listed](), list[str]()
    for listed in bucket.listing(prefix):
        path = listed.key.removeprefix(prefix)
        if not listed.size and listed.key.endswith(("/", "_$folder$")):
            continue
        if any(map(is_litter, path.split("/"))):
            left_out.append(path)
            continue
        kept[_path(bucket, listed, path)] = listed
        folder = path
        while folder := folder.rpartition("/")[0]:
            if folder in kept and not kept[folder].size:
                del kept[folder]
        limits.check_at_most(len(kept), limits.MAX_FILES, "The number of files", "")
    if not kept:
        but = f" except {first_few(left_out)}, which would be left out" if left_out else ""
        message = f"{bucket.address(prefix)} has no objects{but}."
        raise StrongroomError(Code.NOT_FOUND, message, "Name a whole key or folder, without *.")
    limits.check_tree(kept.keys())
    size = sum(listed.size for listed in kept.values())
    limits.check_at_most(size, limits.MAX_DATASET, "The dataset")
    ahead = _ReadAhead(bucket, [kept[path] for path in sorted(kept)])
    files = {path: _Object(bucket, kept[path], ahead) for path in sorted(kept)}

    def require_unchanged() -> None:
        if changed := {*kept.values()}.difference(bucket.listing(prefix)):
            raise bucket.changed(min(changed))

    return Found(files, True, sorted(left_out), require_unchanged=require_unchanged)


def _path(bucket: "_Bucket", listed: _Listed, path: str) -> str:
    try:
        return limits.check_path(path)
    except StrongroomError as error:
        message = f"The key of {quoted(bucket.address(listed.key))} is not a valid file path."
        hint = f"Rename or move that object. {error.hint}"
        raise StrongroomError(error.code, message, hint) from None


class _Bucket:
    def __init__(self, name: str) -> None:
        self._name, self.threads = name, ThreadPoolExecutor(_AHEAD)
        with self._explaining(""):
            self._s3 = boto3.Session().client("s3")

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        self._s3.close()

    def address(self, key: str) -> str:
        return f"s3://{self._name}/{key}"

    def head(self, key: str) -> _Listed | None:
        with self._explaining(key):
            try:
                found = self._s3.head_object(Bucket=self._name, Key=key)
            except exceptions.ClientError as error:
                if _status(error) == 404:
                    return None
                raise
        return _Listed(key, found["ContentLength"], found.get("ETag", "").strip('"'))

    def listing(self, prefix: str) -> Iterator[_Listed]:
        with self._explaining(prefix):
            pages = self._s3.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._name, Prefix=prefix):
                for found in page.get("Contents", ()):
                    yield _Listed(found["Key"], found["Size"], found["ETag"].strip('"'))

    def read(self, listed: _Listed, start: int, size: int) -> bytes:
        """Shorter only where the object ends."""
        if (size := min(size, listed.size - start)) <= 0:
            return b""
        span = f"{start}-{start + size - 1}"
        with self._explaining(listed.key, listed):
            reply = self._s3.get_object(
                Bucket=self._name, Key=listed.key, IfMatch=f'"{listed.etag}"', Range=f"bytes={span}"
            )
            with closing(reply["Body"]) as body:
                if reply.get("ETag", "").strip('"') != listed.etag:  # some stores ignore IfMatch
                    raise self.changed(listed)
                given = reply.get("ContentRange", f"bytes 0-{listed.size - 1}/{listed.size}")
                if given != f"bytes {span}/{listed.size}":
                    message = (
                        f"The store sent another part of {self.address(listed.key)} than the "
                        "range that was requested."
                    )
                    hint = "Use a store that supports range requests, or use --from-command."
                    raise StrongroomError(Code.UNSUPPORTED, message, hint)
                data: bytes = body.read()
            if len(data) != size:
                raise exceptions.IncompleteReadError(actual_bytes=len(data), expected_bytes=size)
        return data

    def require_same(self, listed: _Listed) -> None:
        if self.head(listed.key) != listed:
            raise self.changed(listed)

    def changed(self, listed: _Listed) -> StrongroomError:
        return origins.changed(self.address(listed.key))

    @contextmanager
    def _explaining(self, key: str, listed: _Listed | None = None) -> Iterator[None]:
        """A large upload waits out STORAGE_FAILED, so only what may pass has that code."""

        def failure(code: Code, why: object, hint: str) -> StrongroomError:
            message = f"{self.address(key)} cannot be read: {quoted(why)}."
            return StrongroomError(code, message, hint)

        try:
            yield
        except exceptions.ClientError as error:
            status, said = _status(error), error.response.get("Error", {})
            why = f"{said.get('Code')}: {said.get('Message')}"
            if listed and status in (404, 412, 416):
                raise self.changed(listed) from None
            if said.get("Code") == "InvalidObjectState":
                hint = "Restore the object from its archive storage class first."
                raise failure(Code.INVALID_ARGUMENT, why, hint) from None
            if status == 404:
                raise failure(Code.NOT_FOUND, why, "Check the bucket and the endpoint.") from None
            if status == 429 or status >= 500:
                raise failure(Code.STORAGE_FAILED, why, "Try again.") from None
            hint = (
                "Reading needs the permission s3:GetObject, and s3:ListBucket for a prefix. "
                f"{_SETTINGS}"
            )
            code = Code.ACCESS_REFUSED if status == 403 else Code.INVALID_ARGUMENT
            raise failure(code, why, hint) from None
        except _CUT as error:
            hint = "Check the network and AWS_ENDPOINT_URL, then try again."
            raise failure(Code.STORAGE_FAILED, error, hint) from None
        except (exceptions.BotoCoreError, ValueError) as error:
            raise failure(Code.NOT_SET_UP, error, _SETTINGS) from None


def _status(error: Any) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


class _ReadAhead:
    """For a small object, the wait for an answer is most of the cost."""

    def __init__(self, bucket: _Bucket, objects: list[_Listed]) -> None:
        self._bucket, self._begun = bucket, dict[_Listed, Future[bytes]]()
        self._small = [listed for listed in objects if listed.size <= limits.PIECE]
        self._places = {listed: place for place, listed in enumerate(self._small)}

    def content(self, wanted: _Listed) -> bytes:
        """All of a small object, and none of a large one."""
        if (place := self._places.get(wanted)) is None:
            return b""
        submit, read = self._bucket.threads.submit, self._bucket.read
        self._begun = {
            listed: self._begun.get(listed) or submit(read, listed, 0, listed.size)
            for listed in self._small[place : place + _AHEAD]
        }
        return self._begun.pop(wanted).result()


class _Object(Origin):
    def __init__(self, bucket: _Bucket, listed: _Listed, ahead: _ReadAhead | None = None) -> None:
        super().__init__(bucket.address(listed.key), listed.size)
        self._bucket, self._listed, self._ahead = bucket, listed, ahead

    def is_file(self) -> bool:
        return True

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        start = self._ahead.content(self._listed) if self._ahead else b""
        return io.BufferedReader(_Reader(self._bucket, self._listed, start), SAMPLE)

    def sample(self) -> bytes:
        return self._bucket.read(self._listed, 0, SAMPLE)


class _Reader(io.RawIOBase):
    """Ranges grow while it is read in order. Parquet is read by seeking, and gets small ones."""

    _LARGEST = 16 * limits.PIECE

    def __init__(self, bucket: _Bucket, listed: _Listed, start: bytes) -> None:
        self._bucket, self._listed, self._position = bucket, listed, 0
        self._offset, self._held = 0, memoryview(start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._listed.size)[whence] + offset
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if not 0 <= (within := self._position - self._offset) < len(self._held):
            in_order = within == len(self._held)
            size = min(max(4 * len(self._held) * in_order, limits.PIECE), self._LARGEST)
            self._held = memoryview(self._bucket.read(self._listed, self._position, size))
            self._offset, within = self._position, 0
        data = self._held[within:][: len(into := memoryview(buffer))]
        into[: len(data)] = data
        self._position += len(data)
        return len(data)
