"""Every link that each role is offered leads somewhere, and says what it leads to."""

import html
import re

import pytest

from tests.site import fails, pinned
from tests.tower.conftest import tower
from tests.tower.test_gate import Visitor
from tests.tower.test_overview import words

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def versions(site):
    """Two versions of `aml`, oldest first, in a broker that has much which not all may open."""
    for name, roles in {"ann": ["owner"], "bob": ["owner"], "ops": ["admin", "caller"]}.items():
        site.identity(*roles, name=name)
    for role in ("author", "caller", "approver", "auditor"):
        site.identity(role, name=role)
    agent = site.scripted()
    old, new = (
        site.agent(f"def main(ctx): return {n}", name="aml", profile="author") for n in (1, 2)
    )
    gone = site.agent(name="gone")
    site.dataset(name="source", profile="bob"), site.dataset(name="other", profile="ann")
    site.cli("dataset", "create", "made", "--as", "ann")
    site.grant("source", agent, "bob", caller="caller", outputs=True, delegate=True)
    site.grant("made", agent, "ann", caller="caller", write=True)
    site.grant("made", gone, "ann", caller="caller")
    site.cli(
        "grant", "made", "--agent", "gone", "--signer", "a" * 64, "--min-svn", 0, "--as", "ann"
    )
    # Ann owns only what this writes, and the data of a child that is refused.
    code = f"""
        ctx.create('out', 'w').close()
        try: ctx.call_agent({pinned(old)!r}, inputs={{'it': 'other'}})
        except Exception: pass
    """
    site.run(code, "source", profile="caller", outputs={"out": "made"})
    with fails("POLICY_REFUSED"):
        site.run("", "source", gone, profile="caller")
    site.cli("dataset", "get", "source", "copy", "--as", "bob", code=3)
    site.cli("agent", "delete", pinned(gone))
    by_hand = f'when {{ context.measurement == "{new.mrenclave}" }};'
    site.set_policy(
        "other", f'forbid (principal, action == Action::"run", resource) {by_hand}', "ann"
    )
    return old, new


def crawl(visitor):
    pages, waiting = {}, [("", "")]
    while waiting:
        link, source = waiting.pop()
        path, _, anchor = link.partition("#")
        if path not in pages:
            reply = visitor.get(path)
            assert reply.status == 200, (source, link, words(reply.text))
            pages[path] = reply.text
            assert 'role="alert"' not in reply.text.partition("<main")[2], (source, link)
            for found in map(html.unescape, re.findall('<a [^>]*href="([^"]*)', reply.text)):
                assert found.startswith((visitor.root, "#")), (link, found)
                waiting.append((path * (found[0] == "#") + found.removeprefix(visitor.root), link))
        assert not anchor or f'id="{anchor}"' in pages[path], (source, link)
    return pages


@pytest.mark.parametrize("name", ["ann", "bob", "ops", "author", "caller", "approver", "auditor"])
def test_no_link_is_dead(site, versions, name):
    before, (old, new) = len(site.log()), versions
    with tower(site, "--as", name) as link:
        pages = crawl(Visitor(link))
    assert site.log()[before:] == []  # which a refusal would be in
    assert {"datasets/made", f"agents/aml/{old.mrenclave}", "stop"} <= {*pages}
    made = pages["datasets/made"]
    if name in ("ann", "auditor"):
        assert "This version was deleted" in pages["agents/gone"]
        assert re.search(r'With\s+exactly <a href="[^"]+/agents/gone/\w{64}"', made)
        assert f'/agents/aml/{new.mrenclave}"' in pages["datasets/other"]
        assert ("a run that you may not open" in made) == (name == "ann")
        assert re.search(">its receipt</a>" if name == "ann" else ">Written</a>", made)
    if name == "author":
        for this, query in (
            (new, ""),
            (new, f"?since={old.mrenclave}"),
            (old, f"?since={new.mrenclave}"),
        ):
            said = words(pages[f"agents/aml/{this.mrenclave}{query}"])
            assert f"{old.mrenclave[:8]} (older) to 1.0 {new.mrenclave[:8]} (newer)" in said
            assert re.search(r"-def main\(ctx\): return 1.*\+def main\(ctx\): return 2", said)
        assert "Changes from" not in pages[f"agents/aml/{old.mrenclave}"]
