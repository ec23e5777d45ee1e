import io
import json
import threading

import pytest

from strongroom._broker.connection import pages
from strongroom_proto.v1 import agent_pb2
from strongroom_proto.v1 import dataset_pb2 as pb
from strongroom_proto.v1.upload_pb2 import UploadPart
from strongroom_wire.age import armor, files
from strongroom_wire.age.keys import Recipient
from tests.site import eventually, fails, unique, write_files

EVERYTHING = "return {name: ctx.open(name).read() for name in ctx.files('data')}"
COMMIT = UploadPart(commit=True)


def describe(site, name):
    with site.connect() as broker:
        return broker.datasets.GetDataset(pb.GetDatasetRequest(name=name)).dataset


def sealed_for(site, name, data=b"new" * 50_000):
    return b"".join(
        files.seal(io.BytesIO(data).read, Recipient.parse(describe(site, name).recipient))
    )


def upload(site, name, *parts, profile=None, **header):
    requests = [pb.CreateDatasetVersionRequest(header={"dataset": name, **header})]
    requests += [pb.CreateDatasetVersionRequest(part=part) for part in parts]
    with site.connect(profile) as broker:
        return broker.datasets.CreateDatasetVersion(iter(requests)).dataset


def file(data, path="a.csv"):
    return UploadPart(file=path), UploadPart(data=data)


def blobs(site):
    return {path for path in (site.home / "broker/datasets").rglob("*") if path.is_file()}


def blob_of(site, name):
    query = "SELECT blob FROM segments WHERE dataset_id = ?"
    return site.home / "broker/datasets" / site.sql(query, describe(site, name).id)[0][0]


def test_keys_are_post_quantum_unless_told_and_never_shared(site):
    first, second = (describe(site, site.dataset()).recipient for _ in range(2))
    assert first != second
    assert first.startswith("age1pq1")
    (site.folder / "x.csv").write_text("x")
    classic = site.json("dataset", "add", unique("old"), "x.csv", "--key-type", "x25519")
    assert not Recipient.parse(classic["recipient"]).post_quantum


def test_versions_are_immutable_and_a_run_names_the_one_it_read(site):
    name = site.granted({"a": "1", "sub/b": "2"})
    site.dataset({"a": "3"}, name)
    latest, first = site.run(EVERYTHING, name), site.run(EVERYTHING, f"{name}@1")
    assert (latest.result, latest.inputs) == ({"data/a": "3"}, {"data": f"{name}@2"})
    assert first.result == {"data/a": "1", "data/sub/b": "2"}
    with fails("NOT_FOUND", "no version 3"):
        site.run(EVERYTHING, f"{name}@3")


def test_append_uploads_only_new_files_and_new_rows(site, command, tmp_path):
    name, held = site.granted({"jan": "1\n" * 50_000, "feb": "2\n", "gone": "0"}), blobs(site)
    write_files(tmp_path, {"jan": "1\n" * 50_000, "feb": "2\n22\n", "mar": "3\n", ".DS_Store": "x"})
    added = command("dataset", "add", name, tmp_path, "--append", "--json", site=site)
    assert (added["version"], added["uploaded_files"], added["uploaded_bytes"]) == (2, 2, 5)
    assert sum(path.stat().st_size for path in blobs(site) - held) < 5000
    after = {"feb": "2\n22\n", "gone": "0", "jan": "1\n" * 50_000, "mar": "3\n"}
    assert site.run(EVERYTHING, name).result == {f"data/{path}": it for path, it in after.items()}
    assert site.run(EVERYTHING, f"{name}@1").result["data/feb"] == "2\n"
    assert "Nothing is new" in command("dataset", "add", name, tmp_path, "--append", site=site).text


def test_only_what_programs_leave_beside_data_is_left_out_and_it_is_named(site, tmp_path):
    kept = {
        "a.csv": "1",
        "._totals.csv": "2",
        "~$rates.csv": "3",
        "._2026/b": "4",
        "~$big.xlsx": "5" * 999,
    }
    litter = {
        "._a.csv": b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X",
        "sub/~$book.xlsx": b"\x03Ann".ljust(165),
        "~$a.csv": b"\x03Ann".ljust(165),
    }
    write_files(tmp_path, kept | litter | {".git/config": "x"})
    done = site.cli("dataset", "add", name := site.granted(), tmp_path, "--json")
    left_out = sorted([*litter, ".git"])
    assert json.loads(done.stdout)["left_out"] == left_out
    assert ", ".join(left_out) in done.stderr.decode()
    assert site.run(EVERYTHING, name).result == {f"data/{path}": kept[path] for path in kept}
    assert (
        "no files except ~$book.xlsx"
        in site.cli("dataset", "add", name, tmp_path / "sub", code=2).text
    )


