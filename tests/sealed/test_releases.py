"""The broker's image, and how one release takes the place of another."""

import json
import subprocess
import tomllib
from contextlib import closing

import pytest

from strongroom_host.image.folder import read_folder
from strongroom_host.steward.home import Home, Token
from tests.forks import COMMAND
from tests.sealed import operator
from tests.site import BEST_JAIL, fails
from tests.stewards import Steward

READ = "return ctx.open('data').read()"


def sealed_table(site):
    return tomllib.loads((site.home / "broker/broker.toml").read_text())["sealed"]


def folder_of(site):
    return site.home / "broker/releases" / sealed_table(site)["release"]


def test_image_passes_lint_and_has_no_way_in(own_site):
    folder = folder_of(own_site)
    assert own_site.json("image", "lint", folder)["findings"] == []
    image = read_folder(folder)
    assert image.mrenclave.hex() == folder.name
    components = json.loads(image.read(image.files["sbom.cdx.json"]))["components"]
    assert {"strongroom", "grpcio", "cedarpy", "python"} <= {each["name"] for each in components}
    index = image.read(image.files["index.tsv"]).decode()
    assert "broker/app/sealed.py" in index
    for absent in ("app/recovery.py", "app/upgrade/", "app/installation.py", "strongroom_cli"):
        assert absent not in index


def test_changed_file_of_the_image_is_not_launched(own_site):
    pack = next(folder_of(own_site).glob("image/packs/wheel-strongroom*"))
    content = pack.read_bytes()
    pack.unlink()
    pack.write_bytes(content[:-1] + b"?")
    assert "does not match the image's manifest" in own_site.cli("serve", code=3).text


def test_upgrade_needs_each_stewards_approval_and_ends_the_release_before(own_site):
    site, (first, second) = own_site.start(), own_site.stewards
    data, old = site.granted(), sealed_table(site)
    site.stop().write_settings(approval_seconds=60.0)
    assert "`strongroom upgrade`" in site.cli("serve", code=3).text
    new = site.json("upgrade", "--jail", BEST_JAIL)["measurement"]

    operator.point_stewards(site.launch().stewards, site.address)
    operator.wait_for_state(site.stewards, f"measurement is {new}, which is not approved")
    assert "--yes" in second.cli("approve", new, "--no-rebuild", code=2).text
    assert "use `steward approve`" in second.cli("serve", "--approve", new, code=2).text
    approved = first.json("approve", new, "--yes", "--jail", BEST_JAIL)
    assert approved["rebuilt"]
    assert approved["changes"] == ["Changed: setting approval_seconds, from 900.0 to 60.0"]
    with fails("STEWARDS_MISSING", "bank-b"):
        site.run(READ, data)
    assert "It was NOT rebuilt" in second.cli("approve", new, "--no-rebuild", "--yes").text
    assert site.wait_until_ready().run(READ, data).result == "data"
    assert site.json("status")["measurement"] == new

    site.stop().write_settings(approval_seconds=900.0, sealed=old)
    operator.point_stewards(site.launch().stewards, site.address)
    operator.wait_for_state(site.stewards, f"is {old['release']}, which is not approved")
    with fails("STEWARDS_MISSING", "bank-a, bank-b"):
        site.run(READ, data)


def test_operators_own_stewards_open_nothing(own_site):
    site, trusted = own_site, {"SSL_CERT_FILE": str(own_site.home / "broker/public-cas.pem")}
    own = Steward(site.folder / "bank-a", site.env | trusted)
    key = own.json("init", "--simulation", "--name", "bank-a")["key"]
    site.write_settings(sealed=sealed_table(site) | {"stewards": [key], "threshold": 1})
    made = site.json("upgrade", "--jail", BEST_JAIL)
    operator.point_stewards(site.launch().stewards, site.address)
    operator.wait_for_state(site.stewards, "is not one of this broker's stewards")
    refused = site.stewards[0].cli("approve", made["measurement"], "--yes", code=3)
    assert "this steward is not among its stewards" in refused.text
    try:
        own.start(made["steward_token"], "--approve", made["measurement"])
        assert site.process.wait(60) == 1
    finally:
        own.stop()
    assert "shares do not open this broker's master key" in site.output


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--stewards", "nonsense"], "is not a steward's key"),
        (["--stewards", "{a},{b}", "--threshold", "1"], "the threshold must be 2, not 1"),
        (["--stewards", "{a},{a}"], "the same name or the same key"),
        (["--threshold", "2"], "Give --stewards too"),
    ],
)
def test_init_refuses_a_council_that_could_not_work(command, tmp_path, options, words):
    keys = {
        name: Steward(tmp_path / name, {}).json("init", "--simulation", "--name", name)["key"]
        for name in "ab"
    }
    options = [option.format(**keys) for option in options]
    assert words in command("init", "--simulation", *options, code=2).text
    assert not (tmp_path / "broker").exists()


def test_first_approval_takes_its_token_from_stdin(own_site):
    steward, sealed = own_site.start().stewards[0], sealed_table(own_site)
    steward.stop()
    with closing(Home(steward.home / "steward")) as home, home.changing() as record:
        record.addresses = []
    approve = "steward", "approve", sealed["release"], "--token", "-", "--no-rebuild", "--yes"
    token = str(Token(own_site.address, sealed["root"])).encode()
    subprocess.run([*COMMAND, *approve], env=steward.env, input=token, check=True)
    assert steward.json("status")["addresses"] == [own_site.address]
