"""Stock age, and looking at the bytes of a broker's folder."""

import io
import subprocess
import tarfile
from contextlib import contextmanager, suppress
from types import SimpleNamespace

from strongroom_attestation.log.fold import Ownership
from strongroom_proto.v1.dataset_pb2 import GetDatasetRequest
from tests.shared import program
from tests.site import unique


def new_key(folder, post_quantum=True):
    path, keygen = folder / unique("key"), program("age-keygen")
    subprocess.run([keygen, *["-pq"] * post_quantum, "-o", path], check=True, capture_output=True)
    recipient = subprocess.check_output([keygen, "-y", path], text=True).strip()
    return SimpleNamespace(path=path, recipient=recipient)


def opened(path, key):
    return subprocess.check_output([program("age"), "-d", "-i", key.path, path])


def sealed(data, *recipients):
    options = [it for recipient in recipients for it in ("-r", recipient)]
    return subprocess.check_output([program("age"), *options], input=data)


def members(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        return {it.name: tar.extractfile(it).read() for it in tar}


def tar_of(files):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname, content = tarfile.SYMTYPE, content, b""
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return data.getvalue()


def described(site, name):
    with site.connect() as broker:
        return broker.datasets.GetDataset(GetDatasetRequest(name=name)).dataset


def share(site, name, owner):
    """Without the commands that sign a proposal, which other tests cover."""
    (ownership,) = site.records(Ownership, id=described(site, name).id)

    def add(tx):
        with tx.acting_as(ownership.owners[0]):
            tx.log("proposal.signed", dataset=ownership.id, proposal="", digest="", certificate="")
            owners = sorted([*ownership.owners, owner.id])
            tx.log("owners.changed", dataset=ownership.id, owners=owners, quorum=1)
        tx.update(ownership, newcomers=())

    site.transact(add)


def stored_files(site):
    return {it for it in (site.home / "broker/datasets").rglob("*") if it.is_file()}


def traces_of(site, name):
    """Samples of all that the broker keeps of a dataset and of the runs on it."""
    runs = "owner IN (SELECT id FROM runs JOIN run_datasets USING (seq) WHERE dataset_id = ?)"
    queries = (
        "SELECT wrapped FROM wrapped_keys WHERE owner = ?",
        "SELECT wrapped_secrets FROM segments WHERE dataset_id = ?",
        f"SELECT wrapped FROM run_contents WHERE {runs}",
    )
    dataset_id = described(site, name).id
    values = [it for query in queries for row in site.sql(query, dataset_id) for it in row if it]
    for (blob,) in site.sql("SELECT blob FROM segments WHERE dataset_id = ?", dataset_id):
        values.append((site.home / "broker/datasets" / blob).read_bytes()[-60:])
    return {it[5:29] for it in values} | {it[-16:] for it in values}


def found_on_disk(site, traces):
    content = b""
    for path in (*(site.home / "broker").glob("broker.db*"), *stored_files(site)):
        with suppress(FileNotFoundError):
            content += path.read_bytes()
    return {it for it in traces if it in content}


def logged(site, kind, **facts):
    return [it for it in site.log() if it["kind"] == kind and facts.items() <= it.items()]


@contextmanager
def failing(site, event):
    site.sql(f"CREATE TRIGGER failing BEFORE {event} BEGIN SELECT RAISE(ABORT, 'no room'); END")
    try:
        yield
    finally:
        site.sql("DROP TRIGGER failing")


def kill(site):
    site.process.kill()
    site.process.wait()
