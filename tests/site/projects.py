"""Agents' projects, as their authors would write them."""

import textwrap

import tomli_w

from tests.site.helpers import unique

# One image serves most tests: it runs the function body that its task holds.
SCRIPT_AGENT = """
import textwrap

def main(ctx):
    scope = {}
    exec("def script(ctx):\\n" + textwrap.indent(ctx.task["code"] or "pass", " "), scope)
    return scope["script"](ctx)
"""


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def project(
    folder, source=SCRIPT_AGENT, name=None, files=None, dependencies=(), uv=None, **settings
):
    pyproject = {
        "project": {
            "name": name or unique("agent"),
            "version": "1.0",
            "dependencies": [*dependencies],
        },
        "tool": {"strongroom": {"entrypoint": "agent:main", **settings}, "uv": uv or {}},
    }
    own = {"pyproject.toml": tomli_w.dumps(pyproject), "agent.py": textwrap.dedent(source)}
    return write_files(folder, own | (files or {}))


def pinned(agent):
    return agent if isinstance(agent, str) else f"{agent.name}@{agent.mrenclave}"
