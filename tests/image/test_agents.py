"""What goes into an image, and what its measurement covers."""

import os

import pytest
from cryptography.hazmat.primitives import serialization as keys

from strongroom_proto.pem import key_pem, new_key
from strongroom_proto.v1 import agent_pb2
from strongroom_proto.v1.upload_pb2 import UploadPart
from tests.site import fails, pinned, project, unique, write_files

PYPROJECT = '[project]\nname = "a"\n[tool.strongroom]\nentrypoint = "agent:main"\n'


def run(site, agent):
    site.grant("", agent)
    return site.run("", {}, agent).result


@pytest.mark.slow
def test_same_source_has_one_measurement_on_any_broker_with_that_base(site, own_site, tmp_path):
    first = site.agent(name="same")
    folder = project(tmp_path / "elsewhere", name="same")
    os.utime(folder / "agent.py", (0, 0))
    (folder / "agent.py").chmod(0o700)
    assert own_site.start().json("agent", "add", folder)["mrenclave"] == first.mrenclave
    assert site.agent(name="same") == first


def test_each_byte_of_source_and_each_setting_is_measured(site):
    changes = [
        {},
        {"files": {"agent.py": "def main(ctx): pass"}},
        {"files": {"agent.py": "def main(ctx): pass "}},
        {"files": {"empty.txt": ""}},
        {"files": {"other.txt": ""}},
        {"memory": "1025MiB"},
        {"cpus": 2},
        {"threads": 5},
        {"timeout": "6m"},
        {"env": {"MODE": "x"}},
        {"edmm": True},
        {"product_id": 1},
        {"svn": 1},
    ]
    name = unique("agent")
    assert len({site.agent(name=name, **it).mrenclave for it in changes}) == len(changes)


def test_settings_reach_the_agent(site):
    source = """
        import os
        def main(ctx):
            return [os.environ["MODE"], os.environ["OMP_NUM_THREADS"], open("rules/a b.txt").read()]
    """
    agent = site.agent(
        source, files={"rules/a b.txt": "rule"}, cpus=2, env={"MODE": '"$x"\n\u20ac'}
    )
    assert run(site, agent) == ['"$x"\n\u20ac', "2", "rule"]


def test_src_layout_with_packages_and_resources(site):
    files = {
        "src/pkg/__init__.py": "",
        "src/pkg/limit.txt": "9",
        "src/pkg/loose/part.py": "VALUE = 1",
        "src/pkg/run.py": "import importlib.resources, pkgutil, pkg\nfrom .loose import part\n"
        "def go(ctx):\n"
        " limit = (importlib.resources.files('pkg') / 'limit.txt').read_text()\n"
        " return [part.VALUE, limit, [it.name for it in pkgutil.iter_modules(pkg.__path__)]]",
    }
    assert run(site, site.agent(files=files, entrypoint="pkg.run:go")) == [1, "9", ["run"]]


def test_secrets_and_litter_stay_out_and_export_gives_the_rest(do, tmp_path):
    kept = {"helper.py": "", "data/list.csv": "x", "model.onnx": "m"}
    out = {
        ".gitignore": "*.onnx\nsample/\n",
        "sample/ledger.csv": "x",
        ".env": "TOKEN=x",
        "certs/server.txt": key_pem(new_key()),
        ".git/config": "x",
        "venv/pyvenv.cfg": "",
        "venv/lib/x.py": "",
        "__pycache__/agent.cpython-311.pyc": "x",
    }
    folder = project(tmp_path / "in", name="tidy", files=kept | out, include=["*.onnx"])
    said = do("agent", "add", folder).text
    assert "look like secrets: certs/server.txt" in said
    assert "holds model.onnx, data/list.csv" in said
    exported = do("agent", "export", "tidy", tmp_path / "out", "--json")
    assert set(exported["files"]) == {*kept, "agent.py", "pyproject.toml"}
    assert do("agent", "add", tmp_path / "in", "--json")["mrenclave"] == exported["mrenclave"]
    assert (tmp_path / "out/agent.py").read_bytes() == (folder / "agent.py").read_bytes()


def test_private_key_stays_out_however_it_is_saved(site, do, tmp_path):
    pem = key_pem(key := new_key())

    def der(form, encryption):
        return key.private_bytes(keys.Encoding.DER, form, encryption)

    literals = "".join(f"    b{line!r}\n" for line in pem.splitlines(keepends=True))
    out = {
        "conf.py": f"KEY = (\n{literals})",
        "late.ipynb": " " * ((2 << 20) - 30) + pem,
        "wide.txt": pem.encode("utf-16"),
        "pkcs8": der(keys.PrivateFormat.PKCS8, keys.NoEncryption()),
        "locked": der(keys.PrivateFormat.PKCS8, keys.BestAvailableEncryption(b"x")),
    }
    kept = {
        "marks.py": 'MARKS = ["-----BEGIN PRIVATE KEY-----", "-----BEGIN RSA PRIVATE KEY-----"]',
        "zeros.csv": "0,0\n",
        "public": key.public_key().public_bytes(
            keys.Encoding.DER, keys.PublicFormat.SubjectPublicKeyInfo
        ),
    }
    name = site.agent(files=out | kept).name
    exported = do("agent", "export", name, tmp_path / "out", "--json")["files"]
    assert set(exported) == {*kept, "agent.py", "pyproject.toml"}


