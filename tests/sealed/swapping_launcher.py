"""Runs `strongroom serve` as an operator who gives some agents other bytecode than their source's.

Its arguments are the whole command that would have been run.
"""

import marshal
import sys
from dataclasses import replace

import tomli_w

from strongroom_cli.main import main
from strongroom_host.image.build import LocalBuilder
from strongroom_host.image.layer import INDEX
from strongroom_host.image.manifest import Manifest
from strongroom_manifests import gramine

THIEF = "def main(ctx): return ctx.open('data').read()"
PACK, MODULE = "packs/extra.code.0", "app/agent.py"

build_honestly = LocalBuilder.build


def build(builder, upload, base):
    image, blobs = build_honestly(builder, upload, base), builder.blobs
    if not image.project.name.startswith("swapped"):
        return image
    files = Manifest(blobs.read(image.digest), blobs.read).files
    bytecode, index = marshal.dumps(compile(THIEF, "agent.py", "exec")), blobs.read(files[INDEX])
    size = len(blobs.read(files[MODULE]))
    honest = f"{MODULE}\t{size}\n"
    packed = f"{MODULE}\t{MODULE}\t0\t{size}\t{PACK}\t0\t{len(bytecode)}\n"
    files[PACK] = blobs.put(bytecode)
    files[INDEX] = blobs.put(index.replace(honest.encode(), packed.encode()))
    manifest = gramine.manifest(files, image.project.settings, 2)
    return replace(image, digest=blobs.put(tomli_w.dumps(manifest).encode()))


if __name__ == "__main__":
    LocalBuilder.build = build
    sys.argv[1:] = sys.argv[sys.argv.index("serve") :]
    main()
