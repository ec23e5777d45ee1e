"""How a worker is set up."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    folder: str  # for its copies of images
    backend: str  # empty for this machine's default
    jail: str
    slots: int
    memory: int = 0  # for all its enclaves. 0 for what the machine has