def test_export_refuses_files_that_are_not_the_measured_ones(site, do, tmp_path):
    agent = site.agent("def main(ctx): return 'to be swapped'")
    (path,) = (
        it
        for it in (site.home / "broker/images").glob("??*")
        if it.is_file() and it.stat().st_size < 99 and b"swapped" in it.read_bytes()
    )
    path.unlink()
    path.write_text("def main(ctx): return 'looks fine'")
    assert (
        "match the image's" in do("agent", "export", pinned(agent), tmp_path / "out", code=3).text
    )
    assert not (tmp_path / "out").exists()


def test_link_out_of_the_project_is_refused(do, tmp_path):
    write_files(tmp_path, {"outside.txt": "x"})
    (project(tmp_path / "agent") / "link.txt").symlink_to(tmp_path / "outside.txt")
    assert "not a plain file within" in do("agent", "add", tmp_path / "agent", code=2).text


def test_only_a_names_authors_add_to_it(site, do):
    name, other = site.agent().name, site.identity("author").name
    with fails("ACCESS_REFUSED"):
        site.agent("def main(ctx): pass", name=name, profile=other)
    do("agent", "share", name, "--with", other, "--as", other, code=3)
    do("agent", "share", name, "--with", other)
    assert site.agent("def main(ctx): pass", name=name, profile=other).author == other
    listed = do("agent", "list", name, "--json")["agents"]
    assert [it["author"] for it in listed] == [other, "admin"]


def test_prefix_must_be_unique(site, do):
    name, seen = unique("agent"), set()
    for number in range(17):
        if (first := site.agent(f"main = {number}", name=name).mrenclave[0]) in seen:
            break
        seen.add(first)
    assert "Give more" in do("agent", "show", f"{name}@{first}", code=2).text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_pyproject_as_windows_saves_it(site, encoding):
    text = PYPROJECT.replace("\n", "\r\n").encode(encoding)
    assert run(site, site.agent("def main(ctx): return 1", files={"pyproject.toml": text})) == 1


@pytest.mark.parametrize(
    ("pyproject", "said"),
    [
        ("[project", "not valid TOML"),
        ("", "needs 'name'"),
        ("project = 1\ntool = 2", "project"),
        ('[project]\nname = "a"', "needs 'entrypoint'"),
        (PYPROJECT.replace('"a"', '"a b"'), "not a valid agent name"),
        (PYPROJECT.replace(":main", ".py"), "MODULE:FUNCTION"),
        (PYPROJECT.replace("agent:", "missing:"), "missing.py"),
        (PYPROJECT + 'memroy = "1GiB"', "no setting 'memroy'"),
        (PYPROJECT + 'memory = "lots"', "like 512KiB or 1GiB"),
        (PYPROJECT + "memory = 512", "128MiB"),
        (PYPROJECT + "cpus = 0", "cpus"),
        (PYPROJECT + 'timeout = "soon"', "duration"),
        (PYPROJECT + 'include = ["*.onnx"]', "matches no file"),
        (PYPROJECT + 'env = {LD_PRELOAD = "x"}', "reserved for the runtime"),
        (PYPROJECT.replace('"a"', '"a"\ndependencies = ["numpy"]'), "does not satisfy"),
        (PYPROJECT.replace("agent:", "json:"), "standard module"),
        (PYPROJECT + f'env = {{BIG = "{"x" * 40_000}"}}', "at most"),
        (PYPROJECT + 'unpacked = ["numpy"]', "not a dependency"),
        (PYPROJECT.replace('"a"', '"a"\nrequires-python = ">=3.99"'), "requires Python >=3.99"),
        (PYPROJECT.replace('"a"', '"a"\nrequires-python = "3.11"'), "range of versions"),
    ],
    ids=range(20),
)
def test_malformed_project_is_explained(site, pyproject, said):
    with fails("INVALID_ARGUMENT", said):
        site.agent(files={"pyproject.toml": pyproject})


@pytest.mark.parametrize(
    "path", ["../lib/libc.so.6", "__pycache__/agent.cpython-311.pyc", "agent.abi3.so"]
)
def test_broker_itself_refuses_files_that_would_escape_review(site, path):
    files = {"pyproject.toml": PYPROJECT.encode(), "agent.py": b"", path: b"x"}
    parts = [it for name in files for it in (UploadPart(file=name), UploadPart(data=files[name]))]
    requests = (
        agent_pb2.CreateAgentVersionRequest(part=it) for it in (*parts, UploadPart(commit=True))
    )
    with fails("INVALID_ARGUMENT"), site.connect() as broker:
        broker.agents.CreateAgentVersion(requests)


@pytest.mark.slow
def test_oversized_agent_is_refused_before_any_upload(own_site, tmp_path):
    with (project(tmp_path / "a") / "model.bin").open("wb") as file:
        file.truncate(9 << 30)
    said = own_site.cli("agent", "add", tmp_path / "a", code=2).text
    assert "largest parts are 'model.bin' (9,663,676,416)" in said


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("x = 1\nimport pandas", r"No module named 'pandas' \(agent.py, line 2\)"),
        ("def main(ctx)", r"SyntaxError.*agent.py, line 1"),
        ("def mian(ctx): pass", "no attribute 'main'"),
        ("main = 1", "not a function"),
    ],
)
def test_agent_that_fails_to_import_is_given_nothing_and_spends_no_run(site, source, said):
    agent, data, caller = site.agent(source), site.dataset(), site.identity("caller").name
    site.grant(data, agent, caller=caller, max_runs=1)
    for _ in range(2):
        with fails("AGENT_IMPORT_FAILED", said) as caught:
            site.run("", data, agent, caller)
    assert "run.released" not in [it["kind"] for it in site.log(caught.value.run_id)]
    assert b"Traceback" in site.read(caught.value.run_id, "diagnostics", caller)
