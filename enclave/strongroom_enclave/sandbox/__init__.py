"""Runs code that a model wrote, as CPython compiled to WebAssembly. See docs/sandbox.md.

The guest, which is that code with its whole interpreter, is not trusted. It can reach only what
`wasi` answers, and `wasi` only what `disk` holds.
"""

from strongroom_enclave.sandbox.box import Outcome, Sandbox

__all__ = ["Outcome", "Sandbox"]
