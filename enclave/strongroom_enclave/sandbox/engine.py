"""wasmtime, through its C API. Builds compile with this file, and enclaves run with it.

Its Python package is not used: that keeps a callback's exception in one global for all threads,
and cannot give a guest memory that we own. The declarations here are those of wasmtime 49.
"""

import ctypes
import mmap
import os
import struct
import sys
import threading
from collections.abc import Callable
from ctypes import CFUNCTYPE, byref, c_size_t
from typing import Any, Protocol

WASM_STACK = 4 << 20
THREAD_STACK = 2 * WASM_STACK  # host functions run on what is left

_EXCEPTION_HEAP = 16 << 20  # for C++ exceptions in flight
_OWN, _EXCEPTIONS = range(2)  # a guest's two memories
_STACK_OVERFLOW = 0  # a trap's code

# These are compiled in, so changing one changes the measurement. An enclave has no address space
# to spare and no signals to trust, so the code checks each access itself.
SETTINGS = {
    "memory_reservation": 0,
    "memory_reservation_for_growth": 0,
    "memory_guard_size": 0,
    "memory_may_move": True,
    "memory_init_cow": False,
    "signals_based_traps": False,
    "native_unwind_info": sys.platform == "win32",
    "epoch_interruption": True,
    "wasm_exceptions": True,
    "async_stack_size": THREAD_STACK,  # unused, but it must be over the next
    "max_wasm_stack": WASM_STACK,
}
# Naming a target turns off the detection of this processor's features. These make x86-64-v2.
FEATURES = {"x86_64": "sse3 ssse3 sse41 sse42 popcnt"}


class Trap(Exception):
    """The guest was ended by its own fault. The text is for the model."""


class Host(Protocol):
    """What a guest can call: `call` gives a WASI error number, or raises to end the guest."""

    def call(self, name: str, memory: memoryview, arguments: tuple[int, ...]) -> int: ...
    def check(self) -> None:
        """Raises if the guest must stop."""


class _Memory:
    """Reserved whole and at once, so that growing never copies it."""

    def __init__(self, size: int, capacity: int) -> None:
        self.size, self.map = size, mmap.mmap(-1, capacity, access=mmap.ACCESS_COPY)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.map))


class _Running(threading.local):
    """A guest has a thread to itself, which is how a callback finds it."""

    host: Host
    capacity: int
    memories: dict[int, _Memory]
    failure: BaseException | None


