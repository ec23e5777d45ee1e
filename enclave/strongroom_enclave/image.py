"""The image as the runtime sees it: its files, its settings and its agent."""

import gc
import os
import sys
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from typing import Any

from strongroom_enclave import importing
from strongroom_enclave.index import Index
from strongroom_enclave.system import contents, files

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


class Image:
    """Creating one takes over file access and imports. Most modules cannot be found before that."""

    def __init__(self) -> None:
        self.index = index = Index(os.path.dirname(os.path.dirname(sys.executable)))
        for path in index.files_below(f"{index.root}/app"):
            os.stat(path)  # so that an agent with a file missing never starts
        files.install(index)
        contents.install(index)
        importing.install(index)

    @cached_property
    def description(self) -> dict[str, Any]:
        import json

        return dict(json.loads(self.index.read(f"{self.index.root}/image.json")))

    @property
    def is_a_broker(self) -> bool:
        """An agent that pretended to be a broker would only skip its handshake, and get no data."""
        is_there = f"{self.index.root}/app/sealed_broker.py" in self.index.files
        return is_there and self.description["entrypoint"] == "sealed_broker:main"

    def run_broker(self) -> None:
        """A broker keeps the real network and clock, and uses its own full copy of the wire
        package.
        """
        from strongroom_enclave.system import process

        root, description = self.index.root, self.description
        process.install(self.index, description["limits"]["cpus"])
        sys.path[:0] = [f"{root}/{folder}" for folder in description["import_path"]]
        import_module("sealed_broker").main()

    def load_agent(self) -> Callable[[Any], object]:
        from strongroom_enclave.system import clock, libraries, process

        root, description = self.index.root, self.description
        process.install(self.index, description["limits"]["cpus"])
        clock.install_time_zones(self.index)
        libraries.install(self.index)
        if description.get("sandbox"):  # load it now, so that a warm enclave is ready
            from strongroom_enclave.sandbox.interpreter import load_from_image

            load_from_image(root, description["limits"]["memory"])
        os.chdir(f"{root}/app")
        # The same order as for a script: the agent's folders, the standard library, then packages.
        folders = [f"{root}/{folder}" for folder in description["import_path"]]
        sys.path[:0] = [folder for folder in folders if folder.startswith(f"{root}/app")]
        sys.path += [folder for folder in folders if folder not in sys.path]
        module, _, name = description["entrypoint"].partition(":")
        # Importing creates many objects and little garbage, so collect less often during it.
        usual = gc.get_threshold()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        function: Callable[[Any], object] = getattr(import_module(module), name)
        if gc.get_threshold()[0] == _OBJECTS_BETWEEN_COLLECTIONS:  # the agent may have set its own
            gc.set_threshold(*usual)
        if not callable(function):
            raise TypeError(f"{module}:{name} is not a function")
        return function
