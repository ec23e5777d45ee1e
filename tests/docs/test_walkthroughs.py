"""The README and the pages for getting started, followed as they are written."""

import re
import subprocess
import sys

import pytest

from tests.docs.pages import blocks
from tests.docs.walkthrough import follow, follow_page
from tests.shared import CHECKOUT


@pytest.mark.slow
def test_the_readme(tmp_path):
    (tmp_path / ".venv").symlink_to(sys.prefix)
    assert "Valid then: yes." in follow_page("README.md", tmp_path)


def test_the_readme_names_real_targets_of_make():
    """Running them would run these tests again. The demo has a test of its own."""
    [lines] = (body for it, body in blocks((CHECKOUT / "README.md").read_text()) if it == "sh")
    targets = re.findall(r"\bmake ([\w-]+)", lines)
    plan = subprocess.check_output(["make", "--dry-run", *targets], cwd=CHECKOUT, text=True)
    assert "strongroom demo" in plan
    assert "pytest" in plan


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    assert "Valid then: yes." in follow_page("docs/getting-started/tutorial.md", tmp_path)


@pytest.mark.parametrize(
    "wrong",
    [
        "$ echo one\ntwo",
        "$ printf 'one\\ntwo\\n'\ntwo\none",
        "$ echo one\n$ true\none",
        "$ false | cat\n$ true",
        "$ echo Error: no\nError: no",
    ],
)
def test_a_walkthrough_that_goes_otherwise_fails(wrong, tmp_path):
    follow("```console\n$ echo one two\none …\n```", tmp_path)
    with pytest.raises(AssertionError):
        follow(f"```console\n{wrong}\n```", tmp_path)