@pytest.mark.parametrize("content", [b"other rows", b"ro"])
def test_append_never_changes_what_is_held(site, content):
    name = site.dataset(b"rows")
    with fails("INVALID_ARGUMENT", "does not start with"):
        site.dataset(content, name, append=True)
    assert describe(site, name).latest.number == 1


@pytest.mark.parametrize(
    "edit", ["DELETE FROM segments", "UPDATE segments SET path = 'other'"], ids=["hidden", "moved"]
)
@pytest.mark.parametrize("was_listed", [False, True])
def test_append_repeats_no_rows_that_the_database_hides(site, edit, was_listed):
    name = site.granted({"a": "1\n", "b": "x"})
    if was_listed:
        site.cli("dataset", "files", name)
    site.dataset({"a": "1\n2\n"}, name, append=True)
    site.sql(f"{edit} WHERE dataset_id = ? AND version = 2", describe(site, name).id)
    with fails("DATA_CORRUPT"):
        site.dataset({"a": "1\n2\n3\n"}, name, append=True)
    with fails("DATA_CORRUPT"):
        upload(site, name, *file(sealed_for(site, name)), COMMIT, append_to=2)
    assert describe(site, name).latest.number == 2


def test_append_to_a_version_that_is_no_longer_the_latest_is_refused(site):
    name = site.dataset()
    site.dataset(name=name)
    with fails("CONFLICT"):
        upload(site, name, *file(sealed_for(site, name)), COMMIT, append_to=1)


def test_another_owners_ciphertext_cannot_be_uploaded_as_ones_own(site):
    stolen, thief = blob_of(site, site.dataset(b"secret")).read_bytes(), site.identity("owner").name
    own = site.dataset(profile=thief)
    with fails("WRONG_KEY"):
        upload(site, own, *file(stolen), COMMIT, profile=thief)
    grafted = sealed_for(site, own, b"secret")[:-38] + stolen[-38:]  # his header, their payload
    with fails("INVALID_ARGUMENT", "damaged"):
        upload(site, own, *file(grafted), COMMIT, profile=thief)


def test_ciphertext_cannot_be_fetched_as_an_image_file(site):
    digest = blob_of(site, site.dataset()).name
    for name in (digest, f"../datasets/{digest}"):
        with fails("NOT_FOUND"), site.connect() as broker:
            list(broker.agents.DownloadImageFile(agent_pb2.DownloadImageFileRequest(sha256=name)))


BAD_UPLOADS = {
    "plaintext": lambda good: [*file(b"a,b\n1,2\n"), COMMIT],
    "cut mid-chunk": lambda good: [*file(good[:-1]), COMMIT],
    "last chunk missing": lambda good: [*file(good[: -(150_000 % 65536) - 16]), COMMIT],
    "one bad file": lambda good: [*file(good), *file(good[:-1], "b"), COMMIT],
    "no commit": lambda good: file(good),
    "no files": lambda good: [COMMIT],
    "data first": lambda good: [UploadPart(data=good), COMMIT],
    "path twice": lambda good: [*file(good), *file(good), COMMIT],
    "escaping path": lambda good: [*file(good, "../a"), COMMIT],
    "absolute path": lambda good: [*file(good, "/a"), COMMIT],
    "file and folder": lambda good: [*file(good, "a"), *file(good, "a/b"), COMMIT],
}


@pytest.mark.parametrize("kind", BAD_UPLOADS)
def test_bad_upload_stores_nothing(site, kind):
    name, held = site.dataset(), blobs(site)
    with fails("INVALID_ARGUMENT"):
        upload(site, name, *BAD_UPLOADS[kind](sealed_for(site, name)))
    assert (describe(site, name).latest.number, blobs(site)) == (1, held)


def test_client_that_vanishes_mid_upload_leaves_nothing(site):
    name, held = site.dataset(), blobs(site)
    good, cancelled = sealed_for(site, name), threading.Event()
    with site.connect() as broker:

        def requests():
            yield pb.CreateDatasetVersionRequest(header={"dataset": name})
            yield from (pb.CreateDatasetVersionRequest(part=part) for part in file(good))
            cancelled.wait(60)

        call = broker.datasets.CreateDatasetVersion.future(requests())
        eventually(lambda: blobs(site) != held)
        call.cancel()
        cancelled.set()
    eventually(lambda: blobs(site) == held)
    assert describe(site, name).latest.number == 1


