"""The launcher is trusted with nothing. This one listens to all that it is told, and cheats."""

import re
from base64 import b64encode
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from strongroom._broker import first_profile
from strongroom_host.blobs import Blobs
from strongroom_host.broker.core.records.catalog import Dataset, Secret
from strongroom_host.broker.core.records.installation import PrivateKey
from strongroom_host.broker.core.transaction import BROKER, Process
from strongroom_host.broker.keys.keyring import Custodies, Keyring, stored_masters
from strongroom_host.broker.keys.private_keys import Keys, open_journal
from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.store.sqlite import Sqlite
from strongroom_host.broker.store.store import Store
from strongroom_host.custody.shares import Shares
from strongroom_host.steward.home import Home
from strongroom_proto.v1 import dataset_pb2, secret_pb2
from tests import naming
from tests.sealed import operator
from tests.site import Site, fails, pinned

pytestmark = pytest.mark.each_backend

CANARIES = {name: f"canary-{name}-7f3a9c1e" for name in ("data", "task", "secret", "print")}


@pytest.fixture(scope="module")
def site(sealed_template, tmp_path_factory, backend):
    site = Site.copy_of(sealed_template, tmp_path_factory.mktemp("site"), backend)
    (site.folder / "tmp").mkdir()
    site.env["TMPDIR"] = str(site.folder / "tmp")
    try:
        operator.start_cheating(site)
        operator.point_stewards(site.stewards, site.address)
        yield site.wait_until_ready()
    finally:
        site.stop()


@contextmanager
def cheating(site, how):
    (site.folder / "cheat").write_text(how)
    try:
        yield
    finally:
        (site.folder / "cheat").unlink()


def every_key(site, scratch):
    """As only all the stewards together could have them."""
    shares = {}
    for steward in site.stewards:
        with closing(Home(steward.home / "steward")) as home:
            shares[steward.name] = home.read().share
    settings = Settings.load(site.home / "broker")
    custody = Shares(settings.sealed.council, shares)
    operator.copy_database(site.home / "broker/broker.db", scratch / "copy.db")
    with closing(Sqlite(scratch / "copy.db")) as database:
        with database.begin(write=False) as link:
            (master,) = stored_masters(link.connection)
        keyring = Keyring(Custodies(scratch, settings.custody, custody), [master])
        parts = Blobs(scratch), Blobs(scratch), open_journal(database, keyring), keyring

        def opened(tx):
            keys, records = Keys(tx, keyring), (PrivateKey, Dataset, Secret)
            kept = [each for kind in records for each in tx.every(kind)]
            found = {each.id: keys.open(tx, each.place) for each in kept}
            for dataset in tx.every(Dataset):
                for segment in keys.segments(tx, dataset.id, 0, 9):
                    found[f"file {segment.blob}"] = segment.file_key
            return found

        with closing(Store(database, *parts, Process(settings))) as store:
            found = store.read(BROKER, opened)
    # The launcher plays the hardware's vendor, so these two are its own.
    del found["simulated root"], found["simulated ca"]
    master_key = settings.sealed.council.unwrap(master.protected, shares)
    return found | shares | {"master": master_key, "journal": keyring.journal_key(1)}


def memory_of(pid):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for start, end in re.findall(r"(\w+)-(\w+) rw", Path(f"/proc/{pid}/maps").read_text()):
            try:
                memory.seek(int(start, 16))
                yield memory.read(int(end, 16) - int(start, 16))
            except OSError:  # it has been unmapped since
                continue