class Engine:
    def __init__(self, library: str) -> None:
        self._library, self._running = ctypes.CDLL(library), _Running()
        self._callbacks: list[object] = []  # which must live as long as the engine
        self._imports: list[tuple[str, struct.Struct]] = []
        config = self._c("wasm_config_new")
        for name, value in SETTINGS.items():
            self._c(f"wasmtime_config_{name}_set", config, value)
        if sys.platform == "linux":
            machine = os.uname().machine
            self._try("wasmtime_config_target_set", config, f"{machine}-unknown-linux-gnu".encode())
            for feature in FEATURES.get(machine, "").split():
                self._c("wasmtime_config_cranelift_flag_enable", config, f"has_{feature}".encode())
        self._memory_methods = (
            self._callback(self._describe_memory, 3),
            self._callback(self._grow_memory, 2),
        )
        self._on_epoch = self._callback(self._continue_or_stop, 4)
        creator = (c_size_t * 3)(0, self._callback(self._new_memory, 7), 0)
        self._c("wasmtime_config_host_memory_creator_set", config, creator)
        self._engine = self._c("wasm_engine_new_with_config", config)

    def compile(self, wasm: bytes, write: Callable[[memoryview], object]) -> None:
        """The same module gives the same bytes on every Linux machine of one architecture."""
        module, compiled = c_size_t(), (c_size_t * 2)()
        self._try("wasmtime_module_new", self._engine, wasm, len(wasm), byref(module))
        self._try("wasmtime_module_serialize", module, compiled)
        self._c("wasmtime_module_delete", module)
        try:
            write(memoryview((ctypes.c_char * compiled[0]).from_address(compiled[1])))
        finally:
            self._c("wasm_byte_vec_delete", compiled)

    def load(self, path: str) -> None:
        """The file is native code, and runs unchecked: it must be what `compile` wrote."""
        self._module, imports = c_size_t(), (c_size_t * 2)()
        file = os.fsencode(path)
        self._try("wasmtime_module_deserialize_file", self._engine, file, byref(self._module))
        self._linker = self._c("wasmtime_linker_new", self._engine)
        self._c("wasmtime_module_imports", self._module, imports)
        callback = self._callback(self._call_host, 4)
        for number, wanted in enumerate(_items(ctypes.addressof(imports))):
            module = _text(self._c("wasm_importtype_module", wanted))
            name = _text(self._c("wasm_importtype_name", wanted))
            kind = self._c("wasm_externtype_as_functype", self._c("wasm_importtype_type", wanted))
            # Each argument has 16 bytes. An i32 is read unsigned, and an i64 signed.
            parameters = _items(self._c("wasm_functype_params", kind))
            forms = ("q8x" if self._c("wasm_valtype_kind", p) & 255 else "I12x" for p in parameters)
            self._imports.append((name.decode(), struct.Struct("<" + "".join(forms))))
            named = module, len(module), name, len(name)
            define = "wasmtime_linker_define_func_unchecked"
            self._try(define, self._linker, *named, kind, callback, number, 0)

    def run(self, host: Host, memory: int) -> None:
        """Runs a new instance until it ends, on a thread whose stack is THREAD_STACK.

        Raises whatever `host` raised, or Trap.
        """
        running, store = self._running, self._c("wasmtime_store_new", self._engine, 0, 0)
        running.host, running.failure = host, None
        running.memories, running.capacity = {}, memory
        try:
            context, trap = self._c("wasmtime_store_context", store), c_size_t()
            self._c("wasmtime_context_set_epoch_deadline", context, 1)
            self._c("wasmtime_store_epoch_deadline_callback", store, self._on_epoch, 0, 0)
            instance, export, result = ((c_size_t * 8)() for _ in range(3))
            making = self._linker, context, self._module, instance, byref(trap)
            error = self._c("wasmtime_linker_instantiate", *making)
            if not error and not trap:
                self._c("wasmtime_instance_export_get", context, instance, b"run", 3, export)
                calling = context, byref(export, 8), 0, 0, result, 1, byref(trap)
                error = self._c("wasmtime_func_call", *calling)
            self._raise_for(error, trap.value)
        finally:
            self._c("wasmtime_store_delete", store)
            running.memories = {}  # which unmaps them

    def interrupt(self) -> None:
        """Has each guest that is computing ask its host whether to stop."""
        self._c("wasmtime_engine_increment_epoch", self._engine)

    def _raise_for(self, error: int, trap: int) -> None:
        code = ctypes.c_uint8(255)
        if error:
            self._c("wasmtime_error_delete", error)
        if trap:
            self._c("wasmtime_trap_code", trap, byref(code))
            self._c("wasm_trap_delete", trap)
        if self._running.failure:
            raise self._running.failure
        if code.value == _STACK_OVERFLOW:
            raise Trap("RecursionError: the code overflowed the interpreter's stack.")
        if error or trap:
            raise Trap("SystemError: the interpreter crashed, perhaps for lack of memory.")

    # No exception may leave a callback: ctypes would print it, and return any value.

    def _call_host(self, number: int, _caller: int, values: int, _count: int) -> int:
        try:
            name, form = self._imports[number]
            own, arguments = self._running.memories[_OWN], ctypes.string_at(values, form.size)
            with memoryview(own.map) as whole, whole[: own.size] as memory:
                result = self._running.host.call(name, memory, form.unpack(arguments))
            ctypes.c_int32.from_address(values).value = result
            return 0
        except BaseException as error:
            self._fail(error)
            return self._c("wasmtime_trap_new", b"stopped", 7)

    def _continue_or_stop(self, _context: int, _data: int, ticks: int, _kind: int) -> int:
        try:
            self._running.host.check()
            ctypes.c_uint64.from_address(ticks).value = 1
            return 0
        except BaseException as error:
            self._fail(error)
            return self._c("wasmtime_error_new", b"stopped")

    def _new_memory(self, *arguments: int) -> int:
        try:
            _, _, size, _, reserved, guard, made = arguments
            # Only the heap of exceptions starts empty.
            number = _OWN if size else _EXCEPTIONS
            capacity = self._running.capacity if size else _EXCEPTION_HEAP
            if reserved or guard or size > capacity or number in self._running.memories:
                raise MemoryError("the sandbox's memory cannot be laid out as its code expects")
            self._running.memories[number] = _Memory(size, capacity)
            (c_size_t * 4).from_address(made)[:] = [number, *self._memory_methods, 0]
            return 0
        except BaseException as error:
            self._fail(error)
            return self._c("wasmtime_error_new", b"no memory")

    def _describe_memory(self, number: int, size: int, capacity: int) -> int:
        memory = self._running.memories[number]
        c_size_t.from_address(size).value = memory.size
        c_size_t.from_address(capacity).value = len(memory.map)
        return memory.address

    def _grow_memory(self, number: int, size: int) -> int:
        memory = self._running.memories[number]
        if size > len(memory.map):
            return self._c("wasmtime_error_new", b"over the limit")
        memory.size = size
        return 0

    def _fail(self, error: BaseException) -> None:
        """Without its frames, which hold views that would keep the guest's memory mapped."""
        error.__context__ = error.__cause__ = None
        self._running.failure = error.with_traceback(None)

    def _callback(self, function: Callable[..., int], arguments: int) -> int:
        self._callbacks.append(callback := CFUNCTYPE(*[c_size_t] * (arguments + 1))(function))
        return ctypes.cast(callback, ctypes.c_void_p).value or 0

    def _c(self, name: str, *arguments: Any) -> int:
        """Every argument and result that is used here fits one register."""
        (function := getattr(self._library, name)).restype = c_size_t
        return int(function(*(c_size_t(a) if isinstance(a, int) else a for a in arguments)))

    def _try(self, name: str, *arguments: Any) -> None:
        if error := self._c(name, *arguments):
            self._c("wasmtime_error_message", error, message := (c_size_t * 2)())
            raise RuntimeError(f"wasmtime failed: {_text(ctypes.addressof(message)).decode()}")


def _items(vector: int) -> list[int]:
    size, data = (c_size_t * 2).from_address(vector)
    return list((c_size_t * size).from_address(data)) if size else []


def _text(vector: int) -> bytes:
    size, data = (c_size_t * 2).from_address(vector)
    return ctypes.string_at(data, size)
