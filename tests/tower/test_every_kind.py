"""Every page, over a log that has every kind of entry."""

import html
import re

import pytest

from tests.every_kind import every_kind  # noqa: F401
from tests.tower.conftest import tower
from tests.tower.test_gate import Visitor

pytestmark = pytest.mark.slow


def crawl(visitor):
    """Each page that links lead to. One agent's page stands for all, as each reads an image."""
    pages, waiting = {}, [""]
    while waiting:
        if (path := waiting.pop()) in pages or path.endswith(("/file", "/sbom")):
            continue
        if path.startswith("agents/") and any(seen.startswith("agents/") for seen in pages):
            continue
        reply = visitor.get(path)
        assert reply.status == 200, (path, reply.text)
        pages[path] = reply.text
        links = re.findall(f'<a [^>]*href="{visitor.root}([^"#]*)', reply.text)
        waiting += map(html.unescape, links)
    return pages


@pytest.mark.parametrize("profile", ["admin", "ann", "app"])
def test_every_page_shows_and_every_receipt_verifies(every_kind, profile):  # noqa: F811
    entries = every_kind.log()
    with tower(every_kind, "--as", profile) as link:
        pages = crawl(Visitor(link))
    assert [path for path, page in pages.items() if "NOT valid" in page] == []
    assert [entry for entry in every_kind.log()[len(entries) :] if "reason" in entry] == []
    if profile == "admin":  # who has every role
        listed = "".join(page for path, page in pages.items() if re.match(r"log($|\?page)", path))
        shown = {int(index) for index in re.findall(r"<summary>(\d+)</summary>", listed)}
        assert shown >= {entry["index"] for entry in entries}
        for receipt in {entry["receipt"] for entry in entries if entry.get("receipt")}:
            page = pages.get(f"runs/{receipt}") or pages[f"receipts/{receipt}"]
            assert "Verified on this machine" in page, receipt
        assert "The stewards unlocked the broker" in listed
        assert "The broker was restored: accepted by bank-a, bank-b" in listed
        assert "<strong>1</strong>Enclaves rejected" in pages[""]
        assert "proof was rejected" in pages["log?outcome=rejected"]
        assert "Nothing below is in effect" not in pages["datasets/plain"]
    if profile == "ann":  # who has not reconfirmed since the restore
        assert "Nothing below is in effect" in pages["datasets/anns"]
