"""Replaces built-in functions with ours, in a way that libraries do not notice."""

import errno
import gc
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn


class _Builtin:
    """A callable that, like a built-in, does not become a bound method when stored in a class."""

    def __init__(self, original: Any, function: Callable[..., Any]) -> None:
        self.__wrapped__, self._function = original, function
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(self, name, getattr(original, name))

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self._function(*arguments, **options)

    def __reduce__(self) -> str:
        return str(self.__wrapped__.__name__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def replace(module: Any, **functions: Callable[..., Any]) -> None:
    """Replaces functions in a module, and in the module that defines each, such as `posix` for
    `os`. Unknown names are skipped.
    """
    for name, function in functions.items():
        if original := getattr(module, name, None):
            builtin = _Builtin(original, function)
            for holder in (module, sys.modules.get(original.__module__)):
                if getattr(holder, name, None) is original:
                    setattr(holder, name, builtin)
            for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in able:
                    able.add(builtin)


def replace_methods(kind: type, **methods: object) -> None:
    """Changes a built-in class itself. A subclass would fail libraries' checks of exact types."""
    gc.get_referents(vars(kind))[0].update(methods)
    sys._clear_type_cache()


def unsupported(*_: object, **__: object) -> NoReturn:
    raise OSError(errno.ENOSYS, "An enclave does not support this call")
