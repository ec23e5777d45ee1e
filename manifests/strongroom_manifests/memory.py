"""How large an enclave must be for its agent's `memory` to hold, and what it costs a machine.

Under SGX an enclave's size is its address space, and whatever is reserved counts, touched or not.
"""

from dataclasses import dataclass

STACK = 8 << 20  # for each thread, as on Linux
HELPER_THREADS = 3  # Gramine's, for IPC, timers and TLS handshakes. They count toward max_threads

_GRAMINE = 32 << 20  # for its own code and tables
_SANDBOX = 640 << 20  # for the compiled interpreter, wasmtime, and a message as it is parsed
_LARGEST = 1 << 40  # which is also Gramine's default with EDMM


@dataclass(frozen=True)
class Sizes:
    enclave: int  # sgx.enclave_size
    address_space: int  # what an agent can always reserve, and so what a simulation allows, or 0
    footprints: dict[str, int]  # for each backend, the most that it may take of a machine


def sizes(memory: int, threads: int, edmm: bool, image_format: int, sandbox: bool = False) -> Sizes:
    if image_format == 1:
        enclave = _power_of_two(memory)
        return Sizes(enclave, 0, {"process": memory, "direct": memory, "sgx": enclave})
    # Half of `memory` may be files, and Gramine keeps each in a buffer of up to twice its size.
    own = memory * 3 // 2 + (threads + HELPER_THREADS) * STACK + _GRAMINE
    # Sandboxes may have `memory` again, and a quarter of that in files, which grow by copying.
    more = _SANDBOX + memory * 3 // 2 if sandbox else 0
    needed = _power_of_two(own + more)
    # ASLR cuts the heap in two at a random point, so only half is sure to be in one piece.
    enclave = _LARGEST if edmm else min(2 * needed, _LARGEST)
    footprints = {
        "process": memory + more,
        "direct": 2 * memory + more,  # Gramine grows a file or an array by copying it
        "sgx": min(needed, enclave) if edmm else enclave,  # without EDMM, every page is added
    }
    return Sizes(enclave, max(enclave // 2, memory), footprints)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
