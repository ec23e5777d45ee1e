import json
import os
import socketserver
import threading
from contextlib import contextmanager, suppress

import pytest

from tests import forks
from tests.gateway.conftest import cage, do, server  # noqa: F401
from tests.shared import program
from tests.site import eventually, unique

OFFLINE = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]


@contextmanager
def tower(site, *options):
    """Gives its link. It must stop cleanly."""
    out, err = (site.folder / unique(stream) for stream in ("tower-out", "tower-err"))
    out.touch()
    process = forks.Fork(["tower", "--json", *options], site.env, [os.devnull, out, err])
    try:
        eventually(lambda: out.read_text().endswith("}\n") or process.poll() is not None, 60)
        assert process.poll() is None, out.read_text() + err.read_text()
        yield json.loads(out.read_text())["link"]
        process.terminate()
        assert process.wait(30) == 0
    finally:
        process.kill()
        process.wait()
    assert "Traceback" not in err.read_text(), err.read_text()


class _Unavailable(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(ConnectionError):
            self.request.recv(1 << 16)
            self.request.sendall(b"HTTP/1.1 503 Service Unavailable\r\n\r\n")
            self.request.recv(1)


class _Proxy(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True


@contextmanager
def proxy_of_a_broker_that_is_down(port=0):
    """Gives its address."""
    with _Proxy(("127.0.0.1", port), _Unavailable) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{proxy.server_address[1]}"
        finally:
            proxy.shutdown()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=OFFLINE)


@contextmanager
def opened(browser, site, *options, **settings):
    """A tab on the overview. Nothing may break the CSP, raise, or come from anywhere else."""
    with tower(site, *options) as link, browser.new_context(**settings) as context:
        tab, problems, origin = context.new_page(), [], link.partition("/enter")[0]
        tab.set_default_timeout(20_000)
        tab.on("pageerror", problems.append)
        tab.on("dialog", problems.append)
        tab.on("console", lambda it: "status of" in it.text or problems.append(it.text))
        tab.on("request", lambda it: it.url.startswith(origin) or problems.append(it.url))
        tab.goto(link)
        tab.get_by_role("heading", name="Overview").wait_for()
        tab.root = tab.url
        yield tab
        assert problems == []


@pytest.fixture(scope="module")
def tab(browser, site):
    with opened(browser, site) as it:
        yield it
