"""A broker whose log has every kind of entry, for whatever lists, reports or draws a log.

Import the fixture `every_kind` into a conftest. When the broker gains a kind, add a step here
that causes it: `tests/audit/test_every_kind.py` fails until then.
"""

import fcntl
import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pyrage
import pytest

from strongroom import Client
from strongroom._broker.profiles import Profiles
from strongroom_cli.main import main
from strongroom_host.broker.core.records.catalog import Dataset
from strongroom_host.broker.core.records.governance import Proposal
from strongroom_proto.pem import fingerprint
from strongroom_proto.v1.agent_pb2 import ListAgentVersionsRequest
from strongroom_proto.v1.run_pb2 import CreateRunRequest
from strongroom_proto.v1.secret_pb2 import CreateSecretRequest
from tests.keys import pki
from tests.mcp_servers import by_hand
from tests.meddler import Meddler
from tests.outside import script, serving
from tests.site import LONG_AGO, Site, eventually, fails, pinned
from tests.spoils import REPORT, World
from tests.storage.tools import collect_results, tidy

_ACTIONS = "run", "result", "transcript", "call", "delegate", "derive", "write", "get"
PERMISSIVE = "".join(
    f'permit (principal, action == Action::"{action}", resource);\n' for action in _ACTIONS
)
NOT_EMPTY = (
    'forbid (principal, action == Action::"result", resource) when { context.result_bytes < 1 };'
)
# These take an upgrade, a Vault that is sealed, a move to PostgreSQL and stewards. So they are
# appended through the broker's own log, with the fields that it gives them.
APPENDED = {
    "base.made": {"base": "0" * 64},
    "broker.upgraded": {"authority": "0" * 64},
    "custody.lost": {},
    "custody.regained": {},
    "broker.moved": {"log_size": 1, "log_root": "0" * 64},
    "broker.unlocked": {"measurement": "0" * 64, "settings": "0" * 64},
    "broker.restored": {"log_size": 1, "log_root": "0" * 64, "stewards": ["bank-a", "bank-b"]},
}


