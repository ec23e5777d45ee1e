"""A guest that has taken over its interpreter can call the host with any numbers."""

import inspect
import io
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strongroom_enclave.sandbox import testing
from strongroom_enclave.sandbox.disk import Disk, Node
from strongroom_enclave.sandbox.wasi import Wasi
from strongroom_host.image import sandbox
from strongroom_proto.target import release_of

SIZE, LIMIT, FAULT = 256, 1 << 20, 21
NAMES = b"work/given work/new tmp/folder/.. \xff"
# These end the guest, or wait for the agent or a clock.
CALLS = sorted(
    {name[3:] for name in dir(Wasi) if name.startswith("on_")} - {"proc_exit", "poll_oneoff"}
)
COUNTS = {"path_open": 9, "path_rename": 6}
NUMBERS = st.sampled_from([0, 1, 3, 4, 6, 7, 8, 10, 11, 64, 72, 250, SIZE, 1 << 31, (1 << 32) - 1])


def guest():
    """With descriptor 6 on a given file, 7 on its own, and at 64 a list of two buffers."""
    library = Node()
    library.add(("usr", "share", "matplotlib"), Node())
    disk = Disk(library, LIMIT)
    disk.work.add(("given",), Node(lambda: io.BytesIO(b"given"), 5))
    wasi, memory = Wasi(disk, b"pass"), memoryview(bytearray(NAMES.ljust(SIZE, b"\0")))
    struct.pack_into("<4I", memory, 64, 128, 16, SIZE - 1, 2)
    assert wasi.call("path_open", memory, (3, 0, 0, 10, 0, 0, 0, 0, 200)) == 0
    assert wasi.call("path_open", memory, (3, 0, 11, 8, 1, 64, 0, 0, 200)) == 0
    return wasi, memory, disk


@settings(max_examples=400)
@given(st.lists(st.tuples(st.sampled_from(CALLS), st.lists(NUMBERS, min_size=9, max_size=9))))
def test_any_call_gives_an_error_number_and_changes_nothing_that_was_given(calls):
    wasi, memory, disk = guest()
    for name, numbers in calls:
        declared = len(inspect.signature(getattr(wasi, f"on_{name}")).parameters)
        count = COUNTS.get(name, 3 if declared == 1 and name != "fd_close" else declared)
        assert wasi.call(name, memory, tuple(numbers[:count])) in range(77)
    assert disk.find(("work", "given")).size == 5
    assert sum(node.size for node in disk.work.entries.values()) <= LIMIT


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("fd_read", (6, 72, 1, 0)),
        ("fd_write", (7, 72, 1, 0)),
        ("fd_write", (1, 72, 1, 0)),
        ("fd_write", (1, SIZE - 4, 1, 0)),
        ("fd_write", (1, 64, 1, SIZE - 3)),
        ("fd_readdir", (3, 1, SIZE, 0, 0)),
        ("fd_filestat_get", (6, SIZE - 63)),
        ("random_get", (1, SIZE)),
        ("args_get", (0, (1 << 32) - 1)),
        ("path_create_directory", (3, SIZE - 1, 2)),
        ("poll_oneoff", (SIZE - 47, 0, 1, 0)),
    ],
)
def test_buffer_that_ends_beyond_the_memory_is_a_fault(name, arguments):
    wasi, memory, _ = guest()
    assert wasi.call(name, memory, arguments) == FAULT


def test_moves_cannot_lengthen_the_path_of_a_removed_folder_for_ever():
    wasi, _, _ = guest()
    memory = memoryview(bytearray(b"tmp/a tmp/b/a".ljust(SIZE)))
    a, b, inner = (3, 0, 5), (3, 6, 5), (3, 6, 7)
    assert wasi.call("path_create_directory", memory, a) == 0
    assert wasi.call("path_open", memory, (3, 0, 0, 5, 0, 0, 0, 0, 200)) == 0
    for _ in range(2000):
        assert wasi.call("path_create_directory", memory, b) == 0
        assert wasi.call("path_rename", memory, a + inner) == 0
        assert wasi.call("path_remove_directory", memory, inner) == 0
        assert wasi.call("path_rename", memory, b + a) == 0
    assert max(len(found.path) for found in wasi._open.values()) <= 1024


def test_unit_tests_use_the_versions_that_images_have():
    assert dict(map(release_of, sandbox.pins("x86_64"))) == testing.VERSIONS


def test_missing_package_is_named_with_the_remedy(monkeypatch):
    monkeypatch.setitem(testing.VERSIONS, "wasmtime", "0")
    with pytest.raises(ModuleNotFoundError, match=r"needs wasmtime 0: .*\[sandbox\]"):
        testing.installed_python()


def test_cache_that_others_can_change_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("STRONGROOM_SANDBOX_CACHE", str(tmp_path))
    tmp_path.chmod(0o777)
    with pytest.raises(PermissionError, match="others can change"):
        testing.installed_python()


def test_compiled_file_that_others_can_change_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("STRONGROOM_SANDBOX_CACHE", str(tmp_path))
    (file := testing.cached_file()).touch()
    file.chmod(0o666)
    with pytest.raises(PermissionError, match="others can change"):
        testing.cached_file()
