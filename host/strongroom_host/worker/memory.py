"""How much memory a machine has for enclaves."""

import os
from contextlib import suppress
from pathlib import Path

_CGROUP_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def for_enclaves(backend: str) -> int:
    """Under SGX, the EPC, which Linux reports from 5.17. Otherwise the machine's or container's."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    if backend == "sgx":
        nodes = Path("/sys/devices/system/node").glob("node*/x86/sgx_total_bytes")
        sizes.append(sum(int(it.read_text()) for it in nodes))
    return min(sizes)
