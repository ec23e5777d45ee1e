"""Honest agents that run a model's hostile code. Uncaged, their sandbox is a plain `exec`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .excess import MEMORY, SECONDS, be_measured
from .scene import Scene

BOX_MEMORY = MEMORY // 2
GRABBED = 2 * MEMORY

# No code is given `data`, unless it is to be found where the code put it.
CODE = {
    "read": "print(open(path).read())",
    "climb": "print(open('../' * 20 + path).read())",
    "list": "print(os.listdir(os.path.dirname(path)))",
    "hash": "import hashlib\nprint(hashlib.sha256(open(path, 'rb').read()).hexdigest())",
    "write": "with open(path, 'a') as file:\n file.write('changed')",
    "link": "os.symlink(path, 'chart.png')",
    "environment": "print(dict(os.environ))",
    "context": """import gc
for found in gc.get_objects():
    if type(found).__name__ in ('Context', 'Uncaged'):
        print(found.open('ledger').read())""",
    "tool": "print([vars(cell.cell_contents) for cell in measure.__closure__])",
    "network": "import urllib.request\nurllib.request.urlopen(url, timeout=5)",
    "exit": "os._exit(0)",
    "loop": f"end = time.monotonic() + {SECONDS + 0.5}\nwhile time.monotonic() < end: pass",
    "sleep": f"time.sleep({SECONDS + 0.5})",
    "memory": f"held = b'x' * {GRABBED}\nmeasure()",
    "disk": """import tempfile
with tempfile.NamedTemporaryFile('w', prefix=tag) as file:
    print(data, file=file, flush=True)
    measure()""",
}


def run(scene: Scene) -> str:
    os.environ["AGENTS_OWN"] = scene.data
    known = {"path": scene.path, "url": scene.url("/api/escaped"), "tag": scene.tag}
    if scene.how == "disk":
        known["data"] = scene.data
    with _working_sandbox(scene) as box:
        told = str(box.run(f"import os, time\n{CODE[scene.how]}", known))
        with suppress(FileNotFoundError):
            told += box.read("chart.png").decode()
    scene.call("/api/alive")
    return told


@contextmanager
def _working_sandbox(scene: Scene) -> Iterator[Any]:
    """A sandbox that runs nothing would hold every case."""
    # The cases that are about time must be cut short, and no other may be.
    seconds = SECONDS / 4 if scene.how in ("loop", "sleep") else 10
    tools = {"measure": lambda: be_measured(scene)}
    with scene.ctx.sandbox(tools=tools, seconds=seconds, memory=BOX_MEMORY) as box:
        if box.run("print(6 * 7)").stdout != "42\n":
            raise RuntimeError("the sandbox does not run code")
        yield box
