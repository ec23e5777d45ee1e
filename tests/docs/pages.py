"""Reading the manual: its pages, their code blocks, and the commands in them."""

import re
import shlex

from tests.shared import CHECKOUT

PAGES = sorted(
    it for where in ("*.md", "docs/**/*.md", "examples/*/README.md") for it in CHECKOUT.glob(where)
)
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)

_STARTS = re.compile(r"(?:^\s*(?:\$ )?|[|;] |&& |\$\(|-- )strongroom (?=[a-z-])")


def blocks(text):
    return [(language, body) for _, language, body in FENCED.findall(text)]


def tutorial_agent():
    """The files of its first version. The page is read backwards, so that those come last."""
    found = reversed(blocks((CHECKOUT / "docs/getting-started/tutorial.md").read_text()))
    return {
        named[1]: body.encode() for _, body in found if (named := re.match(r"# (large/\S+)", body))
    }


def commands(text):
    """The arguments of each `strongroom` in a block of shell, up to a pipe or a redirection."""
    for language, body in blocks(text):
        if language not in ("sh", "console", ""):
            continue
        for line in body.replace("\\\n", " ").splitlines():
            for start in _STARTS.finditer(line):
                if language == "sh" or line.startswith("$ "):
                    yield _arguments(line[start.end() :])


def _arguments(rest):
    rest = re.sub(r"\$\([^()]*\)", "VALUE", rest)
    rest = re.sub(r" \d>", " >", rest)
    words = shlex.shlex(rest, posix=True, punctuation_chars=True)
    words.whitespace_split = True
    found = []
    for word in words:
        if word and set(word) <= set(words.punctuation_chars):
            break
        found.append(word)
    return found


def mentions(text):
    """The words of each `strongroom ...` in prose, which may leave arguments out."""
    found = re.findall(r"`strongroom ([a-z][^`]*)`", FENCED.sub("", text))
    return [it.split() for it in found]
