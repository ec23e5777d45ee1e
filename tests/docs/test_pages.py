import re
import tomllib
from functools import cache

import pytest
import typer

from scripts.manual import pages as generated
from scripts.manual import sdk
from scripts.manual.markdown import anchor
from strongroom_attestation.policy.evaluate import load
from strongroom_cli import catalogue
from strongroom_host.broker.settings.broker import Settings
from tests.docs.pages import FENCED, PAGES, blocks, commands, mentions
from tests.shared import CHECKOUT

DOCS = CHECKOUT / "docs"


def problem_with(words, whole=True):
    """What the real parser says. Values are not converted, as pages have stand-ins for them."""
    name, *rest = words
    if name in ("--help", "--version", "help"):
        return None
    if name not in catalogue.COMMANDS:
        return f"No command {name}"
    command = catalogue.load(name)
    if hasattr(command, "commands"):
        if rest[:1] == ["--help"] or not (rest or whole):
            return None
        verb, *rest = rest or [""]
        alias = catalogue.ALIASES.get(f"{name} {verb}")
        if not (command := catalogue.load(alias) if alias else command.commands.get(verb)):
            return f"No command {name} {verb}"
    context = typer.Context(command)
    if not whole:
        known = {
            it for each in command.get_params(context) for it in each.opts + each.secondary_opts
        }
        unknown = [it for it in rest if it.startswith("--") and it not in known]
        return f"No such option: {unknown[0]}" if unknown else None
    try:
        given, extra, _ = command.make_parser(context).parse_args(rest)
    except typer.TyperException as error:
        return error.format_message()
    missing = [it.name for it in command.params if it.required and not given.get(it.name)]
    if missing and not given.get("help"):
        return f"Missing {missing[0]}"
    return f"Extra {extra[0]}" if extra else None


def test_every_command_on_every_page_parses():
    texts = {page.relative_to(CHECKOUT): page.read_text() for page in PAGES}
    lines = [(page, it, True) for page, text in texts.items() for it in commands(text)]
    lines += [(page, it, False) for page, text in texts.items() for it in mentions(text)]
    assert len(lines) > 300
    found = ((page, words, problem_with(words, whole)) for page, words, whole in lines)
    assert [it for it in found if it[2]] == []


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("strongroom launch aml", "No command launch"),
        ("x=$(strongroom dataset seal ledger | cat)", "No command dataset seal"),
        ("echo | strongroom run aml \\\n  --inptu ledger", "No such option: --inptu"),
        ("strongroom verify r.json  # --trust t.json", "Missing trust"),
        ("strongroom status now > file", "Extra now"),
    ],
)
def test_a_wrong_command_on_a_page_is_noticed(line, problem):
    [words] = commands(f"```sh\n{line}\n```")
    assert problem_with(words).startswith(problem)


def links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text()))
    for path, place in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        yield (page.parent / (path or page.name)).resolve(), place


@cache
def anchors(page):
    return {anchor(it) for it in re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.M)}


def leads_somewhere(folder, path, place=""):
    return (folder / path).exists() and (not place or place in anchors(folder / path))


def test_links_lead_somewhere():
    broken = [
        (page.name, target.name, place)
        for page in PAGES
        for target, place in links(page)
        if not leads_somewhere(CHECKOUT, target, place)
    ]
    assert broken == []


def test_pages_that_the_source_names_exist():
    """Hints, help and comments send their readers to the manual."""
    mention = r"docs/[a-z/-]+\.md(#[a-z-]+)?"
    sources = "attestation cli client enclave host manifests proto scripts tower Containerfile"
    found = {
        match[0]
        for top in sources.split()
        for path in [CHECKOUT / top, *(CHECKOUT / top).rglob("*")]
        if path.is_file() and path.suffix not in (".pyc", ".binpb")
        for match in re.finditer(mention, path.read_text(errors="replace"))
    }
    assert len(found) > 20
    assert {it for it in found if not leads_somewhere(CHECKOUT, *it.split("#"))} == set()


def test_the_index_has_every_page_and_example():
    there = {*DOCS.rglob("*.md"), *(it.parent for it in CHECKOUT.glob("examples/*/README.md"))}
    assert there - {target for target, _ in links(DOCS / "README.md")} == {DOCS / "README.md"}


def examples(language):
    return [body for page in PAGES for it, body in blocks(page.read_text()) if it == language]


def test_cedar_on_the_pages_is_valid():
    assert examples("cedar")
    assert all(load(it).statements for it in examples("cedar"))


def test_settings_on_the_pages_are_valid():
    stores = next(tomllib.loads(it) for it in examples("toml") if "# stores.toml" in it)
    found = [tomllib.loads(it) for it in examples("toml") if not re.search(r"\[(project|tool)", it)]
    assert len(found) > 5
    for settings in found:
        Settings.model_validate({"listen": "127.0.0.1:7443"} | stores | settings)


def test_a_reference_that_differs_from_the_code_is_stale_and_keeps_its_prose(tmp_path, monkeypatch):
    page = tmp_path / "limits-and-errors.md"
    monkeypatch.setattr(generated, "PARTS", {page.name: generated.PARTS[page.name]})
    right = (
        (DOCS / "reference" / page.name)
        .read_text()
        .replace("## Errors", "## Errors\n\nMore prose.")
    )
    page.write_text(right)
    assert generated.stale(tmp_path) == {}
    page.write_text(right.replace("| `BUSY` | 1 |", "| `BUSY` | 2 |"))
    assert generated.stale(tmp_path)[page] == right


def test_sdk_reference_shows_no_private_attribute():
    assert "| `_" not in sdk.reference()
