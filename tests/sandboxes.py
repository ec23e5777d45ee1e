"""Compiling the sandbox takes minutes, so it is done once, in .venv, and lent to every test.

`python -m tests.sandboxes` does it ahead of the tests, by a real build in the jail.
"""

import fcntl
import json
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

from strongroom._agents import agent_versions
from strongroom_enclave.sandbox.testing import cached_file
from strongroom_host.blobs import Blobs
from strongroom_host.image import sandbox
from strongroom_host.image.base import Base
from strongroom_host.image.compiling import JailedCompiler
from strongroom_host.image.layer import Layer
from strongroom_host.image.store import Store
from strongroom_host.jail.walls import Jail, JailKind
from tests.shared import CHECKOUT, lacking
from tests.site import BEST_JAIL

CACHE, WHEELS = CHECKOUT / ".venv/sandbox", CHECKOUT / ".venv/wheels"


@cache
def compiled():
    """The sandbox's files in CACHE. From now on, FakeContext finds the interpreter there too."""
    os.environ["STRONGROOM_SANDBOX_CACHE"] = str(CACHE)
    listing = cached_file().with_suffix(".json")
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not listing.exists():
            files = _compile()
            cached_file().unlink(missing_ok=True)
            cached_file().hardlink_to(CACHE / files[sandbox.COMPILED])
            listing.write_text(json.dumps(files))
    return Layer(json.loads(listing.read_text()))


def lend(site):
    """As if its broker, and the owner's machine, had built an agent with a sandbox before."""
    with site.connect() as broker:
        base = agent_versions.listed_base(broker, "").digest
    for folder in ("broker/images", "images"):
        lend_to_store(site.home / folder, base)
    site.env = site.env | {"UV_FIND_LINKS": str(WHEELS), "UV_OFFLINE": "1"}


def lend_to_store(folder, base):
    layer, blobs = compiled(), Blobs(folder)
    for digest in set(layer.files.values()) - set(os.listdir(folder)):
        try:
            os.link(CACHE / digest, folder / digest)
        except OSError:  # it is on another file system
            shutil.copy(CACHE / digest, folder / digest)
    sandbox.remember(blobs, base, layer)


def _compile():
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        store = Store(Path(scratch))
        base = Base.load(store.blobs, digest := store.make_base(None))
        for name, sha256 in base.sandbox.items():
            if not (WHEELS / name).exists():
                lacking("`make test` has not downloaded the agents' wheels")
            assert store.blobs.put((WHEELS / name).read_bytes()) == sha256
        compiler = JailedCompiler(Jail.prepare(JailKind(BEST_JAIL)), base, store.blobs)
        files = sandbox.install(
            sandbox.check_wheels(base.sandbox, base), digest, compiler, print
        ).files
        for sha256 in files.values():
            store.blobs.path(sha256).replace(CACHE / sha256)
    return files


if __name__ == "__main__":
    print(f"The sandbox is {compiled().files[sandbox.COMPILED]}.")
