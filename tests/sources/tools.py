"""Reading a source with no broker."""

from contextlib import ExitStack
from types import SimpleNamespace

from strongroom._datasets.sources import kinds


def read(source=None, command=None, hiding=False):
    said = []
    with ExitStack() as stack:
        if command is None:
            found = kinds.of_source(source, stack, hiding)
        else:
            found = kinds.of_command(command, stack, said.append)
        files = {path: file.open("rb").read() for path, file in found.files.items()}
        found.require_unchanged()
    data = next(iter(files.values()))
    return SimpleNamespace(**vars(found) | {"files": files}, data=data, said=said)
