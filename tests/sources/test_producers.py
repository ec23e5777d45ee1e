"""Commands and streams, with no broker."""

import io
import socket
import subprocess
import sys
from contextlib import ExitStack
from http.client import HTTPResponse

import psutil
import pytest

from strongroom._datasets.sources import kinds
from tests.shared import CHECKOUT
from tests.site import eventually, fails, gone
from tests.sources.tools import read


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("echo rows; exit 3", "exit status 3"),
        ("echo rows; exec >&-; exit 4", "exit status 4"),
        ("echo rows; kill -KILL $$", "signal 9"),
        ("(echo rows; exit 5) | cat", "exit status 5"),
        ("false; echo rows", "exit status 1"),
        ("yes | head -1", "exit status 141"),
        ("echo no such table >&2; exit 1", "stderr: 'no such table'"),
        ([sys.executable, "-c", "print('rows'); 1/0"], "ZeroDivisionError"),
    ],
)
def test_command_that_fails_in_any_way_is_an_error(command, said):
    with fails("INTERRUPTED", said):
        read(command=command)


@pytest.mark.parametrize(
    "command",
    ["PGPASSWORD=sesame false", "PGPASSWORD=sesame psql (", ["no-such-program", "sesame"]],
)
def test_error_does_not_repeat_the_command(command):
    with pytest.raises(Exception, match="The command") as caught:
        read(command=command)
    assert "sesame" not in repr(caught.value)


def test_list_of_arguments_meets_no_shell():
    assert read(command=["echo", "$HOME; `id` *"]).data == b"$HOME; `id` *\n"


def test_command_cannot_prompt_and_what_it_says_comes_back():
    got = read(command="cat; (: </dev/tty) 2>&- || echo no terminal; seq 20000 >&2")
    assert got.data == b"no terminal\n"
    assert len(got.said) == 20_000
    assert got.warnings[0].endswith("stderr: '19996' '19997' '19998' '19999' '20000'")


def test_upload_that_ends_early_stops_every_stage():
    command = "(echo $BASHPID; head -c 2000000 /dev/zero; exec sleep 600) | cat"
    with ExitStack() as stack:
        (output,) = kinds.of_command("sleep 600 & echo $!; " + command, stack, print).files.values()
        reader = output.open("rb")
        stages = [psutil.Process(int(reader.readline())) for _ in range(2)]
    eventually(lambda: all(map(gone, stages)), 5)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"command": "true"}, "Nothing came from the command"),
        ({"command": " "}, "is empty"),
        ({"source": io.BytesIO()}, "Nothing came from the stream"),
        ({"source": ""}, "path is empty"),
        ({"source": "no-such-file"}, "No such file"),
        ({"source": "gs://bucket/key"}, "only from s3://"),
        ({"source": ["a.csv"]}, "of the type list"),
        ({"source": iter(["a.csv"])}, "gave str"),
    ],
)
def test_nothing_or_the_wrong_thing_is_refused(given, said):
    with fails("INVALID_ARGUMENT", said):
        read(**given)


def test_short_reads_and_text_give_all_the_bytes_and_the_stream_stays_open():
    class Dripping(io.BytesIO):
        def read(self, size):
            return super().read(1)

    assert read(stream := Dripping(b"PAR1 and more")).data == b"PAR1 and more"
    assert not stream.closed
    assert read(io.StringIO("Zoë\r\n")).data == "Zoë\r\n".encode()
    assert read(iter([b"a", b"", bytearray(b"b")])).data == b"ab"


def test_stream_with_nothing_ready_has_not_ended():
    ours, theirs = socket.socketpair()
    with ours, theirs, ours.makefile("rb", buffering=0) as stream:
        theirs.sendall(b"half")
        ours.setblocking(False)
        with fails("INVALID_ARGUMENT", "gave NoneType"):
            read(stream)


def test_http_response_that_is_cut_has_not_ended():
    ours, theirs = socket.socketpair()
    with ours, HTTPResponse(ours) as response:
        with theirs:
            theirs.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nhalf")
        response.begin()
        with fails("INTERRUPTED", "6 bytes early"):
            read(response)


def read_as_stdin(stream):
    program = "from tests.sources.tools import read; print(read('/dev/stdin').data.decode())"
    argv = [sys.executable, "-c", program]
    return subprocess.check_output(argv, stdin=stream, cwd=CHECKOUT).strip()


def test_stdin_may_be_a_socket_as_node_gives_its_children():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"rows")
        ours.shutdown(socket.SHUT_WR)
        assert read_as_stdin(theirs) == b"rows"


def test_what_a_script_has_already_read_of_stdin_is_left_out(tmp_path):
    (tmp_path / "export").write_bytes(b"title\nrows")
    with (tmp_path / "export").open("rb", buffering=0) as file:
        file.readline()
        assert read_as_stdin(file) == b"rows"
