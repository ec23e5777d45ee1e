import io
import json
import os
import re
import subprocess
import sys
from functools import partial

import pyrage
import pytest

from strongroom_host.broker.core.records.catalog import Dataset
from tests import naming
from tests.cli.test_help import nouns
from tests.site import Site, write_files


@pytest.fixture(scope="module", autouse=True)
def echo(site):
    source = """
        def main(ctx):
            print("\\x1b[2Jcleared")
            return b"\\x00\\xff" if ctx.task == "bytes" else ctx.task
    """
    site.grant(site.dataset(name="ledger"), site.agent(source, name="echo"))
    write_files(
        site.folder, {"latin1.json": b'"\xe9"', "huge.json": b" " * (3 << 20), "x.csv": "x"}
    )
    (site.folder / "empty").mkdir()


RUN = ("run", "echo", "--input", "ledger")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_task_from_a_file_or_stdin(site, command, monkeypatch, tmp_path, encoding):
    task = {"name": "Zo\u00eb", "big": 2**70}
    data = f"{json.dumps(task, ensure_ascii=False)}\r\n".encode(encoding)
    write_files(tmp_path, {"task.json": data})
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    for source in ("@task.json", "-"):
        assert command(*RUN, "--task", source, "--json", site=site)["result"] == task


def test_result_goes_to_stdout_and_notices_to_stderr(site):
    done = site.cli(*RUN, "--task", "-", stdin=b'{"a": [1], "b": {}}')
    assert json.loads(done.stdout) == {"a": [1], "b": {}}
    assert b"ledger@1" in done.stderr
    assert b"SIMULATED" in done.stderr


def test_bytes_are_raw_when_piped_and_base64_in_json(site):
    assert site.cli(*RUN, "--task", '"bytes"').stdout == b"\x00\xff"
    run = site.json(*RUN, "--task", '"bytes"')
    assert (run["result"], run["result_format"]) == ("AP8=", "bytes")


def test_result_sealed_to_a_recipient(site):
    identity = pyrage.x25519.Identity.generate()
    sealed = (*RUN, "--task", "[1]", "--recipient", identity.to_public())
    site.cli(*sealed, "--out", "result.age")
    assert pyrage.decrypt((site.folder / "result.age").read_bytes(), [identity]) == b"[1]"
    assert site.json(*sealed)["result"].startswith("-----BEGIN AGE ENCRYPTED FILE-----")
    assert "AGE-SECRET" not in site.cli(*RUN, "--recipient", identity, code=2).text


def test_out_writes_through_a_link_or_a_pipe(site):
    (site.folder / "link").symlink_to("target")
    site.cli(*RUN, "--task", "[3]", "--out", "link")
    assert (site.folder / "target").read_text() == "[3]"
    os.mkfifo(site.folder / "pipe")
    with subprocess.Popen(["cat", site.folder / "pipe"], stdout=subprocess.PIPE) as reader:
        site.cli(*RUN, "--task", "[4]", "--out", "pipe")
        assert reader.stdout.read() == b"[4]"


@pytest.mark.slow
def test_detached_run_is_listed_shown_and_collected(site, command):
    runs = partial(command, "runs", site=site)
    run_id = command(*RUN, "--task", "[2]", "--detach", site=site).out.strip()
    assert runs("result", run_id, "--json")["result"] == [2]
    assert run_id in runs("list", "--state", "succeeded", "--agent", "echo").text
    assert runs("list", "--state", "cancelled", "--json") == {"runs": []}
    shown = runs("show", run_id, "--json")
    assert (shown["state"], shown["backend"]) == ("succeeded", site.backend)
    assert shown["simulated"] is True
    assert "UpToDate" in runs("show", run_id).text
    assert runs("logs", run_id).out == "\\x1b[2Jcleared\n"


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("agent list", "echo"),
        ("agent show echo", "mrsigner"),
        ("dataset list", "ledger"),
        ("dataset show ledger", "SIZE BYTES"),
        ("identity list", "embedded-worker"),
        ("policy show", "resource is Dataset"),
        ("policy show --schema", "tcb_status"),
        ("status", "SIMULATED"),
        ("base show", "cryptography"),
        ("custody show", "master key"),
        ("dataset files ledger@1", "SIZE BYTES"),
        ("dataset grants ledger", "admin may run echo"),
        ("identity show", "admin, owner"),
        ("identity show embedded-worker", "worker"),
        ("image show echo", "agent.py, pyproject.toml"),
        ("keys show log@1", "current"),
        ("log show 1", "previous"),
        ("policy list", "ledger"),
        ("trust show", "fingerprint"),
    ],
)
def test_listings_in_words_and_in_json(site, command, typed, said):
    assert said in command(*typed.split(), site=site).out
    assert command(*typed.split(), "--json", site=site)