def test_owner_revoked_mid_upload_adds_no_version(site):
    owner = site.identity("owner").name
    name, held = site.dataset(profile=owner), blobs(site)
    parts = file(sealed_for(site, name))

    def requests():
        yield pb.CreateDatasetVersionRequest(header={"dataset": name})
        yield from (pb.CreateDatasetVersionRequest(part=part) for part in parts)
        eventually(lambda: blobs(site) != held)
        site.cli("identity", "revoke", owner)
        yield pb.CreateDatasetVersionRequest(part=COMMIT)

    with fails("UNAUTHENTICATED"), site.connect(owner) as broker:
        broker.datasets.CreateDatasetVersion(requests())


def test_data_from_a_pipe_unless_nothing_came(site):
    name = site.granted()
    site.cli("dataset", "add", name, "-", stdin=b"piped")
    assert "Nothing came" in site.cli("dataset", "add", name, "-", code=2).text
    assert site.run("return ctx.open('data').read()", name).result == "piped"


def test_armored_upload_is_accepted(site):
    name = site.granted()
    text = armor.armor(sealed_for(site, name, b"armored")).replace("\n", "\r\n")
    upload(site, name, *file(text.encode()), COMMIT)
    assert site.run("return ctx.open('data').read()", name).result == "armored"


@pytest.mark.parametrize("how", ["swapped", "truncated", "deleted"])
def test_ciphertext_spoiled_in_the_store_gives_no_result(site, how):
    name, other = site.granted(bytes(200_000)), site.dataset(b"x" * 200_000)
    path = blob_of(site, name)
    content = blob_of(site, other).read_bytes() if how == "swapped" else path.read_bytes()[:-3408]
    path.unlink()
    if how != "deleted":
        path.write_bytes(content)
    with fails("DATA_CORRUPT"):
        site.run("return len(ctx.open('data', 'rb').read())", name)


def test_file_key_copied_to_another_datasets_row_does_not_open(site):
    victim, own = (
        describe(site, it).id for it in (site.dataset(b"secret"), site.granted(b"public"))
    )
    site.sql(
        "UPDATE segments SET (blob, wrapped_secrets) = "
        "(SELECT blob, wrapped_secrets FROM segments WHERE dataset_id = ?) WHERE dataset_id = ?",
        *(victim, own),
    )
    with fails("DATA_CORRUPT", "master keys"):
        site.run(EVERYTHING, own)


def test_listing_can_ask_for_some_files_of_any_version_that_was_appended_to(site):
    name = site.dataset({"a": "x", "b": "x", "c": "x"})
    site.dataset({"c": "xyz", "d": "x"}, name=name, append=True)
    with site.connect() as broker:
        request = pb.ListDatasetFilesRequest(dataset=name, paths=["c", "missing", "a", "a"])
        files = broker.datasets.ListDatasetFiles(request).files
    sizes = [(file.path, [segment.size_bytes for segment in file.segments]) for file in files]
    assert sizes == [("a", [1]), ("c", [1, 2])]
    with fails("TOO_LARGE", "number of paths"), site.connect() as broker:
        request.paths.extend(map(str, range(500)))
        broker.datasets.ListDatasetFiles(request)


def test_only_the_owner_lists_files(site):
    name = site.dataset({f"f{n}": "x" for n in range(5)})
    request = pb.ListDatasetFilesRequest(dataset=name, page_size=2)
    with site.connect() as broker:
        listed = [
            [it.path for it in page.files]
            for page in pages(broker.datasets.ListDatasetFiles, request)
        ]
    assert listed == [["f0", "f1"], ["f2", "f3"], ["f4"]]
    with fails("ACCESS_REFUSED"), site.connect(site.identity("owner").name) as broker:
        broker.datasets.ListDatasetFiles(request)


def test_pages_of_files_stay_with_the_version_that_they_began_in(site):
    name = site.dataset(dict.fromkeys("bcd", b"old"))
    with site.connect() as broker:
        request = pb.ListDatasetFilesRequest(dataset=name, page_size=2)
        first = broker.datasets.ListDatasetFiles(request)
        site.dataset(dict.fromkeys("abce", b"new"), name)
        request.page_token = first.next_page_token
        second = broker.datasets.ListDatasetFiles(request)
    assert [file.path for page in (first, second) for file in page.files] == [*"bcd"]
