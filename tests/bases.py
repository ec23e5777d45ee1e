"""Making a base takes seconds, so a test of something else borrows the one that `init` made."""

import os
import subprocess

from strongroom_host.blobs import Blobs
from strongroom_host.broker.app.default_base import listed_in
from strongroom_host.broker.app.initialise import list_base
from strongroom_host.gramine import find_gramine
from strongroom_host.image.base import Base
from strongroom_host.image.installation import release_key, system_key
from tests.site import write_files


def lend_to_broker(site, template):
    """As `base use` would. The worker gets it too."""
    digest = _link_base(template, images := site.home / "broker/images")
    list_base(site.home / "broker", digest, Blobs(images))
    if (cache := template / "workers").exists():  # with the hard links that are inside it
        subprocess.run(["cp", "-a", cache, site.home], check=True)


def lend_to_machine(site, template):
    """As if `dev` had run there before."""
    digest = _link_base(template, images := site.home / "images")
    write_files(images / "installations", {f"{release_key()}-{system_key(find_gramine())}": digest})


def _link_base(template, folder):
    digest, blobs = listed_in(template / "broker")[0], Blobs(template / "broker/images")
    folder.mkdir(parents=True, exist_ok=True)
    for name in {digest, *Base.load(blobs, digest).layer.files.values()} - {*os.listdir(folder)}:
        os.link(blobs.path(name), folder / name)
    return digest