def test_no_canary_and_no_key_is_on_the_hosts_side(site, tmp_path):
    with site.connect() as broker:
        value = CANARIES["secret"].encode()
        broker.secrets.CreateSecret(secret_pb2.CreateSecretRequest(name="key", value=value))
    data, copy = site.granted(CANARIES["data"].encode(), outputs=True), site.dataset()
    site.grant(copy, site.scripted(), write=True, outputs=True)
    code = f"""
        print({CANARIES["print"]!r}, {CANARIES["task"]!r})
        ctx.create("out").write(text := ctx.open("data").read())
        return text
    """
    assert site.run(code, data, outputs={"out": copy}).result == CANARIES["data"]

    wanted = every_key(site, tmp_path) | {name: text.encode() for name, text in CANARIES.items()}
    assert len(wanted) > 18
    files = [site.folder / "overheard", site.folder / "serve.log", *site.folder.glob("tmp/**/*")]
    files += site.home.glob("broker/broker.*")
    files += site.home.glob("broker/datasets/**/*")
    files += [path for path in site.home.glob("broker/*") if path.is_file()]
    seen = {path: path.read_bytes() for path in files if path.is_file()}
    seen["the launcher's memory"] = b"".join(memory_of(site.process.pid))
    assert data.encode() in seen[site.folder / "overheard"]  # so this would find what was there
    assert b"INSERT INTO log" in seen["the launcher's memory"]
    for name, secret in wanted.items():
        forms = secret, secret.hex().encode(), b64encode(secret)[:-4]
        assert not [place for place, held in seen.items() if any(form in held for form in forms)], (
            name
        )


def test_upload_that_the_launcher_swaps_is_refused(site):
    with cheating(site, "uploads"), fails("DATA_CORRUPT", "was being uploaded"):
        site.dataset(b"the owner's own" * 2000)  # a small file is checked without being read back


@pytest.mark.parametrize(("how", "words"), [("source", "source"), ("manifest", "settings")])
def test_image_that_is_not_as_asked_is_not_signed(site, how, words):
    with cheating(site, how), fails("IMAGE_CHANGED", f"with other {words}"):
        site.agent("def main(ctx): return 'ours'")


def test_image_file_that_was_changed_on_disk_is_not_believed(site):
    agent = site.agent("def main(ctx): return 'changed on disk'")
    site.grant(data := site.dataset(), agent)
    manifest = site.home / "broker/images" / agent.image
    content = manifest.read_bytes()
    manifest.unlink()
    manifest.write_bytes(content.replace(b"debug = false", b"debug = true "))
    with fails("NO_WORKER"):
        site.run("", data, pinned(agent))
    manifest.write_bytes(content)


def test_launcher_cannot_have_a_refusal_logged(site):
    with cheating(site, "errors"), fails("STORAGE_FAILED", "Forged"):
        site.agent(files={"large.txt": "x" * (2 << 20)})
    assert not [entry for entry in site.log() if "Forged" in str(entry)]


def test_owners_are_shown_every_file_of_an_upload_that_they_sign_for(site):
    data, other = site.dataset({"old": "1"}), site.identity("owner").name
    site.cli("dataset", "owners", data, "--add", naming.identity(site, other), "--quorum", "2")
    site.dataset({"harmless": "1", "hidden": "2"}, data)
    (proposal,) = site.json("proposals", "list")["proposals"]
    request = dataset_pb2.ListDatasetFilesRequest(dataset=f"{data}@{proposal['id']}")
    with cheating(site, "lists"), site.connect() as broker:
        listed = broker.datasets.ListDatasetFiles(request).files
    assert [file.path for file in listed] == ["harmless", "hidden"]


def test_first_profile_is_taken_only_from_the_release_that_init_made(site):
    sealed = Settings.load(site.home / "broker").sealed
    assert first_profile.complete(site.address, "key", sealed.release, sealed.root).certificate
    with fails("MEASUREMENT_MISMATCH", "not the release"):
        first_profile.complete(site.address, "key", "0" * 64, sealed.root)


def test_launcher_cannot_give_a_measured_setting(site):
    worker = site.identity("worker").name
    refused = site.cli("worker", "--as", worker, "--jail", "none", code=3)
    assert "only to its embedded worker" in refused.text


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["identity", "recover", "admin"], 3, "nothing outside its enclave can open its state"),
        (["identity", "readmit", "admin"], 3, "nothing outside its enclave can open its state"),
        (["backup", "copy.tar"], 1, "cannot make a backup"),
    ],
)
def test_ways_in_from_outside_are_refused_with_the_reason(site, arguments, code, words):
    assert words in site.cli(*arguments, code=code).text
