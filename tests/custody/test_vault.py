"""One broker that was made with its master key in Vault."""

import math
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import tomli_w

from strongroom import Client
from strongroom_host.custody.settings import VaultSettings
from strongroom_host.custody.vault import Vault
from strongroom_proto.limits import MAX_SECRET
from strongroom_proto.v1.secret_pb2 import CreateSecretRequest
from tests.custody.tools import (
    LEASE,
    POLICY,
    READ,
    on_disk,
    status,
    versions,
    with_the_workers_cache,
)
from tests.lifecycle.tools import logged, members, opened
from tests.outside import script
from tests.site import Site, eventually, fails, free_port, unique
from tests.spoils import REPORT, World

pytestmark = pytest.mark.slow

ENCLAVE = "--release", "--mrenclave", REPORT.mrenclave.hex()


@pytest.fixture(scope="module")
def site(template, tmp_path_factory, vault, key):
    own = vault.settings(kv_mount="secret", kv_prefix="strongroom")
    custody = {"master_key": "vault", "lease_seconds": LEASE, "vault": own}
    site, listen = Site(tmp_path_factory.mktemp("site")), f"127.0.0.1:{free_port()}"
    (site.folder / "custody.toml").write_text(tomli_w.dumps({"custody": custody}))
    site.cli("init", "--simulation", "--listen", listen, "--custody", "custody.toml")
    with_the_workers_cache(site, template).configure(backup_recipients=[key.recipient])
    site.token_file, site.simulated = Path(own["token_file"]), site.vendor()
    try:
        yield site.start()
    finally:
        site.stop()


@contextmanager
def with_token(site, token):
    def put(text):
        (draft := site.token_file.with_suffix(".new")).write_text(text)
        draft.replace(site.token_file)

    before = site.token_file.read_text()
    put(token)
    try:
        yield
    finally:
        put(before)


def release(site, resource):
    with Client(home=site.home) as client:
        quote = World(site.simulated).quote
        return client.release(resource, quote=lambda it: quote(report_data=it))


def refer(do, reference, *options):
    do("secret", "add", name := unique("key"), "--vault", reference, *options)
    return name


def header(secret):
    return "--header", f"X-Key: {{secret:{secret}}}"


def test_broker_runs_with_no_key_and_no_token_in_its_folder(site, do):
    assert site.run(READ, site.granted(b"kept")).result == "kept"
    assert "under vault key transit/strongroom:v" in do("custody", "status").out
    assert not (site.home / "broker/master-keys.json").exists()
    assert site.token_file.read_bytes().strip() not in on_disk(site)


def test_sealed_vault_stops_every_release_after_the_lease_until_it_is_unsealed(
    site, do, vault, cage, server
):
    secret = f"secret:{cage.secret(b'value')}"
    for it in (secret, cage.data):
        do("grant", it, *ENCLAVE)
    # The cached token key could sign for this one, which needs no stored secret.
    cage.allow(server.url, "--header", "Authorization: Bearer {jwt}")
    earlier = site.run(READ, cage.data).run_id
    wait = f"call('{server.url}/hold')\n"
    calling = site.begin(script(f"{wait}call('{server.url}/leak')"), cage.data)
    returning = site.begin(script(f"{wait}return 1"), cage.data)
    eventually(lambda: len(server.seen) == 2)

    with vault.sealed():
        assert release(site, secret).secret == b"value"
        eventually(lambda: logged(site, "custody.lost"))
        before = len(site.log())
        server.go_on.set()
        for run in (calling, returning):
            assert site.ended(run).error.reason == "CUSTODY_UNAVAILABLE"
        for attempt in (
            lambda: site.run(READ, cage.data),
            lambda: site.read(earlier, "result"),
            lambda: release(site, secret),
            lambda: release(site, cage.data),
            lambda: cage.secret(b"another"),
            site.dataset,
        ):
            with fails("CUSTODY_UNAVAILABLE"):
                attempt()
        mcp = "tools", f"{server.url}/mcp", "--mcp", "--header", "Authorization: Bearer {jwt}"
        for words in (
            ["status"],
            ["custody", "rotate"],
            ["keys", "rotate", "log"],
            ["destination", "add", *mcp],
        ):
            assert do(*words, "--json", code=1)["error"]["code"] == "CUSTODY_UNAVAILABLE", words
        assert "Vault is sealed" in do("custody", "status", code=1).out
        assert cage.verify(earlier)
        assert [it.path for it in server.seen] == ["/hold"] * 2
        kinds = {it["kind"] for it in site.log()[before:]}
        assert "run.failed" in kinds
        assert not kinds & {"run.released", "run.succeeded", "key.released", "gateway.permitted"}

    eventually(lambda: logged(site, "custody.regained"))
    assert site.run(READ, cage.data).result == "data"
    assert not do("status", "--json")["warnings"]


