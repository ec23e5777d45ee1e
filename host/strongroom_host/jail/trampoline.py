"""Usage: trampoline.py PARENT_PID FILTER_FD RULESET_FD [NAME=VALUE...] -- PROGRAM [ARGUMENT...]

Without bubblewrap, this is what ties a program's life to its worker's, drops its capabilities, and
loads its Landlock ruleset (-1 for none) and its seccomp filter. It is run as a script, and imports
nothing of ours.
"""

import ctypes
import os
import struct
import sys

_PR_SET_PDEATHSIG, _SIGKILL = 1, 9
_PR_SET_NO_NEW_PRIVS = 38
_PR_SET_SECCOMP, _MODE_FILTER = 22, 2
_PR_SET_SECUREBITS, _NO_ROOT = 28, 0b11  # and locked
_CAPABILITY_VERSION_3 = 0x20080522
_LANDLOCK_RESTRICT_SELF = 446


def _call(name: str, *arguments: int | bytes) -> None:
    padded = (
        ctypes.c_ulong(argument) if isinstance(argument, int) else argument
        for argument in (*arguments, 0, 0, 0, 0)
    )
    if ctypes.CDLL(None, use_errno=True)[name](*padded):
        sys.exit(f"{name} {arguments[0]!r}: {os.strerror(ctypes.get_errno())}")


def main(parent: str, filter_descriptor: str, ruleset: str, *words: str) -> None:
    end = words.index("--")
    env, argv = dict(word.split("=", 1) for word in words[:end]), words[end + 1 :]
    _call("prctl", _PR_SET_PDEATHSIG, _SIGKILL)
    if os.getppid() != int(parent):
        sys.exit("the worker has gone")
    with open(int(filter_descriptor), "rb") as file:
        code = file.read()  # the worker sends it only once the ruleset is complete
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1)  # so not even root regains capabilities by exec
    # Root's exec would count as an attempt to regain them, which resets its personality, and
    # Gramine would start itself again for ever. Others may not set this, and need not.
    ctypes.CDLL(None).prctl(_PR_SET_SECUREBITS, ctypes.c_ulong(_NO_ROOT))
    _call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))
    if int(ruleset) >= 0:
        _call("syscall", _LANDLOCK_RESTRICT_SELF, int(ruleset))
        os.close(int(ruleset))
    instructions = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(instructions))
    _call("prctl", _PR_SET_SECCOMP, _MODE_FILTER, program)
    os.execve(argv[0], argv, env)  # noqa: S606 - this is the script's purpose


if __name__ == "__main__":
    main(*sys.argv[1:])
