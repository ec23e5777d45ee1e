import webbrowser
from urllib.request import ProxyHandler, build_opener

import pytest

from strongroom._broker.profiles import Profiles
from tests.sealed import operator
from tests.site import BEST_JAIL, Site, free_port
from tests.sso.tools import providing


@pytest.fixture(scope="module")
def provider(tmp_path_factory):
    with providing(tmp_path_factory.mktemp("provider")) as started:
        yield started


@pytest.fixture(scope="module")
def site(template, tmp_path_factory, backend, stores, provider):
    site = Site.copy_of(template, tmp_path_factory.mktemp("site"), backend).moved(*stores)
    site.audience = "strongroom-sealed-test" if site.stewards else "strongroom-test"
    short = {"keys_seconds": 1, "workload_seconds": 3, "tower_client_id": "tower"}
    short |= {"require_nonce": False} if site.stewards else {}  # for the device flow
    site.http = f"127.0.0.1:{free_port()}"
    site.write_settings(**{} if stores else {"http": site.http})
    site.write_settings(sso={"bank": provider.table(site.audience, **short)})
    (ca := site.folder / "broker-ca.pem").write_text(Profiles(site.home).load("admin").ca)
    site.sso = "--sso", "--address", site.address, "--ca", ca
    try:
        if site.stewards:
            measurement = site.json("upgrade", "--jail", BEST_JAIL)["measurement"]
            operator.point_stewards(site.launch().stewards, site.address)
            operator.wait_for_state(site.stewards, "which is not approved")
            for steward in site.stewards:
                steward.cli("approve", measurement, "--no-rebuild", "--yes")
            site.wait_until_ready().stewards[0].cli("trust", trust := site.folder / "trust.json")
            site.sso += "--trust", trust
        else:
            site.start_behind() if stores else site.start()
        yield site
    finally:
        site.stop()


@pytest.fixture
def log_in(site, provider, command, monkeypatch):
    """Runs `login --sso`, with a browser in which that subject signs in."""

    def run(sub, *options, again=False, code=0):
        def browse(url):
            back, local = provider.sign_in(url, sub), build_opener(ProxyHandler({}))
            with pytest.raises(OSError, match="400"):  # which must not end the login
                local.open(back.replace("state=", "state=x"))
            local.open(back).close()

        monkeypatch.setattr(webbrowser, "open", browse)
        where = ["--sso"] if again else site.sso
        return command("login", *where, *options, *["--json"] * (not code), site=site, code=code)

    return run
