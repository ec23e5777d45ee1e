"""Exporting a log whose entries are as large as a broker writes them."""

from strongroom._broker.connection import pages
from strongroom_host.broker.core.catalog import dataset_versions
from strongroom_proto.limits import MAX_RESPONSE
from strongroom_proto.v1.log_pb2 import ListLogEntriesRequest


def test_log_of_many_large_uploads_is_exported_and_listed_whole(own_site, command, tmp_path):
    def log_uploads(tx):
        blobs = dataset_versions.blobs_for_the_log([f"{number:064x}" for number in range(30_000)])
        for version in range(1, 13):
            tx.log("dataset.added", dataset="ds-large", version=version, after=0, **blobs)

    own_site.transact(log_uploads)
    command("log", "export", "log", site=own_site.start("--no-worker"))
    assert (tmp_path / "log").stat().st_size > MAX_RESPONSE
    command("trust", "export", "trust.json", site=own_site)
    command("log", "verify", "log", "--trust", "trust.json")
    with own_site.connect() as broker:
        listed = [*pages(broker.log.ListLogEntries, ListLogEntriesRequest())]
    assert max(page.ByteSize() for page in listed) < 4 << 20  # what a stock gRPC client takes
    assert sum(len(page.entries) for page in listed) == len(own_site.log())
