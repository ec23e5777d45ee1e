"""Types a page of the manual into one bash, as it is written. Only the ports and the home differ.

A block that begins with a comment naming a file is saved there. In a `console` block, the lines
under a command must be among those that it prints, in order, and "…" matches anything. A command
must succeed, unless it is shown with an error, when it must be refused. A line that ends with a
backslash goes on in the next.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.docs.pages import blocks
from tests.shared import CHECKOUT
from tests.site import BEST_JAIL, Site, free_port

ENDED = "-- ended with"
REFUSED = 3
# A guide that links here needs the broker that this section of the manual starts.
RUNNING_BROKER = "install.md#start-a-broker"
START = (CHECKOUT / "docs/getting-started/install.md").read_text().partition("## Start a broker")[2]
START = START.partition("\n## ")[0]
# Python's file server has no command that waits for it. A broker has, so the guides must use it.
UNTIL_LISTENING = """
import psutil, sys, time
server = psutil.Process(int(sys.argv[1]))
while not any(socket.status == "LISTEN" for socket in server.net_connections()):
    assert server.status() != "zombie"
    time.sleep(0.1)
"""


def steps(text):
    """Each command, with the lines that are shown under it."""
    for language, body in blocks(text):
        if language == "console":
            for step in re.split(r"^\$ ", body, flags=re.MULTILINE)[1:]:
                command, *shown = re.sub(r"\\\n *", "", step).splitlines()
                yield command, shown
        elif named := re.match(r"(?:#|//) ([\w/-]+\.\w+)\n", body):
            file = Path(named[1])
            yield f"mkdir -p {file.parent} && printf %s {shlex.quote(body)} > {file}", []


def follow_page(page, folder, *, swap=None, env=None):
    """`swap` maps text on the page, such as a company's server, to what stands in for it."""
    text = (CHECKOUT / page).read_text()
    if RUNNING_BROKER in text:
        text = START + text
    init = r"^(\$ strongroom init (?!.*--listen))"
    text = re.sub(init, r"\1--listen 127.0.0.1:7443 ", text, flags=re.MULTILINE)
    ports = {port: str(free_port()) for port in set(re.findall(r"127\.0\.0\.1:(\d+)", text))}
    for shown, here in (swap or {}).items():
        assert shown in text, shown
        text = text.replace(shown, here)
    for shown, here in ports.items():
        text = re.sub(rf"\b{shown}\b", here, text)
    shutil.copytree(CHECKOUT / "examples", folder / "examples")
    return follow(text, folder, env)


def follow(text, folder, more_env=None):
    todo = list(steps(text))
    env = Site(folder).env | {"STRONGROOM_JAIL": BEST_JAIL} | (more_env or {})
    del env["STRONGROOM_BACKEND"]
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    stop = f'code=$?; echo "{ENDED} $code"; [ $code = {{}} ] || exit'
    script = ["set -o pipefail", "trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT"]
    for command, shown in todo:
        script += [command, stop.format(REFUSED * any(it.startswith("Error:") for it in shown))]
        if re.search(r"http\.server.*&$", command):
            script.append(f"python -c {shlex.quote(UNTIL_LISTENING)} $!")
    with subprocess.Popen(
        ["bash", "-c", "\n".join([*script, "echo finished"])],
        cwd=folder,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            said = shell.communicate(timeout=150)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    *outputs, last = re.split(rf"{ENDED} \d+\n", said)
    assert last.startswith("finished"), f"{todo[len(outputs) - 1][0]}\n{said[-2000:]}"
    for (command, shown), output in zip(todo, outputs, strict=True):
        lines = iter(output.splitlines())
        for line in shown:
            pattern = ".*".join(map(re.escape, line.split("…")))
            assert any(re.fullmatch(pattern, it) for it in lines), f"{command}\n{line}\n{output}"
    return said
