"""Two brokers on PostgreSQL and S3. `--store cluster` runs all the other files on them too."""

import shutil
import time

import pytest

from strongroom_host.broker.core.records.catalog import Dataset
from tests.site import LONG_AGO, eventually, fails, unique
from tests.storage import test_quotas, test_resuming, test_tidying
from tests.storage.test_resuming import as_read
from tests.storage.tools import SEGMENT, add, in_folder, interrupted, sha256, stored, tidy

pytestmark = pytest.mark.slow

test_racing = test_quotas.test_quota_is_exact_to_the_byte_when_uploads_race
test_usage = test_quotas.test_usage_is_the_bytes_stored_until_the_dataset_is_destroyed
test_unfinished = test_resuming.test_unfinished_upload_goes_with_its_files_and_its_charge
test_old_results = (
    test_tidying.test_old_results_go_unless_retained_or_held_and_their_receipts_still_verify
)


@pytest.fixture(scope="module")
def stores(postgres, s3):
    return postgres, s3


def test_upload_carries_on_at_another_broker(site, source):
    interrupted(3, site, name := unique("data"), source)
    assert add(site.behind, name, source).resumed_bytes == 3 * SEGMENT
    assert as_read(site, name) == {"data/big": sha256(source.read_bytes())}


def test_bucket_loses_nothing_that_a_build_came_to_need_as_it_went(site, a_day_on):
    def at(place, digest):
        return {"Bucket": site.s3.BUCKET, "Key": f"{site.database}/{place}/{digest}"}

    def evict():
        for it in (*in_folder(site, "images"), *in_folder(site.behind, "images")):
            it.unlink()

    client, unused = site.s3.client, sha256(b"unused")
    client.put_object(**at("images", unused), Body=b"unused")
    client.put_object(**at("datasets", unused), Body=b"unused")
    client.put_object(**at("unclaimed", unused), Body=b"")
    agent = site.agent(source := f"def main(ctx): return {unique('n')!r}")
    before, late = stored(site, "images"), sha256(source.encode())
    tidy(site, "bucket", "unclaimed")
    assert (stored(site, "images"), unused in stored(site)) == (before, True)

    a_day_on()
    tidy(site, "bucket")
    assert (
        before.keys() - stored(site, "images") == stored(site, "unused-images").keys() == {unused}
    )
    # A round that decided on it before that agent was added, and has only now been heard.
    client.copy_object(**at("unused-images", late), CopySource=at("images", late))
    client.delete_object(**at("images", late))
    evict()
    site.grant(data := site.dataset(), agent)
    assert site.run("", data, agent).result in source
    tidy(site, "bucket")
    assert stored(site, "images").keys() == before.keys() - {unused}
    assert unused not in stored(site, "unused-images")


def test_folder_is_a_cache_that_may_be_damaged_or_emptied(site, tmp_path, request):
    data, other = site.granted(), site.sibling(tmp_path)
    (images := other.home / "broker/images").mkdir()
    (images / site.scripted().image).touch()  # as after a power cut
    request.addfinalizer(other.stop)
    assert other.start().run("return 1", data).result == 1
    shutil.rmtree(other.home / "broker/datasets")
    other.dataset()


def test_key_is_not_called_erased_while_an_old_snapshot_keeps_it(site, do):
    def on_disk():
        site.sql("CHECKPOINT")
        ((path,),) = site.sql("SELECT pg_relation_filepath('wrapped_keys')")
        return key[5:45] in (site.postgres.data / path).read_bytes()

    (dataset,) = site.records(Dataset, name=(data := site.dataset()))
    ((key, name),) = site.sql("SELECT wrapped, owner FROM wrapped_keys WHERE owner = ?", dataset.id)
    with site.postgres.connect(site.database) as reader:
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        assert not do("dataset", "destroy", data, "--yes", "--json")["erased"]
        assert on_disk()
    eventually(
        lambda: [
            it for it in site.log() if (it["kind"], it.get("dataset")) == ("dataset.erased", name)
        ]
    )
    assert not on_disk()


def test_broker_whose_clock_is_wrong_does_nothing(site, monkeypatch):
    with site.opened() as opened:
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + 86400)
        with fails("STORAGE_FAILED", "86400 s apart"):
            opened.run(lambda tx: None)


def test_derived_versions_leave_the_bucket_at_once_or_when_their_retention_ends(site, do):
    source, blobs = site.granted(outputs=True), {}
    for name in (free := unique("free"), retained := unique("retained")):
        do("dataset", "create", name)
        site.grant(name, site.scripted(), write=True, outputs=True)
        before = stored(site).keys()
        site.run("ctx.create('out').write('x')", source, outputs={"out": name})
        (blobs[name],) = stored(site).keys() - before
    do("dataset", "retain", retained, "--keep-until", "2090-01-01", "--yes")
    done = do("dataset", "destroy", source, "--yes", "--json")
    assert (done["erased_versions"], done["retained_by"]) == ([f"{free}@1"], [retained])
    assert [blobs[name] in stored(site) for name in (free, retained)] == [False, True]
    with fails("DESTROYED", "is closed"):
        site.run("", retained)
    site.change(Dataset, {"name": retained}, keep_until=LONG_AGO)
    eventually(lambda: blobs[retained] not in stored(site))
