"""Imports from the image: packed bytecode, and native libraries that the host cannot hide."""

import _imp
import marshal
import os
import sys
from collections.abc import Callable
from importlib import import_module, machinery, util
from types import CodeType, ModuleType
from typing import Any, NoReturn

from strongroom_enclave.index import Index
from strongroom_enclave.system.files import locate

# The linker's errors about a file that it could read. The host could cause any other error.
_OWN_FAULTS = ("undefined symbol", "version ", "invalid ELF", "cannot allocate memory in static")
_NO_ROOM = ("failed to map segment", "cannot map zero-fill pages")

_adapters: dict[str, Callable[[Any], object]] = {}


def end_enclave(status: str, summary: str) -> NoReturn:
    """The runtime replaces this function with one that tells the broker the reason."""
    os._exit(1)


def install(index: Index) -> None:
    """Python's own finder works here, because it uses `stat` and `listdir`, which the index
    answers.
    """
    _Loader.index = index
    loaders = [(machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES), (_Loader, [".py"])]
    from_image = machinery.FileFinder.path_hook(*loaders)

    def path_hook(folder: str) -> Any:
        if not index.covers(os.path.abspath(folder)):
            raise ImportError
        return from_image(os.path.abspath(folder))

    sys.path_hooks.insert(0, path_hook)
    sys.path_importer_cache.clear()
    sys.path[:] = [f"{index.root}/python/lib"]
    for name, module in sys.modules.items():  # these were loaded from boot.zip, which has no source
        if name != "__main__" and "/boot.zip/" in (copy := vars(module).get("__file__") or ""):
            path = copy.replace("/boot.zip/", "/lib/").removesuffix("c")
            spec: Any = util.spec_from_file_location(name, path, loader=_Loader(name, path))
            vars(module).update(__file__=path, __spec__=spec, __loader__=spec.loader)
            if hasattr(module, "__path__"):
                module.__path__ = spec.submodule_search_locations
    sys.meta_path.insert(0, _AdaptingFinder())

    _imp.create_dynamic = _guard_linker(index, _imp.create_dynamic)
    when_imported(
        "ctypes", lambda ctypes: setattr(ctypes, "_dlopen", _guard_linker(index, ctypes._dlopen))
    )


def when_imported(name: str, adapter: Callable[[Any], object] | str) -> None:
    """When the module is imported, calls `adapter` with it, or imports `adapter` if that is a name.

    So an agent spends no time on adapters for modules that it does not use.
    """
    adapt = (lambda _: import_module(adapter)) if isinstance(adapter, str) else adapter
    if name in sys.modules:
        adapt(sys.modules[name])
    else:
        _adapters[name] = adapt


def _guard_linker(index: Index, load: Callable[..., Any]) -> Callable[..., Any]:
    """Ends the enclave if a measured library fails to load for a reason that the host could cause.

    It examines the failure itself. Checking the file beforehand would not work, because the host
    could hide the file after the check.
    """

    def is_measured(file: str, asked_for: bool) -> bool:
        if not asked_for:  # a dependency of another library: the linker gives only its name
            return any(path.endswith(f"/{os.path.basename(file)}") for path in index.files)
        if "/" in file:  # ctypes may try paths that were never in the image
            return os.path.abspath(file) in index.files
        return any(f"{index.root}/{folder}/{file}" in index.files for folder in ("glibc", "lib"))

    def guarded(wanted: object, *rest: object) -> Any:
        try:
            return load(wanted, *rest)
        except (ImportError, OSError) as error:
            file, _, why = str(error).partition(": ")
            if not why.startswith(_OWN_FAULTS) and is_measured(file, file == wanted):
                if why.startswith(_NO_ROOM):
                    end_enclave("memory", f"{file} does not fit in the agent's memory")
                end_enclave("unloadable", f"a library in the image cannot be loaded: {error}")
            raise

    return guarded


class _Loader(machinery.SourceFileLoader):
    """Loads measured bytecode or source. It never uses a __pycache__, which nobody reviewed."""

    index: Index

    def get_data(self, path: str) -> bytes:
        normal = locate(path)
        return self.index.read(normal) if normal in self.index.files else super().get_data(path)

    def get_code(self, fullname: str) -> CodeType:
        if bytecode := self.index.read(self.path, bytecode=True):
            code: CodeType = marshal.loads(bytecode)  # noqa: S302 - measured
            return code
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class _AdaptingFinder:
    def find_spec(self, name: str, *where: Any) -> machinery.ModuleSpec | None:
        if name not in _adapters:
            return None
        spec = machinery.BuiltinImporter.find_spec(name)
        if spec := spec or machinery.PathFinder.find_spec(name, *where):
            spec.loader = spec.loader and _AdaptingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _AdaptingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        spec: Any = module.__spec__
        spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        # An agent may have a module of its own with the same name.
        if not str(spec.origin).startswith(f"{_Loader.index.root}/app/"):
            _adapters[spec.name](module)