def test_destination_secret_is_read_from_vault_and_never_stored(site, do, vault, cage, server):
    folder, first, second = status(site).secrets_folder, unique("first"), unique("second")
    vault.put(folder, "team/pay", api_key=first)
    cage.allow(server.url, *header(secret := refer(do, "team/pay#api_key")))
    code = f"return call('{server.url}/echo')"
    assert first not in str(cage.run(code))
    assert server.seen[-1].headers["x-key"] == first
    assert "team/pay#api_key" in re.sub(r"\s", "", do("secret", "list").out)

    server.seen.clear()
    vault.put(folder, "bad", lines="a-long-line\r\nX-More: 1", large="x" * (MAX_SECRET + 1))
    for field in ("absent", "large", "lines"):
        do("secret", "add", secret, "--replace", "--vault", f"bad#{field}")
        status_code, body = cage.run(code)
        assert status_code >= 500, body
        assert ("CUSTODY_UNAVAILABLE" in str(body)) == (field != "lines"), body
        assert folder not in str(body)
    assert not server.seen
    assert f"no text in the field 'absent' of {folder}/bad" in site.output

    do("secret", "add", secret, "--replace", "--vault", "team/pay#api_key")
    vault.put(folder, "team/pay", api_key=second)
    eventually(lambda: cage.run(code) and server.seen[-1].headers["x-key"] == second)
    assert not re.search(f"{first}|{second}".encode(), on_disk(site))


def test_reference_stays_in_its_owners_folder_and_is_never_released(site, do, vault, server):
    other, mine = site.identity("admin", "owner").name, status(site).secrets_folder
    vault.put(mine, "mine", key="only-for-the-first-owner")
    secret, my_id = refer(do, "mine#key"), mine.rpartition("/")[2]
    add = "destination", "add", "theirs", server.url, "--as", other, "--json"
    for path in ("mine", f"{my_id}/mine"):
        theirs = refer(do, f"{path}#key", "--as", other)
        error = do(*add, *header(theirs), code=2)["error"]
        assert f"{status(site, other).secrets_folder}/{path}" in error["message"]
    assert do(*add, *header(secret), code=3)["error"]["code"] == "ACCESS_REFUSED"
    for path in (f"../{my_id}/mine", f"a/../../{my_id}/mine", "%2e%2e/a", "/a", "a?b", "a\n", ""):
        request = CreateSecretRequest(name="out", vault={"path": path, "field": "key"})
        with fails("INVALID_ARGUMENT"), site.connect(other) as broker:
            broker.secrets.CreateSecret(request)

    do("grant", f"secret:{secret}", *ENCLAVE)
    with fails("ACCESS_REFUSED", "only destinations can use it"):
        release(site, f"secret:{secret}")


def test_token_that_may_not_rotate_waits_for_vaults_operators(site, do, vault):
    before = status(site).current
    with with_token(site, vault.token(re.sub(r".*/rotate.*", "", POLICY))):
        assert "vault write -f transit/keys/strongroom/rotate" in (
            do("custody", "rotate", code=1).text
        )
        assert status(site).current == before
        vault.write("transit/keys/strongroom/rotate")
        assert do("custody", "rotate", "--json")["current"]["custody_key"] != before.custody_key
    assert versions(site) == {before.version + 1}


def test_token_is_renewed_before_it_expires(site, vault):
    def described(token):
        return vault.write("auth/token/lookup", token=token)["data"]

    with with_token(site, token := vault.token(ttl="6s")):
        would_expire = described(token)["creation_time"] + 6
        eventually(lambda: described(token).get("last_renewal_time", 0) > would_expire, 30)
        assert site.run(READ, site.granted(b"kept")).result == "kept"
    assert "not renewed" not in site.output


@pytest.mark.parametrize(
    ("terms", "said"),
    [
        ({"policy": re.sub(".*renew-self.*", "", POLICY)}, "not renewed.*renew-self with HTTP 403"),
        ({"ttl": "12s", "explicit_max_ttl": "12s"}, "reaches its maximum life"),
    ],
    ids=["not permitted", "near its end"],
)
def test_token_that_cannot_be_kept_alive_is_reported_while_it_works(site, do, vault, terms, said):
    with with_token(site, vault.token(**terms)):
        eventually(lambda: re.search(said, site.output))
        do("custody", "status")


def test_token_of_a_kind_that_is_not_renewable_is_left_as_it_is(vault):
    for token in (vault.root, vault.token(renewable=False), vault.token(type="batch")):
        Path((settings := vault.settings())["token_file"]).write_text(token)
        assert Vault(VaultSettings(**settings)).renew_token() == math.inf


def test_backup_leaves_out_a_token_that_is_kept_in_the_brokers_folder(site, do, key):
    folder = site.home / "broker"
    (folder / "notes").write_text("Any other file is kept.")
    site.token_file.rename(inside := folder / "token")
    site.token_file.symlink_to(inside)
    try:
        archive = opened(Path(do("backup", "b.age", "--json")["file"]), key)
    finally:
        inside.replace(site.token_file)
    assert "broker/notes" in members(archive)
    assert site.token_file.read_bytes().strip() not in archive


def test_backup_opens_only_while_vault_has_the_key_of_its_time(site, do, vault, restore):
    run = site.run(READ, site.granted(b"restored")).run_id
    backup = do("backup", "b.age", "--json")
    newest = do("custody", "rotate", "--json")["current"]["custody_key"].rpartition(":v")[2]
    vault.write("transit/keys/strongroom/config", min_decryption_version=int(newest))
    assert "too old" in (said := restore(backup, code=1))
    assert "min_decryption_version" in said
    assert site.read(run, "result") == b'"restored"'
    vault.write("transit/keys/strongroom/config", min_decryption_version=1)
    assert restore(backup, "--no-worker").read(run, "result") == b'"restored"'
