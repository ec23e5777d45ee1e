import json
import re
import shutil

import pytest

from tests.custody.tools import Token, Vault, with_the_workers_cache
from tests.gateway.conftest import cage, server  # noqa: F401
from tests.lifecycle.conftest import do, key  # noqa: F401
from tests.site import Site, free_port


@pytest.fixture(scope="package")
def vault(tmp_path_factory):
    made = Vault(tmp_path_factory.mktemp("vault"))
    try:
        yield made.prepare()
    finally:
        made.process.kill()
        made.process.wait()


@pytest.fixture(scope="module")
def token(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOFTHSM2_CONF", str((folder := tmp_path_factory.mktemp("hsm")) / "conf"))
        yield Token(folder)


@pytest.fixture
def restore(site, template, do, key, tmp_path):  # noqa: F811
    """Restores a backup of `site` elsewhere. Unless that fails, starts it and lifts the holds."""
    (tmp_path / "new").mkdir()
    new, address = Site(tmp_path / "new"), f"127.0.0.1:{free_port()}"

    def run(backup, *serving, code=0):
        options = "--identity", key.path, "--fingerprint", backup["fingerprint"]
        said = do("restore", backup["file"], *options, "--listen", address, site=new, code=code)
        if code:
            assert not list(new.home.glob("*"))
            return said.text
        profile = shutil.copytree(site.home / "profiles", new.home / "profiles") / "admin.json"
        profile.write_text(json.dumps(json.loads(profile.read_text()) | {"address": address}))
        new.script_agent = site.script_agent
        if "--no-worker" not in serving:
            with_the_workers_cache(new, template)
        unlock = "--code", re.search(r"--code (\w+)", said.out)[1]
        for hold in do("reconfirm", *unlock, "--json", site=new.start(*serving))["holds"]:
            do("reconfirm", hold["digest"][:16], site=new)
        return new

    yield run
    new.stop()
