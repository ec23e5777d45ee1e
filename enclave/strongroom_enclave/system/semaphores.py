"""Loaded when `multiprocessing` is imported. Its locks, queues and ThreadPool need semaphores.

Neither Gramine nor a jail has named semaphores. An enclave is a single process, so a semaphore
between threads is enough.
"""

import _multiprocessing  # type: ignore[import-not-found]
import threading

_RECURSIVE_MUTEX = 0


class SemLock:
    SEM_VALUE_MAX = 2**31 - 1
    name, handle = None, 0

    def __init__(self, kind: int, value: int, maxvalue: int, *_: object, **__: object) -> None:
        self.kind, self.maxvalue = kind, maxvalue
        self._changed, self._value = threading.Condition(), value
        self._owner, self._held = 0, 0

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        with self._changed:
            if self.kind != _RECURSIVE_MUTEX or not self._is_mine():
                if not self._changed.wait_for(lambda: self._value, timeout if block else 0):
                    return False
                self._value -= 1
            self._owner, self._held = threading.get_ident(), self._held + 1
            return True

    def release(self) -> None:
        with self._changed:
            if self.kind == _RECURSIVE_MUTEX and not self._is_mine():
                raise AssertionError("attempt to release recursive lock not owned by thread")
            if self._value >= self.maxvalue:
                raise ValueError("semaphore or lock released too many times")
            self._held -= 1
            if self.kind != _RECURSIVE_MUTEX or not self._held:
                self._value += 1
                self._changed.notify()

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self.release()

    def _is_mine(self) -> bool:
        return self._held > 0 and self._owner == threading.get_ident()

    def _count(self) -> int:
        return self._held

    def _get_value(self) -> int:
        return self._value

    def _is_zero(self) -> bool:
        return not self._value


vars(_multiprocessing)["SemLock"] = SemLock
