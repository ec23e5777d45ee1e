"""`strongroom.verify`, on what earlier releases wrote. There is no broker and no profile."""

import subprocess
import sys
from pathlib import Path

import pytest

from strongroom import verify
from tests.site import fails

FORMATS = Path(__file__).parent.parent / "formats"
OPTIONS = {"checkpoints": "--checkpoint"}


@pytest.mark.parametrize(
    ("folder", "name", "beside"),
    [
        ("1", "receipt.json", {"disclosure": "transcript.json"}),
        ("1", "receipt.json", {"disclosure": "output.json", "output": "output.txt"}),
        ("1", "receipt.json", {"log": "log.jsonl", "checkpoints": "checkpoint.txt"}),
        ("1", "refusal.json", {}),
        ("4ee9467", "child.json", {"linked": "parent.json"}),
        ("4ee9467", "bundle.zip", {"checkpoints": "checkpoint.txt"}),
    ],
    ids=str,
)
def test_paths_and_bytes_prove_what_the_command_does(command, folder, name, beside):
    file, trust = FORMATS / folder / name, FORMATS / folder / "trust.json"
    paths = {key: FORMATS / folder / value for key, value in beside.items()}
    words = [word for key in paths for word in (OPTIONS.get(key, f"--{key}"), paths[key])]
    printed = command("verify", file, "--trust", trust, *words, "--json")
    read = {key: path.read_bytes() for key, path in paths.items() if key not in ("log", "output")}
    found = verify(str(file), trust, **paths)
    assert found == verify(file.read_bytes(), trust.read_bytes(), **paths | read)
    assert found.details == printed
    assert (found.outcome, found.simulated, found.sealed) == (
        printed.get("outcome", ""),
        True,
        False,
    )


@pytest.mark.parametrize(
    ("changed", "code", "said"),
    [
        ({"require_hardware": True}, "PROOF_INVALID", "Hardware was required"),
        ({"require_sealed": True}, "PROOF_INVALID", "sealed broker was required"),
        ({"trust": FORMATS / "4ee9467/trust.json"}, "PROOF_INVALID", None),
        ({"disclosure": FORMATS / "1/disclosure.json", "result": b""}, "PROOF_INVALID", "result"),
        ({"disclosure": b""}, "INVALID_ARGUMENT", "not JSON"),
        ({"result": b"1"}, "INVALID_ARGUMENT", "needs --disclosure too"),
        ({"image": FORMATS}, "INVALID_ARGUMENT", "not an image"),
        ({"receipt": FORMATS / "4ee9467/bundle.zip", "result": b""}, "INVALID_ARGUMENT", "only"),
        ({"receipt": "no-such.json"}, "INVALID_ARGUMENT", "no-such.json cannot be used"),
        ({"receipt": '{"type": 1}'}, "INVALID_ARGUMENT", "treated as a path"),
        ({"receipt": {"type": 1}}, "INVALID_ARGUMENT", "a path or bytes"),
    ],
    ids=range(11),
)
def test_what_is_not_proved_raises(changed, code, said):
    given = {"receipt": FORMATS / "1/receipt.json", "trust": FORMATS / "1/trust.json"}
    with fails(code, said):
        verify(**given | changed)


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("import strongroom", "grpc google cedarpy cryptography strongroom_host"),
        ("from strongroom import Client", "cedarpy pydantic strongroom_host strongroom_cli"),
        ("from strongroom import verify", "grpc strongroom_host strongroom_cli"),
    ],
)
def test_importing_loads_only_what_is_needed(statement, unwanted):
    argv = [sys.executable, "-c", f"{statement}; import sys; print(*sys.modules)"]
    assert {*subprocess.check_output(argv, text=True).split()} & {*unwanted.split()} == set()