def test_show_finds_what_was_just_made(site, command):
    site.cli("secret", "add", "key", stdin=b"sesame")
    command(
        "grant",
        "secret:key",
        "--release",
        "--mrenclave",
        "ab" * 32,
        "--expires",
        "2099-01-01",
        site=site,
    )
    shown = command("secret", "show", "key", "--json", site=site)
    assert [(it["mrenclave"], it["until"]) for it in shown["grants"]] == [
        ("ab" * 32, "2099-01-01T00:00:00Z")
    ]
    assert "sesame" not in str(shown)
    command("pool", "set", "echo", "--ceiling", 3, site=site)
    assert command("pool", "show", "echo", "--json", site=site)["ceiling"] == 3
    pinned = command("trust", "export", "trust.json", "--json", site=site)["fingerprint"]
    assert command("trust", "show", "trust.json", "--json")["fingerprint"] == pinned


def test_owner_is_shown_only_their_own_policies_and_entries(site, command, monkeypatch):
    def ask(*words, **options):
        return command(*words, "--as", "olga", "--json", site=site, **options)

    command("identity", "add", "olga", "--role", "owner", site=site)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"x")))
    ask("secret", "add", "hers")
    assert [it["of"] for it in ask("policy", "list")["policies"]] == ["(operator)", "secret:hers"]
    command("identity", "add", "ops", "--role", "admin", site=site)
    assert command("secret", "show", "hers", "--as", "ops", "--json", site=site)["grants"] is None
    own = ask("log", "list")["entries"][-1]
    assert ask("log", "show", own["index"]) == own
    assert ask("log", "show", 0, code=2)["error"]["code"] == "NOT_FOUND"


def test_export_of_an_identity_overwrites_only_when_told(site, command, tmp_path):
    write_files(tmp_path, {"pem/key.pem": "another's", "me.p12": "another's"})
    for options in (["--out", "pem"], ["--out", "me.p12", "--format", "pkcs12"]):
        assert "--replace" in command("identity", "export", *options, code=2, site=site).text
    assert [it.read_text() for it in (tmp_path / "pem").iterdir()] == ["another's"]
    command("identity", "export", "--out", "pem", "--replace", site=site)
    assert "PRIVATE KEY" in (tmp_path / "pem/key.pem").read_text()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("run e", "echo"),
        ("run echo --input l", "ledger"),
        ("status --as ad", "admin"),
        ("run --as x e", ""),
    ],
)
def test_tab_offers_names(site, command, monkeypatch, typed, offered):
    monkeypatch.setenv("_STRONGROOM_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"strongroom {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    assert command(site=site).text == f"{offered}\n"


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("payee;value\r\nacme;1,5\r\n".encode("utf-8-sig"), "semicolons"),
        ("payee\tvalue\r\n".encode("utf-16"), "tabs"),
        ("payee,value\r\nZo\u00eb,1\r\n".encode("cp1252"), "not UTF-8 (see byte 15)"),
        (b"", "is empty"),
        (("payee,value;net\r\n" + "\u00eb" * 40_000).encode(), ""),
    ],
    ids=["semicolons", "tabs", "windows-1252", "empty", "plain"],
)
def test_owner_is_told_what_a_spreadsheet_did_to_a_ledger(site, command, tmp_path, data, said):
    write_files(tmp_path, {"Book1.CSV": data})
    text = command("dataset", "add", "ledger", "Book1.CSV", site=site).text
    assert said in text
    assert ("Warning" in text) == bool(said)


