import re
import subprocess
import sys
from pathlib import Path

import pytest

from strongroom import Code
from strongroom_attestation.policy.evaluate import load
from tests.shared import CHECKOUT

PAGES = [CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)


@pytest.mark.slow
def test_first_agent_of_the_readme(own_site):
    site = own_site.start()
    (site.folder / "large").mkdir()
    (site.folder / "large/pyproject.toml").write_text(blocks("README.md", "toml")[0])
    agent, caller = blocks("README.md", "python")
    (site.folder / "large/agent.py").write_text(agent)
    (site.folder / "caller.py").write_text(caller)
    commands = blocks("README.md", "sh")[1].partition("strongroom serve &\n")[2]
    env = site.env | {"PATH": f"{Path(sys.executable).parent}:{site.env['PATH']}"}
    script = ["sh", "-ec", f"{commands}python caller.py"]
    said = subprocess.check_output(script, cwd=site.folder, env=env, text=True)
    assert '{\n  "large": 1\n}\n' in said
    assert "Valid then: yes" in said
    assert said.endswith("{'large': 1}\n")


def test_every_error_code_is_in_the_reference():
    rows = re.findall(r"^\| `\w+` \| \d .*", (CHECKOUT / "docs/reference.md").read_text(), re.M)
    assert rows == [f"| `{it.name}` | {it.exit_code} | {it.status} | {it.hint} |" for it in Code]


def test_cedar_in_the_docs_is_valid():
    assert all(load(it).statements for page in PAGES for it in blocks(page, "cedar"))


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / (path or page.name)
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                slugs = [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings]
                assert anchor in slugs, (page.name, anchor)
