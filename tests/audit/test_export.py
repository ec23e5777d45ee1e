"""Exporting a log whose entries are as large as a broker writes them."""

from strongroom_host.broker.core.catalog import dataset_versions
from strongroom_proto.limits import MAX_RESPONSE


def test_log_of_many_large_uploads_is_exported_whole(own_site, command, tmp_path):
    def log_uploads(tx):
        blobs = dataset_versions.blobs_for_the_log([f"{number:064x}" for number in range(30_000)])
        for version in range(1, 13):
            tx.log("dataset.added", dataset="ds-large", version=version, after=0, **blobs)

    own_site.transact(log_uploads)
    command("log", "export", "log", site=own_site.start("--no-worker"))
    assert (tmp_path / "log").stat().st_size > MAX_RESPONSE
    command("trust", "export", "trust.json", site=own_site)
    command("log", "verify", "log", "--trust", "trust.json")
