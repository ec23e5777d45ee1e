"""A real Vault on loopback, a SoftHSM token, and brokers that use them."""

import os
import re
import secrets
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pkcs11
import requests

from strongroom_proto.v1.custody_pb2 import GetCustodyRequest
from tests.shared import CHECKOUT, lacking, program
from tests.site import eventually, free_port, unique

LEASE = 3  # any less, and a busy machine could miss a renewal
READ = "return ctx.open('data').read()"
MANUAL = (CHECKOUT / "docs/reference/keys-and-identities.md").read_text()
POLICY = re.findall(r"```hcl\n(.*?)```", MANUAL, re.DOTALL)[0]


class Vault:
    def __init__(self, folder):
        self.folder, self.root, listen = folder, secrets.token_hex(), f"127.0.0.1:{free_port()}"
        self.address, self.ca = f"https://{listen}", str(folder / "vault-ca.pem")
        options = f"-dev-listen-address={listen}", f"-dev-tls-cert-dir={folder}"
        argv = program("vault"), "server", "-dev-tls", "-dev-no-store-token", *options
        env = {"HOME": str(folder), "VAULT_DEV_ROOT_TOKEN_ID": self.root}
        with (folder / "output").open("w") as output:
            self.process = subprocess.Popen(argv, env=env, stdout=output, stderr=output)

    def prepare(self):
        def announced():
            said = (self.folder / "output").read_text()
            assert self.process.poll() is None, said
            return re.search(r"Unseal Key: (\S+)\n", said)

        self.unseal_key = eventually(announced, 60)[1]
        self.write("sys/mounts/transit", type="transit")
        self.write("transit/keys/strongroom")
        return self

    def write(self, path, **given):
        with requests.Session() as session:
            session.trust_env, session.verify = False, self.ca
            headers = {"X-Vault-Token": self.root}
            reply = session.post(f"{self.address}/v1/{path}", json=given, headers=headers)
        assert reply.ok, reply.text
        return reply.content and reply.json()

    def token(self, policy=POLICY, **terms):
        self.write(f"sys/policies/acl/{(name := unique('policy'))}", policy=policy)
        made = self.write("auth/token/create", policies=[name], no_default_policy=True, **terms)
        return made["auth"]["client_token"]

    def settings(self, **more):
        (path := self.folder / unique("token")).write_text(self.token() + "\n")
        return {"address": self.address, "ca": self.ca, "token_file": str(path)} | more

    def put(self, folder, path, **fields):
        mount, _, rest = folder.partition("/")
        self.write(f"{mount}/data/{rest}/{path}", data=fields)

    @contextmanager
    def sealed(self):
        self.write("sys/seal")
        try:
            yield
        finally:
            self.write("sys/unseal", key=self.unseal_key)


class Token:
    PIN = "the-right-pin"

    def __init__(self, folder):
        """SOFTHSM2_CONF must name the file `conf` in that folder."""
        tool = Path(program("softhsm2-util"))
        modules = sorted(tool.resolve().parent.parent.glob("lib*/softhsm/libsofthsm2.so"))
        self.module = str(modules[0]) if modules else lacking("SoftHSM's module is not installed")
        (folder / "tokens").mkdir()
        (folder / "conf").write_text(f"directories.tokendir = {folder}/tokens\n")
        options = "--free", "--label", "test", "--pin", self.PIN, "--so-pin", os.urandom(8).hex()
        subprocess.run([tool, "--init-token", *options], check=True, capture_output=True)
        self.pin_file = folder / "pin"
        self.pin_file.write_text(self.PIN + "\n")

    def settings(self, **more):
        return {"module": self.module, "token_label": "test", "pin_file": str(self.pin_file)} | more

    @contextmanager
    def found(self):
        try:
            yield pkcs11.lib(self.module).get_token(token_label="test")
        finally:
            with suppress(pkcs11.PKCS11Error):
                pkcs11.unload(self.module)

    def saw_a_wrong_pin(self):
        """Since this was last asked, as the right one clears the flag."""
        with self.found() as token, token.open(user_pin=self.PIN):
            return bool(token.flags & pkcs11.TokenFlag.USER_PIN_COUNT_LOW)


def with_the_workers_cache(site, template):
    """It has the base, which the site's first run would otherwise fetch."""
    subprocess.run(["cp", "-a", template / "workers", site.home], check=True)
    return site


def status(site, profile=None):
    with site.connect(profile) as broker:
        return broker.custody.GetCustody(GetCustodyRequest()).custody


def versions(site):
    """Of the master keys that stored values are under."""
    query = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"
    columns = site.sql(f"{query} WHERE t.type = 'table' AND c.name LIKE 'wrapped%'")
    values = (it for table, name in columns for (it,) in site.sql(f"SELECT {name} FROM {table}"))
    return {int.from_bytes(it[1:5]) for it in values if it}


def on_disk(site):
    files = [it for it in (site.home / "broker").iterdir() if it.is_file()]
    return b"".join(it.read_bytes() for it in files) + site.output.encode()