def test_invited_author_logs_in_from_a_file_and_is_told_how_to_ask(site, command, tmp_path):
    token = command("identity", "add", "dev", "--role", "author", "--invite", site=site).out
    write_files(tmp_path, {"token.txt": token.encode("utf-16")})
    assert "It is the default" in command("login", "token.txt").out
    assert "grant request ledger" in command("grant", "ledger", "--agent", "echo", code=3).text


def test_newest_entry_is_listed_with_names_from_older_ones(site, command):
    command(*RUN, site=site)
    assert re.search(
        "admin .* echo", command("log", "list", "--limit", 1, "--agent", "echo", site=site).out
    )


def test_progress_is_drawn_only_on_a_terminal(site, command, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    add = "dataset", "add", "ledger", site.folder / "x.csv"
    piped = command(*add, site=site)
    assert piped.text == piped.out
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    drawn = command(*add, site=site)
    assert re.search(r"Sealing ledger.*m([\d.]+)/\1 KiB", drawn.text)
    assert re.fullmatch(r"Sealed ledger@\d: .*\n", drawn.out)


@pytest.mark.parametrize(
    ("typed", "code", "said"),
    [
        ("dataset add new missing.csv", "INVALID_ARGUMENT", "missing.csv"),
        ("dataset add new empty", "INVALID_ARGUMENT", "no files"),
        ("dataset add Bad x.csv", "INVALID_ARGUMENT", "lower-case"),
        ("dataset add ./x.csv ledger", "INVALID_ARGUMENT", "not a valid dataset name"),
        ("agent add missing", "INVALID_ARGUMENT", "does not exist"),
        ("agent add empty", "INVALID_ARGUMENT", "no pyproject.toml"),
        ("run ecoh", "NOT_FOUND", "Did you mean 'echo'?"),
        ("run echo --input ledger=legder", "NOT_FOUND", "Did you mean 'ledger'?"),
        ("run echo --input ledger@x", "INVALID_ARGUMENT", "ledger@2"),
        ("run echo --input ledger --input ledger", "INVALID_ARGUMENT", "twice"),
        ("run echo --task {over:5}", "INVALID_ARGUMENT", "line 1 column 2"),
        ("run echo --task {over:5}", "INVALID_ARGUMENT", "removed the double quotes"),
        ("run echo --task {\u201cover\u201d:5}", "INVALID_ARGUMENT", "curly quotes"),
        ("run echo --task latin1.json", "INVALID_ARGUMENT", "put @ before"),
        ("run echo --task @x.csv", "INVALID_ARGUMENT", "no text before or after"),
        ("run echo --task=", "INVALID_ARGUMENT", "The task is empty"),
        ("run echo --task @missing.json", "INVALID_ARGUMENT", "missing.json"),
        ("run echo --task @latin1.json", "INVALID_ARGUMENT", "UTF-8"),
        ("run echo --task @huge.json", "TOO_LARGE", "1,048,576"),
        ("run echo --out missing/result", "INVALID_ARGUMENT", "no folder"),
        ("run echo --as nobody", "NOT_SET_UP", "admin"),
        ("run echo --as admn", "NOT_SET_UP", "Did you mean 'admin'?"),
        ("run list", "NOT_FOUND", "`strongroom runs list`"),
        ("identity show admn", "NOT_FOUND", "Did you mean 'admin'?"),
        ("keys show lgo@1", "NOT_FOUND", "Did you mean 'log@1'?"),
        ("collateral show none", "NOT_FOUND", "collateral list"),
        ("log show 99999", "NOT_FOUND", "no entry 99999"),
        ("run echo --frobnicate", "INVALID_ARGUMENT", "strongroom run --help"),
        ("runs show run-0", "NOT_FOUND", "runs list"),
        ("grant ledger --agent echo --to nobody", "NOT_FOUND", "nobody"),
        ("grant ledger --agent echo --expires 2020-01-01", "INVALID_ARGUMENT", "future"),
        ("grant ledger --agent echo --expires 01/02/2030", "INVALID_ARGUMENT", "2027-01-31"),
        ("grant ledger --agent echo --max-result big", "INVALID_ARGUMENT", "KiB"),
        ("serve --backend magic", "INVALID_ARGUMENT", "process"),
        ("init --listen 7443 --as other", "INVALID_ARGUMENT", "HOST:PORT"),
    ],
)
def test_bad_input_gets_a_sentence_and_a_hint(site, command, monkeypatch, typed, code, said):
    if "--to nobody" in typed:
        naming.skip_if_sealed(site)
    monkeypatch.chdir(site.folder)
    error = command(*typed.split(), "--json", code=2, site=site)["error"]
    assert error["code"] == code
    assert said in f"{error['message']} {error['hint']}"
    assert error["hint"]
    assert "\n" not in error["message"]
    assert [dataset.name for dataset in site.records(Dataset)] == ["ledger"]


@pytest.mark.slow
def test_broker_down_or_never_made(own_site, tmp_path):
    said = own_site.cli("run", "echo", code=1).text
    assert said == (
        f"Error: The broker at {own_site.address} cannot be reached.\n"
        "Hint: Start the broker with `strongroom serve`.\n"
    )
    own_site.cli("status", "--wait", "0.2", code=1)
    for command in ("status", "serve"):
        assert "strongroom init" in Site(tmp_path / "home").cli(command, code=2).text


def test_client_commands_load_nothing_that_needs_linux(site):
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pyseccomp", "strongroom_host"]))
sys.argv[1:] = {list(RUN)}
from strongroom_cli.main import main
main()
"""
    assert subprocess.check_output([sys.executable, "-c", code], env=site.env) == b"{}\n"


def test_every_command_has_help_where_the_host_cannot_be_imported():
    code = """
import sys
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pyseccomp", "strongroom_host"]))
from strongroom_cli.catalogue import every_command
print(*dict(every_command()), sep=",")
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert {"identity add", "dataset destroy", "serve"} <= {*loaded.split(",")}


def test_tab_completes_the_dataset_after_an_inputs_name(site, command, monkeypatch):
    name = site.dataset(name="zz-tab")
    monkeypatch.setenv("_STRONGROOM_COMPLETE", "complete_bash")
    for words in (["a", "=", "zz-t"], ["a", "=", "b", "--input", "c", "="]):
        monkeypatch.setenv("COMP_WORDS", "\n".join(["strongroom", "run", "x", "--input", *words]))
        monkeypatch.setenv("COMP_CWORD", str(3 + len(words)))
        assert name in command(site=site).text.split()
    monkeypatch.setenv("_STRONGROOM_COMPLETE", "complete_zsh")
    monkeypatch.setenv("_TYPER_COMPLETE_ARGS", "strongroom run x --input a=zz-t")
    assert f"a={name}" in command(site=site).text


def test_every_noun_lists_what_it_has(site, command):
    command("steward", "init", "--simulation", "--name", "bank", site=site)
    for noun in nouns() - {"quote"}:  # quotes are files, of which the broker keeps no list
        assert "\n  list " in command(noun, "--help").out
        assert command(noun, "list", "--json", site=site)


def test_logs_that_lost_their_start_say_so(site, command):
    site.grant(data := site.dataset(), site.scripted(), diagnostics=True)
    short, long = (site.run(f"print('x' * {size})", data).run_id for size in (10, 300_000))
    assert "Only the last" not in command("runs", "logs", short, site=site).text
    assert "Only the last 256 KiB" in command("runs", "logs", long, site=site).text


def test_profile_and_json_hold_for_one_command_only(site, command):
    name = site.identity("auditor").name
    assert command("identity", "show", "--as", name, "--json", site=site)["name"] == name
    assert re.search(r"^name +admin$", command("identity", "show", site=site).out, re.MULTILINE)
