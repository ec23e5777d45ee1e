"""Runs code that a model wrote, in CPython compiled to WebAssembly. See docs/reference/agents.md.

The guest is that code together with its whole interpreter, and it is not trusted. It can only make
the calls that `wasi` implements, and those can only reach the files in `disk`.
"""

from strongroom_enclave.sandbox.box import Outcome, Sandbox

__all__ = ["Outcome", "Sandbox"]
