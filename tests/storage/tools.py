"""Cutting an upload at a chosen place, and looking at what a broker stores."""

import asyncio
import hashlib
import random
from contextlib import contextmanager, suppress
from datetime import timedelta
from unittest.mock import patch

import pytest

from strongroom._datasets import sender, uploads
from strongroom_host.broker.app.chores import Chores
from strongroom_host.broker.core.runs import run_records
from strongroom_proto.v1 import dataset_pb2 as pb
from tests.site import eventually

SEGMENT, QUOTA = 128 << 10, 16 << 20
PAST = "2020-01-01 00:00:00.000000"
DIGESTS = """
import hashlib
return {it: hashlib.sha256(ctx.open(it, "rb").read()).hexdigest() for it in ctx.files("data")}
"""


class Cut(Exception):
    pass


def noise(segments, seed=None):
    return random.Random(seed).randbytes(int(segments * SEGMENT))


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def add(site, name, source, profile=None, **options):
    with site.connect(profile) as broker:
        options = {"append": False, "key_type": 0} | options
        return uploads.add_dataset(broker, name, source, **options)


def held(site, name, profile=None):
    with site.connect(profile) as broker:
        return broker.datasets.GetUpload(pb.GetUploadRequest(dataset=name))


def usage(site, profile=None):
    with site.connect(profile) as broker:
        return broker.datasets.GetStorageUsage(pb.GetStorageUsageRequest())


@contextmanager
def after(count, action, site, name, profile=None):
    """Acts once, when the broker has acknowledged so many segments and the next has begun.

    It gives a list of every segment that the client begins.
    """
    begun, real = [], sender._in_pieces

    def watched(chunks):
        begun.append(chunks)
        if len(begun) == count + 1:
            eventually(lambda: len(held(site, name, profile).segments) >= count)
            action()
        return real(chunks)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sender, "_in_pieces", watched)
        patch.setattr(sender, "_TOGETHER", 1)  # or the last few would not have left yet
        yield begun


def interrupted(count, site, name, source, profile=None, **options):
    def interrupt():
        raise Cut

    with after(count, interrupt, site, name, profile), pytest.raises(Cut):
        add(site, name, source, profile, **options)


def stored(site, kind="datasets"):
    """The size of each blob, in the bucket if there is one."""
    if not site.s3:
        sizes = {}
        for path in in_folder(site, kind):
            with suppress(FileNotFoundError):  # the broker has just deleted it
                sizes[path.name] = path.stat().st_size
        return sizes
    place = f"{site.database}/{kind}/"
    found = site.s3.client.list_objects_v2(Bucket=site.s3.BUCKET, Prefix=place)
    assert not found["IsTruncated"]
    return {it["Key"].removeprefix(place): it["Size"] for it in found.get("Contents", ())}


def in_folder(site, kind):
    return [*(site.home / "broker" / kind).glob("[0-9a-f]" * 64)]


def tidy(site, *chores):
    """The hourly chores, now. This process then does them beside the broker, as another would."""

    async def each(opened):
        for name in chores:
            await getattr(Chores(opened.store, opened.bases), name)()

    with site.opened() as opened:
        asyncio.run(each(opened))


def collect_results(site, last_run):
    """As if `result_days` had just passed for that run."""
    ended = site.transact(run_records.get, last_run).ended + timedelta(microseconds=1)
    with patch("strongroom_host.broker.core.governance.retention.timedelta") as age:
        age.return_value.__rsub__ = lambda _, now: ended
        tidy(site, "results")
