"""What `init` says of a custody that it cannot use. It leaves no broker."""

import re
import tomllib
from pathlib import Path

import pytest
import tomli_w

from strongroom_host.custody.settings import read_custody
from strongroom_proto.pem import new_key
from tests.custody.tools import POLICY
from tests.shared import CHECKOUT
from tests.site import free_port

pytestmark = pytest.mark.slow

VAULT = {"address": "https://127.0.0.1:1", "token_env": "THE_TOKEN"}
TOKEN = {"module": "/absent.so", "token_label": "test", "pin_env": "THE_PIN"}


def only(name, table, **changes):
    return {"master_key": name, name: {key: it for key, it in (table | changes).items() if it}}


@pytest.fixture
def refusal(command, tmp_path, monkeypatch):
    # A base and an RSA key take a second to make, and nothing here gets as far as using them.
    monkeypatch.setattr("strongroom_attestation.sigstruct.generate_key", new_key)
    monkeypatch.setattr("strongroom_host.image.capture.capture_base", lambda *_, **__: "0" * 64)

    def run(custody, code):
        Path("custody.toml").write_text(tomli_w.dumps({"custody": custody}))
        options = "--simulation", "--custody", "custody.toml", "--json"
        error = command("init", *options, code=code)["error"]
        assert [it.name for it in tmp_path.rglob("*") if it.is_file()] == ["custody.toml"]
        return "{code} {message} {hint}".format(**error)

    return run


@pytest.mark.parametrize(
    ("custody", "said"),
    [
        ({"master_key": "cloud"}, "custody.master_key"),
        ({"master_key": "vault"}, "a table [custody.vault]"),
        ({"vault": VAULT}, "expected master_key"),
        ({"lease_seconds": 0}, "custody.lease_seconds"),
        (only("vault", VAULT, address="http://vault.invalid"), "expected https"),
        (only("vault", VAULT, address="https://a:hush@127.0.0.1:1"), "an address like"),
        (only("vault", VAULT, token="hush"), "custody.vault.token"),
        (only("vault", VAULT, token_file="/token"), "one of token_file and token_env"),
        (only("vault", VAULT, kv_mount="secret"), "both kv_mount and kv_prefix"),
        (only("vault", VAULT, transit_mount="../sys"), "custody.vault.transit_mount"),
        (only("pkcs11", TOKEN, module="here.so"), "an absolute path"),
        (only("pkcs11", TOKEN, pin_env=""), "one of pin_file and pin_env"),
    ],
)
def test_bad_setting_is_named(refusal, custody, said):
    assert said in (found := refusal(custody, 2))
    assert "hush" not in found


def test_vault_that_cannot_be_used_is_explained(refusal, vault):
    (wrong := vault.folder / "wrong").write_text("not-a-token")
    (wide := vault.folder / "wide").write_text(vault.token(POLICY.replace("strongroom", "other")))
    for changes, said in (
        ({"address": f"https://127.0.0.1:{free_port()}"}, "cannot be reached"),
        ({"ca": ""}, "Set `ca`"),
        ({"ca": "/absent.pem"}, "/absent.pem, which cannot be read"),
        ({"token_file": "/absent"}, "/absent cannot be read"),
        ({"token_file": str(wrong)}, "invalid token"),
        ({"token_file": str(wide), "key": "other"}, "transit key exists"),
    ):
        found = refusal(only("vault", vault.settings(), **changes), 1)
        assert found.startswith("CUSTODY_UNAVAILABLE")
        assert said in found


def test_token_that_cannot_be_used_is_explained(refusal, token):
    (wrong := token.pin_file.with_name("wrong")).write_text("a-wrong-pin")
    with token.found():  # so that this process lets go of the module afterwards
        for changes, said in (
            ({"pin_file": str(wrong)}, "refused the PIN"),
            ({"module": "/absent.so"}, "/absent.so"),
            ({"token_label": "other"}, "no token labelled 'other'"),
            ({"pin_file": "", "pin_env": "UNSET_PIN"}, "$UNSET_PIN does not hold a PIN"),
        ):
            found = refusal(only("pkcs11", token.settings(), **changes), 1)
            assert found.startswith("CUSTODY_UNAVAILABLE")
            assert said in found


def test_settings_in_the_manual_are_valid():
    page = (CHECKOUT / "docs/reference/keys-and-identities.md").read_text()
    examples = re.findall(r"```toml\n(\[custody.*?)```", page, re.DOTALL)
    assert len(examples) == 2
    for block in examples:
        chosen = tomllib.loads(block)["custody"]["master_key"]
        assert read_custody(block.encode(), "the manual").master_key == chosen
