"""A second person rebuilds an image, and sees what its measurement covers."""

import json
import shutil
import sqlite3
import ssl
import subprocess
import zipfile

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator

from strongroom_host.blobs import Blobs
from strongroom_host.image.base import Base
from strongroom_proto.v1.agent_pb2 import ListAgentVersionsRequest
from tests.index import serving, wheel
from tests.site import BEST_JAIL, COMMAND, Site, fails, project

pytestmark = pytest.mark.slow

SOURCE = "import left\n\ndef main(ctx):\n    return left.pick('a')\n"
LEFT = {
    "left/__init__.py": "def pick(x):\n    return x in {'a', 'b', 'c', 'd', 'e'}\n",
    "left/x.dat": "x",
}


@pytest.fixture(scope="module")
def built(site):
    """An agent that the broker has built, and the index that its wheels came from."""
    with serving([wheel("left", files=LEFT), wheel("left", "2.0", files=LEFT)]) as index:
        site.env["UV_DEFAULT_INDEX"] = index.url
        folder = project(site.folder / "aml", SOURCE, "aml", dependencies=["left<2"])
        yield site.json("agent", "add", folder)


@pytest.fixture(scope="module")
def auditor(site, built, tmp_path_factory):
    """Another machine, with no broker, the exported base and a copy of the source."""
    auditor = Site(tmp_path_factory.mktemp("auditor"))
    auditor.env["UV_DEFAULT_INDEX"] = site.env["UV_DEFAULT_INDEX"]
    site.cli("base", "export", built["base"][:12], auditor.folder / "base.zip")
    shutil.copytree(
        site.folder / "aml", auditor.folder / "other place", copy_function=shutil.copyfile
    )
    assert auditor.json("base", "import", "base.zip")["digest"] == built["base"]
    return auditor


@pytest.fixture(scope="module")
def image(auditor, built):
    auditor.cli("image", "build", "other place", "--base", built["base"], "--out", "image")
    return auditor.folder / "image"


def test_same_measurement_for_another_user_folder_umask_zone_locale_and_day(auditor, built):
    env = auditor.env | {
        "TZ": "Pacific/Kiritimati",
        "LC_ALL": "POSIX",
        "PYTHONHASHSEED": "7",
        "PYTHONOPTIMIZE": "2",
    }
    env |= {"STRONGROOM_HOME": str(auditor.folder / "fresh"), "USER": "other"}
    as_another = ["bwrap", "--unshare-user", "--uid", "1234", "--dev-bind", "/", "/"]
    next_year = "import time; now = time.time; time.time = lambda: now() + 3e7; import runpy; "
    next_year += "runpy.run_module('strongroom_cli', run_name='__main__')"
    argv = [
        COMMAND[0],
        "-c",
        next_year,
        "image",
        "build",
        "other place",
        "--base",
        "base.zip",
        "--json",
    ]
    prefix = as_another if BEST_JAIL == "bubblewrap" else []
    said = subprocess.check_output([*prefix, *argv], cwd=auditor.folder, env=env, umask=0o077)
    assert json.loads(said)["mrenclave"] == built["mrenclave"]


def test_same_measurement_in_a_jail_that_mounts_nothing(auditor, built, tmp_path):
    other = Site(tmp_path)  # with no compiled wheels in its cache
    other.env["UV_DEFAULT_INDEX"] = auditor.env["UV_DEFAULT_INDEX"]
    source, base = auditor.folder / "other place", auditor.folder / "base.zip"
    made = other.json("image", "build", source, "--base", base, "--jail", "none")
    assert made["mrenclave"] == built["mrenclave"]


def test_same_installation_makes_the_same_base(auditor, built):
    auditor.env["TZ"] = "Asia/Kathmandu"
    made = auditor.json("base", "make")
    assert (made["digest"], made["simulation_only"]) == (built["base"], built["simulation_only"])
    assert [it["digest"] for it in auditor.json("base", "list")["bases"]] == [built["base"]]


def test_verify_rebuilds_from_source_from_a_folder_or_from_the_broker(site, auditor, built, image):
    by_source = (
        "image",
        "verify",
        built["mrenclave"],
        "--source",
        "other place",
        "--base",
        built["base"],
    )
    for who, command in (
        (auditor, by_source),
        (auditor, ("image", "verify", image)),
        (site, ("image", "verify", "aml")),
    ):
        assert who.json(*command)["mrenclave"] == built["mrenclave"]


def test_verify_fails_and_shows_why_when_the_source_is_other(auditor, image, tmp_path):
    shutil.copytree(auditor.folder / "other place", tmp_path / "a")
    (tmp_path / "a/agent.py").write_text(SOURCE.replace("'a'", "'z'"))
    said = auditor.cli("image", "verify", image, "--source", tmp_path / "a", code=3).text
    assert "+    return left.pick('z')" in said


@pytest.mark.parametrize("relisted", [False, True])
def test_verify_finds_bytecode_that_is_not_of_the_wheel(auditor, image, tmp_path, relisted):
    copy = shutil.copytree(image, tmp_path / "image")
    pack, blobs = copy / "image/packs/wheel-left.code.0", Blobs(tmp_path / "hashes")
    old = blobs.put(pack.read_bytes())
    pack.write_bytes(pack.read_bytes().replace(b"pick", b"leak"))
    for manifest in copy.glob("agent.manifest*") if relisted else ():
        manifest.write_text(manifest.read_text().replace(old, blobs.put(pack.read_bytes())))
    error = auditor.cli("image", "verify", copy, code=3).text
    assert "wheel-left.code.0" in error
    assert ("The rebuild has" in error) == relisted