@pytest.fixture(scope="session")
def every_kind(template, tmp_path_factory):
    """A running broker. Beside `admin`, it has the profiles `auditor`, `ann` and `app`.

    The first of pytest's processes to need it makes its history, and each runs a copy.
    """
    kept = Site(template.parent / "every-kind")
    kept.folder.mkdir(exist_ok=True)
    with (kept.folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not kept.home.exists():
            make(template, tmp_path_factory).home.rename(kept.home)
    site = Site.copy_of(kept.home, tmp_path_factory.mktemp("every-kind"), "process")
    site.take_profiles(kept)
    try:
        with site.start("--no-worker").connect() as broker:
            listed = broker.agents.ListAgentVersions(ListAgentVersionsRequest())
        (site.script_agent,) = listed.agent_versions
        yield site
    finally:
        site.stop()


def make(template, tmp_path_factory):
    first = Site.copy_of(template, tmp_path_factory.mktemp("before-restore"), "process")
    restored = Site(tmp_path_factory.mktemp("restored"))
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(first.folder)
            History(first, restored).make()
    finally:
        first.stop()
        restored.stop()
    return restored


class History:
    def __init__(self, site, restored):
        self.site, self.restored = site, restored
        self.recovery = pyrage.x25519.Identity.generate()

    def make(self):
        self.start()
        with serving() as server, by_hand({None: ("pay", None)}) as tools:
            self.calls(server, f"{tools.url}/mcp")
        for step in (self.runs, self.approvals, self.releases, self.requests, self.proposals):
            step()
        self.pseudonyms()
        for step in (self.agents, self.identities, self.lifecycle, self.keys, self.restore):
            step()

    def do(self, *arguments, code=0):
        """Runs a command in this process, and gives its JSON."""
        out, err = io.StringIO(), io.StringIO()
        with pytest.MonkeyPatch.context() as patch, redirect_stdout(out), redirect_stderr(err):
            patch.setenv("STRONGROOM_HOME", str(self.site.home))
            patch.setattr(sys, "argv", ["strongroom", *map(str, arguments), "--json"])
            with pytest.raises(SystemExit) as ended:
                main()
        assert ended.value.code == code, (arguments, out.getvalue(), err.getvalue())
        return json.loads(out.getvalue())

    def granted(self, name, *terms):
        self.site.dataset(name=name)
        self.do("grant", name, "--agent", self.agent, *terms)
        return name

    def start(self):
        site = self.site
        (site.home / "broker/bank.pem").write_text((bank := pki.root("CN=Bank")).pem)
        (site.home / "broker/bank.crl").write_bytes(bank.crl())
        self.company("caller")
        recipients = [str(self.recovery.to_public())]
        site.configure(remote_simulated_workers=True, backup_recipients=recipients, result_days=30)
        site.start("--no-worker")
        self.agent = pinned(site.scripted())
        with Meddler(site).working(report={"svn": 9}), fails("ATTESTATION_REFUSED"):
            site.run("", self.granted("plain"))
        site.stop()
        site.transact(lambda tx: [tx.log(kind, **facts) for kind, facts in APPENDED.items()])
        self.company("caller", "approver")
        site.start()
        roles = {"auditor": "auditor", "ann": "owner", "app": "caller", "judge": "approver"}
        for name, role in roles.items():
            site.identity(role, name=name)

    def company(self, *roles):
        rule = {"name": "clerk", "roles": [*roles], "uri": "spiffe://bank.example/clerk"}
        files = {"ca": "bank.pem", "crl": "bank.crl"}
        self.site.configure(company={"bank": files | {"identities": [rule]}})

    def calls(self, server, mcp_url):
        """A session, with outside calls, refused ones, a child, an output and a download."""
        site, do = self.site, self.do
        with site.connect() as broker:
            broker.secrets.CreateSecret(CreateSecretRequest(name="key", value=b"a-long-credential"))
        do("destination", "add", "api", f"{server.url}/ok", "--header", "X-Key: {secret:key}")
        do("destination", "allow", "api")
        do("destination", "add", "tools", mcp_url, "--mcp")
        for name in ("ledger", "watched", "flagged"):
            site.set_policy(site.dataset(name=name), PERMISSIVE)
        child = f"ctx.call_agent({self.agent!r}, {{'code': ''}}, inputs={{'list': 'watched'}})"
        with (
            Client(home=site.home) as client,
            client.session(self.agent, inputs={"data": "ledger"}) as session,
        ):
            session.call({"code": script(f"call('{server.url}/ok'), call('{mcp_url}')")})
            session.call({"code": script(f"for _ in range(5): call('{server.url}/other')")})
            session.call({"code": child})
            session.stream({"code": "ctx.emit('All is well.')"}).wait()
            session.call({"code": "ctx.create('out').write('x')"}, outputs={"out": "flagged"})
        do("dataset", "get", "flagged", "got")
        do("destination", "remove", "api")
        do("destination", "remove", "tools")
        do("secret", "remove", "key")

    def runs(self):
        site, do = self.site, self.do
        self.old_run = site.run("return 1", "plain").run_id
        do("runs", "result", self.old_run)
        do("runs", "result", self.old_run, "--as", "auditor", code=3)
        do("identity", "list", "--as", "app", code=3)
        shaped = site.dataset(name="shaped")
        site.set_policy(shaped, PERMISSIVE + NOT_EMPTY)
        child = f"ctx.call_agent({self.agent!r}, {{'code': ''}}, inputs={{'list': 'shaped'}})"
        with Client(home=site.home) as client:
            task = {"code": f"{child}; ctx.emit(1)"}
            assert [*client.stream(self.agent, inputs={"data": "ledger"}, task=task)] == []
        with fails("AGENT_FAILED"):
            site.run("1 / 0", "plain")
        with fails("POLICY_REFUSED"):
            site.run("", "plain", profile="app")

    def approvals(self):
        site, do = self.site, self.do
        data = self.granted("guarded", "--require-approval", "run", "--approver", "judge")
        for answer in ("approve", "deny", None):
            with site.connect() as broker:
                run = broker.runs.CreateRun(CreateRunRequest(spec=site.spec("", data))).run
            (approval,) = eventually(lambda run=run: site.record(run.id).awaiting)
            if answer:
                do("approvals", "show", approval, "--as", "judge")
                do("approvals", answer, approval, "--as", "judge")
            else:
                do("runs", "cancel", run.id)
            site.ended(run.id)

    def releases(self):
        world = World(self.site.vendor())
        self.site.dataset(name="outside")
        with Client(home=self.site.home) as client:
            with fails("POLICY_REFUSED"):
                client.release("outside", quote=lambda data: world.quote(report_data=data))
            self.do("grant", "outside", "--release", "--mrenclave", REPORT.mrenclave.hex())
            client.release("outside", quote=lambda data: world.quote(report_data=data))

    def requests(self):
        do, data = self.do, self.site.dataset(name="anns", profile="ann")

        def ask():
            return do("grant", "request", data, "--agent", self.agent, "--to", "app")["id"]

        do("requests", "withdraw", ask())
        do("requests", "decline", ask(), "--reason", "Not yet", "--as", "ann")
        (review,) = do("requests", "show", ask(), "--as", "ann")["reviews"]
        do("requests", "approve", review["digest"], "--as", "ann")
        self.site.run("", data, profile="app")

    def proposals(self):
        site, do = self.site, self.do
        data = site.dataset(name="joint")
        site.identity("owner", name="bob")
        adding = [
            f"--add={name}@{fingerprint(Profiles(site.home).load(name).certificate)}"
            for name in ("ann", "bob")
        ]
        do("dataset", "owners", data, *adding, "--quorum", 3)
        do("dataset", "adopt", data, "--as", "ann", "--yes")
        granting = "grant", data, "--agent", self.agent

        def propose(*command):
            before = {each["id"] for each in do("proposals", "list")["proposals"]}
            do(*command)
            (made,) = {each["id"] for each in do("proposals", "list")["proposals"]} - before
            return made

        def sign(proposal, *names):
            for name in names:
                digest = do("proposals", "show", proposal, "--as", name)["digest"]
                do("proposals", "sign", digest, "--as", name)

        sign(withdrawn := propose(*granting), "ann")
        do("proposals", "withdraw", withdrawn, "--as", "ann")
        do("proposals", "withdraw", withdrawn)
        propose(*granting)
        site.change(Proposal, expires=LONG_AGO)
        tidy(site, "expired")
        parts = propose(*granting), propose(*granting, "--to", "app")
        sign(propose("proposals", "merge", *parts), "admin", "ann", "bob")
        site.run("", data)

    def pseudonyms(self):
        Path("people.csv").write_text("name\nAnn Lee\n")
        self.do("dataset", "add", "people", "people.csv", "--pseudonymise", "name")
        self.do("grant", "people", "--agent", self.agent)
        run_id = self.site.run("return ctx.open('data').read()", "people").run_id
        self.do("runs", "result", run_id, "--reveal", code=3)
        self.do("grant", "people", "--agent", self.agent, "--reveal", "5/day")
        self.do("runs", "result", run_id, "--reveal")

    def agents(self):
        do, name = self.do, self.site.scripted().name
        for reference in (name, self.agent):
            do("agent", "suspend", reference)
            do("agent", "resume", reference)
        do("agent", "share", name, "--with", self.site.identity("author", name="dev").name)
        do("pool", "set", name, "--floor", 0, "--ceiling", 0)
        do("agent", "export", self.agent, "image", "--image")
        do("image", "key", "release.pem")
        do("image", "sign", "image", "--key", "release.pem")
        do("agent", "sign", name, "image/agent.sig")
        do("agent", "delete", pinned(self.site.agent(name="unused")))

    def identities(self):
        self.do("identity", "renew", "--as", "app")
        self.do("status", "--as", "app")
        self.do("identity", "revoke", "clerk")
        self.do("identity", "readmit", "clerk")

    def lifecycle(self):
        site, do = self.site, self.do
        Path("own.csv").write_text("1")
        own = "--recovery", self.recovery.to_public()
        do("dataset", "add", "own", "own.csv", *own)
        do("dataset", "recover", "own", "recovered")
        do("dataset", "withdraw", "own@1", "--yes")
        do("dataset", "retain", "own", "--keep-until", "2090-01-01", "--yes")
        do("dataset", "create", "made-from-gone")
        site.grant("made-from-gone", site.scripted(), write=True)
        writing = "ctx.create('out').write('1')"
        site.run(writing, self.granted("gone", "--outputs"), outputs={"out": "made-from-gone"})
        do("dataset", "retain", self.granted("kept"), "--keep-until", "2090-01-01", "--yes")
        site.run("", {"first": "gone", "second": "kept"})
        do("dataset", "destroy", "gone", "--yes")
        site.change(Dataset, {"name": "kept"}, keep_until=LONG_AGO)
        eventually(lambda: any(entry["kind"] == "retained.erased" for entry in site.log()))
        collect_results(site, self.old_run)

    def keys(self):
        do = self.do
        do("custody", "rotate")
        for key in ("log", "token", "ca"):
            do("keys", "rotate", key)
        for profile in ("admin", "auditor", "ann", "app"):
            do("identity", "renew", "--as", profile)
        eventually(lambda: not self.site.workers()[0].busy_slots)
        do("keys", "retire", "ca", "--force")

    def restore(self):
        do, old, new = self.do, self.site, self.restored
        Path("recovery.key").write_text(f"{self.recovery}\n")
        do("trust", "export", "trust.json")
        do("backup", "backup.age")
        old.stop()
        self.site, new.address = new, old.address
        done = do("restore", "backup.age", "--identity", "recovery.key", "--trust", "trust.json")
        new.take_profiles(old)
        new.start("--no-worker")
        for hold in do("reconfirm", "--code", done["code"])["holds"]:
            do("reconfirm", hold["digest"])
        do("backup", "second.age")  # a backup lacks the entry that finishes it
