"""An S3 bucket. Every method blocks, so none is for a transaction or the event loop."""

import io
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path

import boto3
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from urllib3.exceptions import HTTPError

from strongroom_host.blobs import AT_ONCE, PiecewiseReader, at_once
from strongroom_host.broker.settings.cluster import BucketSettings, read_credential
from strongroom_proto.errors import Code, StrongroomError

log = logging.getLogger("strongroom.store")

_ATTEMPTS = 3
# Many stores reject the checksums that the SDK sends AWS by default. Each body's SHA-256 is
# signed instead, which is part of the usual signature, so a store can still refuse a damaged one.
_FOR_ANOTHER_STORE = {
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
    "s3": {"addressing_style": "path", "payload_signing_enabled": True},
}
_PART = 16 << 20
_TRANSFER = TransferConfig(_PART, 4, _PART, preferred_transfer_client="classic")


class _BodyCut(Exception):
    pass


class Bucket:
    """What is not there is a FileNotFoundError."""

    def __init__(self, settings: BucketSettings) -> None:
        self._name, self._said = settings.bucket, ""
        self._prefix = settings.prefix and settings.prefix.rstrip("/") + "/"
        keys = {}
        if not settings.ambient_credentials:
            keys["aws_access_key_id"] = read_credential(settings.access_key_file, "key's id")
            keys["aws_secret_access_key"] = read_credential(settings.secret_key_file, "key")
        config = Config(
            connect_timeout=3,
            read_timeout=20,
            retries={"mode": "standard", "total_max_attempts": _ATTEMPTS},
            max_pool_connections=8 * AT_ONCE,
            defaults_mode="legacy",  # "auto" would ask the metadata service
            ignore_configured_endpoint_urls=True,
            proxies={},
            **_FOR_ANOTHER_STORE if settings.endpoint else {},
        )
        where = {"endpoint_url": settings.endpoint or None, "verify": settings.ca or True}
        with self._explaining(""):
            session = boto3.Session(region_name=settings.region, **keys)
            self._s3 = session.client("s3", config=config, **where)

    def check(self) -> None:
        with self._explaining(""):
            self._s3.list_objects_v2(Bucket=self._name, Prefix=self._prefix + "none/", MaxKeys=1)

    def size(self, key: str) -> int:
        with self._explaining(key):
            return int(self._s3.head_object(**self._at(key))["ContentLength"])

    def has(self, key: str) -> bool:
        try:
            return self.size(key) >= 0
        except FileNotFoundError:
            return False

    def piece(self, key: str, start: int, size: int) -> bytes:
        """Shorter only if the object ends sooner.

        The SDK tries a request again, but not a body that fails after its headers have come.
        """
        with self._explaining(key):
            for _ in range(_ATTEMPTS - 1):
                with suppress(_BodyCut):
                    return self._read(key, start, size)
            return self._read(key, start, size)

    def open(self, key: str) -> io.BufferedReader:
        return PiecewiseReader(self.size(key), partial(self.piece, key)).buffered()

    def put(self, key: str, content: bytes | Path) -> None:
        """It is there whole, or not at all."""
        with self._explaining(""):
            if isinstance(content, bytes):
                self._s3.put_object(**self._at(key), Body=content)
            else:
                self._s3.upload_file(str(content), **self._at(key), Config=_TRANSFER)

    def copy(self, key: str, to: str) -> None:
        with self._explaining(key):
            self._s3.copy_object(**self._at(to), CopySource=self._at(key))

    def listing(self, folder: str) -> Iterator[tuple[str, datetime]]:
        """The name of each object in it, and when it came."""
        start = f"{self._prefix}{folder}/"
        with self._explaining(""):
            pages = self._s3.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._name, Prefix=start):
                for item in page.get("Contents", ()):
                    yield item["Key"].removeprefix(start), item["LastModified"]

    def delete(self, keys: Iterable[str]) -> None:
        def one(key: str) -> None:
            with self._explaining(""):
                self._s3.delete_object(**self._at(key))

        at_once(one, [*keys])

    def _read(self, key: str, start: int, size: int) -> bytes:
        try:
            reply = self._s3.get_object(**self._at(key), Range=f"bytes={start}-{start + size - 1}")
        except ClientError as error:
            if error.response["Error"]["Code"] == "InvalidRange":
                return b""
            raise
        try:
            with closing(reply["Body"]) as body:
                data = bytes(body.read())
        except (BotoCoreError, HTTPError) as error:
            raise _BodyCut(str(error)) from None
        # With no Content-Length, only the range shows that the connection closed too soon.
        sent = re.match(r"bytes (\d+)-(\d+)/", reply.get("ContentRange", ""))
        if sent and len(data) != int(sent[2]) - int(sent[1]) + 1:
            raise _BodyCut(f"Only {len(data)} bytes came of {reply['ContentRange']}.")
        return data

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self._name, "Key": self._prefix + key}

    @contextmanager
    def _explaining(self, key: str) -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, Boto3Error, ClientError, _BodyCut) as error:
            said = isinstance(error, ClientError) and error.response["Error"]["Code"]
            if key and said in ("404", "NoSuchKey"):
                raise FileNotFoundError(2, "it is not in the bucket", key) from None
            if type(error).__name__ != self._said:  # its text names hosts, so it stays here
                log.warning("S3: %s", error)
            self._said, hint = type(error).__name__, "Try again. The broker's log has the cause."
            raise StrongroomError(
                Code.STORAGE_FAILED, "The broker cannot use its S3 bucket.", hint
            ) from None
        self._said = ""