def test_diff_refuses_a_folder_edited_behind_its_manifest(auditor, image, tmp_path):
    copy = shutil.copytree(image, tmp_path / "image")
    (copy / "image/app/agent.py").write_text("edited")
    assert "'app/agent.py' does not match" in auditor.cli("image", "diff", image, copy, code=3).text


def test_diff_names_settings_packages_and_lines(site, built, image):
    changed = SOURCE.replace("'a'", "'b'")
    folder = project(
        site.folder / "v2",
        changed,
        "aml",
        dependencies=["left"],
        memory="2GiB",
        files={"m.bin": b"\0"},
    )
    site.cli("agent", "add", folder)
    found = site.json("image", "diff", image, "aml")
    settings = {it["name"]: (it["before"], it["after"]) for it in found["settings"]}
    assert settings["sgx.enclave_size"] == ("4096M", "8192M")
    assert [(it["name"], it["before"][:3], it["after"][:3]) for it in found["packages"]] == [
        ("left", "1.0", "2.0")
    ]
    assert [it["name"] for it in found["source"]] == [
        "agent.py",
        "m.bin",
        "pyproject.toml",
        "requirements.lock",
    ]
    said = site.cli("image", "diff", f"aml@{built['mrenclave'][:9]}", "aml").text
    assert "-    return left.pick('a')\n+    return left.pick('b')" in said
    assert site.json("image", "diff", image, f"aml@{built['mrenclave']}")["same"]


def test_sbom_is_cyclonedx_and_finds_who_ships_a_package(site, built):
    site.agent()
    text = site.cli("image", "sbom", f"aml@{built['mrenclave']}").stdout.decode()
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(text) is None
    components = {it["name"]: it for it in json.loads(text)["components"]}
    assert components["left"]["purl"] == "pkg:pypi/left@1.0"
    assert (
        components["left"]["hashes"][0]["content"]
        in (site.folder / "aml/requirements.lock").read_text()
    )
    assert {"python", "cryptography", "strongroom", "libc.so.6"} <= components.keys()
    shipping = site.json("agent", "list", "--package", "Left")["agents"]
    assert {it["name"] for it in shipping} == {"aml"}
    assert (shipping[-1]["mrenclave"], shipping[-1]["package_version"]) == (
        built["mrenclave"],
        "1.0",
    )


def test_packages_are_found_by_usual_name_and_by_version(site, built):
    def shipped(package):
        with site.connect() as broker:
            found = broker.agents.ListAgentVersions(ListAgentVersionsRequest(package=package))
        ours = [it for it in found.agent_versions if it.mrenclave == built["mrenclave"]]
        assert len(ours) <= 1
        return {version for image in ours for version in image.package_versions}

    assert ssl.OPENSSL_VERSION.split()[1] in shipped("OpenSSL") == shipped("libssl")
    assert shipped("sqlite") == shipped("sqlite3>3") == {sqlite3.sqlite_version}
    assert shipped("left==1.0.0") == shipped("left >=1, <2") == {"1.0"}
    assert shipped("left>1") == shipped("zlib<1") == set()
    assert shipped("libc.so.6<1") == {""}
    for wrong in ("left 1.0", "left=1.0", "left[all]", "<2"):
        with fails("INVALID_ARGUMENT", "not a package name"):
            shipped(wrong)


def variant_of(site, digest, path=None, **changes):
    """Exports a base that differs from a real one."""
    blobs = Blobs(site.home / "broker/images")
    fields = json.loads(blobs.read(digest)) | changes
    for name in [path] if path else ():
        fields["layer"]["files"][name] = blobs.put(
            blobs.read(fields["layer"]["files"][name]) + b"\0"
        )
    new = blobs.put(json.dumps(fields).encode())
    with zipfile.ZipFile(site.folder / f"{new}.zip", "w") as archive:
        for name in dict.fromkeys([new, *fields["layer"]["files"].values()]):
            archive.writestr(name, blobs.read(name))
    return site.folder / f"{new}.zip"


def test_broker_builds_only_on_listed_bases_each_byte_of_which_is_measured(own_site):
    site = own_site.start()
    first = site.agent(name="a")
    other = site.json("base", "import", variant_of(site, first.base, "python/python3"))["digest"]
    folder = project(site.folder / "a", name="a")
    site.cli("agent", "add", folder, "--base", other, code=2)
    site.stop()
    site.cli("base", "use", other[:10])
    second = site.start().json("agent", "add", folder)
    assert (second["base"], second["mrenclave"] != first.mrenclave) == (other, True)
    assert (
        site.json("agent", "add", folder, "--base", first.base[:10])["mrenclave"] == first.mrenclave
    )


def test_damaged_base_or_unknown_gramine_is_refused(site, built, auditor):
    data = (auditor.folder / "base.zip").read_bytes()
    stranger = Site(auditor.folder / "stranger")
    stranger.folder.mkdir()
    (stranger.folder / "cut.zip").write_bytes(data[: len(data) // 2])
    assert "not a complete" in stranger.cli("base", "import", "cut.zip", code=2).text

    with (
        zipfile.ZipFile(auditor.folder / "base.zip") as real,
        zipfile.ZipFile(stranger.folder / "x.zip", "w") as fake,
    ):
        for number, name in enumerate(real.namelist()):
            fake.writestr(name, b"swapped" if number else real.read(name))
    assert "listed hash" in stranger.cli("base", "import", "x.zip", code=3).text

    layer = Base.load(Blobs(site.home / "broker/images"), built["base"]).layer
    some = layer.files["python/python3"]
    files = layer.files | {"gramine/libsysdb.so": some, "gramine/libpal.so": some}
    future = variant_of(site, built["base"], gramine="2.0", layer={"files": files, "packed": {}})
    assert (
        "layout of Gramine '2.0' is not known"
        in stranger.cli("base", "import", future, code=1).text
    )
    assert stranger.json("base", "list") == {"bases": []}
