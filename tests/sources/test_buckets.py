"""Finding and reading objects with no broker: on a real server, and on one that misbehaves."""

import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from xml.sax.saxutils import escape

import pytest
from botocore import handlers

from strongroom._datasets.sources import kinds
from strongroom_proto import limits
from tests.site import fails, free_port
from tests.sources.tools import read

real = pytest.mark.slow


@real
def test_prefix_is_a_whole_folder_on_any_number_of_pages(put, monkeypatch):
    two_a_page = (
        "provide-client-params.s3.ListObjectsV2",
        lambda params, **_: params.update(MaxKeys=2),
    )
    monkeypatch.setattr(handlers, "BUILTIN_HANDLERS", [*handlers.BUILTIN_HANDLERS, two_a_page])
    kept = {
        "1.csv": b"1",
        "empty": b"",
        "sub/2.csv": b"2",
        "Zoë a+b%20#?.csv": b"3",
        "_SUCCESS": b"",
    }
    top = put({f"a/b/{path}": data for path, data in kept.items()})
    put({"a/bc/no": b"x", "a/b.csv": b"one", "a/b/new/": b"", "a/b/.DS_Store": b"x"})
    for address in (f"{top}/a/b", f"{top}/a/b/"):
        got = read(address)
        assert (got.files, got.folder, got.left_out) == (kept, True, [".DS_Store"])
    assert read(f"{top}/a/b", hiding=True).left_out == [".DS_Store", "_SUCCESS"]
    got = read(f"{top}/a/b.csv")
    assert (got.files, got.folder) == ({"b.csv": b"one"}, False)
    assert read(f"{top}/a/b/Zoë a+b%20#?.csv").data == b"3"


@real
def test_each_mistake_is_named(put, monkeypatch):
    top = put({"ledger.csv": b"1"})
    with fails("NOT_FOUND", "led/ has no objects"):
        read(f"{top}/led")
    with fails("NOT_FOUND", "NoSuchBucket"):
        read("s3://no-such-bucket/key")
    with fails("INVALID_ARGUMENT", "no credentials") as caught:
        read("s3://key:sesame@bucket/key")
    assert "sesame" not in repr(caught.value)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with fails("ACCESS_REFUSED", "SignatureDoesNotMatch"):
        read(f"{top}/ledger.csv")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY"), monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with fails("NOT_SET_UP", "Unable to locate credentials"):
        read(top)
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with fails("NOT_SET_UP", "absent"):
        read(top)


@real
@pytest.mark.parametrize("when", ["midway", "afterwards"])
@pytest.mark.parametrize("below", ["", "/big"])
def test_object_that_changes_is_a_conflict(put, when, below):
    top = put({"big": b"a" * (2 * limits.PIECE)})
    with ExitStack() as stack:
        found = kinds.of_source(top + below, stack, False)
        (opened := found.files["big"].open("rb")).read(10 if when == "midway" else -1)
        put({"big": b"b" * (2 * limits.PIECE)})
        with fails("CONFLICT", "big changed"):
            opened.read() if when == "midway" else found.require_unchanged()


@pytest.fixture
def store(monkeypatch):
    """It lists any keys, and knows nothing of If-Match or Range."""
    state = SimpleNamespace(objects={}, etag="1", cut=0, length=True, head=404)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(state.head)
            self.end_headers()

        def do_GET(self):
            self.send_response(200)
            if "list-type" in self.path:
                row = "<Contents><Key>{}</Key><Size>{}</Size><ETag>1</ETag></Contents>"
                rows = (row.format(escape(key), len(data)) for key, data in state.objects.items())
                self.end_headers()
                self.wfile.write(f"<ListBucketResult>{''.join(rows)}</ListBucketResult>".encode())
                return
            data = state.objects[self.path.removeprefix("/bucket/")]
            self.send_header("ETag", f'"{state.etag}"')
            if state.length:
                self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data[: len(data) - state.cut])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "test")
        yield state
        server.shutdown()


def test_folder_markers_are_no_files_even_where_the_bare_name_is_refused(store):
    store.objects = dict.fromkeys(["p/", "p/a", "p/a/", "p/a_$folder$"], b"") | {"p/a/b": b"1"}
    store.head = 403
    assert read("s3://bucket/p").files == {"a/b": b"1"}
    store.objects = {}
    with fails("ACCESS_REFUSED"):
        read("s3://bucket/p")


def test_key_that_is_unsafe_as_a_path_is_refused(store):
    for path in ("../up", "/root", "a//b", "a\\b", "a\nb", "has-data/", "x" * 300):
        store.objects = {"p/good": b"1", f"p/{path}": b"1"}
        with fails("INVALID_ARGUMENT", "The key of 's3://bucket/p/.*is not a valid file path"):
            read("s3://bucket/p/")
    store.objects = {"p/a": b"1", "p/a/b": b"1"}
    with fails("INVALID_ARGUMENT", "both a file and a folder"):
        read("s3://bucket/p/")


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ({"cut": 1}, "STORAGE_FAILED"),
        ({"cut": 1, "length": False}, "STORAGE_FAILED"),
        ({"etag": "2"}, "CONFLICT"),
        ({"objects": {"p/a": bytes(limits.PIECE + 1)}}, "UNSUPPORTED"),
    ],
    ids=["cut", "cut with no length", "other content", "other range"],
)
def test_wrong_answer_is_never_taken_for_the_object(store, fault, code):
    vars(store).update({"objects": {"p/a": b"rows"}} | fault)
    with fails(code, "s3://bucket/p/a"):
        read("s3://bucket/p/")


def test_store_that_is_down_is_named(store, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    with fails("STORAGE_FAILED", "Could not connect"):
        read("s3://bucket/p")
