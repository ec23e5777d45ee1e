import os
import re
import shlex
import subprocess
import sys

import pytest

from strongroom_cli import catalogue
from tests.site import COMMAND


def nouns():
    return {words.split()[0] for words, _ in catalogue.every_command() if " " in words}


def parse(words):
    """As far as `strongroom` goes before it runs a command, and which command that would be."""
    command = catalogue.top()
    context = command.make_context("strongroom", [*words])
    while hasattr(command, "commands"):
        name, command, words = command.resolve_command(context, words)
        context = command.make_context(name, [*words], context)
    return command


def test_every_command_has_examples_that_parse_as_that_command():
    for words, command in catalogue.every_command():
        assert command.examples, words
        for example in command.examples:
            typed = shlex.split(re.split(r" [<>|&]", example)[0], comments=True)
            found = parse(typed[typed.index("strongroom") + 1 :])
            assert found.examples == command.examples, example


def test_every_option_says_what_it_is_for():
    every = catalogue.every_command()
    options = [(words, it) for words, command in every for it in command.params]
    assert [(at, it.opts) for at, it in options if it.opts[0][0] == "-" and not it.help] == []


@pytest.mark.parametrize("verb", ["list", "show"])
def test_every_noun_has_list_and_show(command, verb):
    for noun in nouns():
        assert command(noun, verb, "--help").out.startswith(f"Usage: strongroom {noun} {verb} ")


def test_help_ends_with_whole_examples_and_names_no_python_type(command):
    text = command("help", "grant").out
    assert text.endswith("".join(f"  {it}\n" for it in catalogue.load("grant").examples))
    assert text.count("Examples:") == 1
    assert not re.search(r"<(str|int|list)|2147483647", text)


def test_help_starts_with_the_main_job_and_loads_no_command():
    argv = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert "The main job, in order:\n  demo " in done.stdout
    assert not re.search(
        r" (grpc|rich|google|strongroom_host|strongroom_cli\.commands)\b", done.stderr
    )


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("", "The main job"),
        ("dataset", "strongroom dataset add ledger ledger.csv"),
        ("datasets list", "Did you mean 'dataset'"),
        ("dataset lst", "Did you mean 'list'"),
        ("run large --recipt r.json", "--receipt"),
        ("--as bob status", "Options follow the command"),
        ("worker list", "`strongroom status`"),
    ],
)
def test_a_slip_is_wrong_usage_with_a_suggestion(command, typed, said):
    done = command(*typed.split(), code=2)
    assert said in done.text
    assert not done.out


@pytest.mark.parametrize(
    ("shell", "typed", "offered"),
    [
        ("zsh", "data", '"dataset"'),
        ("fish", "dataset gr", "grants\t"),
        ("powershell", "run large --rece", "--receipt:::"),
        ("zsh", "identity add bob --role aud", '"auditor"'),
    ],
)
def test_tab_reaches_commands_that_are_not_yet_loaded(command, monkeypatch, shell, typed, offered):
    assert f"complete_{shell}" in command("completion", shell).out
    monkeypatch.setenv("_STRONGROOM_COMPLETE", f"complete_{shell}")
    monkeypatch.setenv("_TYPER_COMPLETE_ARGS", f"strongroom {typed}")
    monkeypatch.setenv("_TYPER_COMPLETE_FISH_ACTION", "get-args")
    monkeypatch.setenv("_TYPER_COMPLETE_WORD_TO_COMPLETE", typed.split()[-1])
    assert offered in command().out


def test_bash_completes_through_the_printed_script():
    script = """
        eval "$(strongroom completion bash)"
        COMP_WORDS=(strongroom log ver) COMP_CWORD=2
        $(complete -p strongroom | grep -o '_strongroom\\w*') strongroom
        echo "${COMPREPLY[@]}"
    """
    env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=env) == b"verify\n"
