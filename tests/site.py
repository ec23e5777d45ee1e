"""A real broker in a folder of its own, and short ways to use it through its public entries."""

import copy
import json
import os
import re
import secrets
import shutil
import socket
import sqlite3
import subprocess
import sys
import textwrap
import time
import tomllib
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from functools import cached_property

import psutil
import pytest
import tomli_w

from strongroom import Client, StrongroomError, _enrolment, _running, _source, _uploads
from strongroom._connection import Connection
from strongroom._profiles import Profiles
from strongroom_attestation.dcap.pki import INTEL_ROOT
from strongroom_attestation.dcap.tcb import TcbStatus
from strongroom_host.blobs import Blobs
from strongroom_host.broker.app import cluster_move
from strongroom_host.broker.app.installation import open_installation, simulation_of
from strongroom_host.broker.core.records import Constants, PrivateKey, Run
from strongroom_host.broker.settings.cluster import Stores
from strongroom_host.broker.settings.measured import LAUNCHERS, OPERATORS
from strongroom_host.broker.store.journal import row_name
from strongroom_host.broker.store.tables import archive
from strongroom_host.jail.walls import best_kind
from strongroom_manifests.gramine import LIBOS, LOADER
from strongroom_proto.pem import read_token
from strongroom_proto.v1 import broker_pb2, identity_pb2, policy_pb2, run_pb2
from tests import forks, naming
from tests.forks import COMMAND
from tests.stewards import Steward

# The same, but the simulated processors that its broker hands out lack Intel's patches.
OUT_OF_DATE_COMMAND = [
    sys.executable,
    "-c",
    "from functools import partialmethod\n"
    "from strongroom_attestation.simulation.vendor import Vendor\n"
    "from strongroom_cli.main import main\n"
    "Vendor.processor = partialmethod(Vendor.processor, components=(1,) * 16)\n"
    "main()",
]
BEST_JAIL = best_kind().value
# Runs a command where no cgroup is mounted, as in most containers.
WITHOUT_CGROUPS = (
    *("unshare", "--user", "--map-root-user", "--mount"),
    *("sh", "-c", 'mount -t tmpfs -o ro none /sys/fs/cgroup && exec "$@"', "-"),
)

# One image serves most tests: it runs the function body that its task holds.
SCRIPT_AGENT = """
import textwrap

def main(ctx):
    scope = {}
    exec("def script(ctx):\\n" + textwrap.indent(ctx.task["code"] or "pass", " "), scope)
    return scope["script"](ctx)
"""
_CAS = "public-cas.pem", "destination-cas.pem"
LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def unique(prefix):
    return f"{prefix}-{secrets.token_hex(3)}"


def eventually(condition, seconds=20):
    """For what happens soon but not at once. The limit only stops a hang."""
    give_up, pause = time.monotonic() + seconds, 0.02
    while not (value := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(pause)
        pause = min(pause * 1.3, 0.2)  # asking takes time from what is awaited
    return value


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def fails(code, match=None):
    with pytest.raises(StrongroomError, match=match) as caught:
        yield caught
    assert caught.value.code.name == code, caught.value.message


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def project(
    folder, source=SCRIPT_AGENT, name=None, files=None, dependencies=(), uv=None, **settings
):
    pyproject = {
        "project": {
            "name": name or unique("agent"),
            "version": "1.0",
            "dependencies": [*dependencies],
        },
        "tool": {"strongroom": {"entrypoint": "agent:main", **settings}, "uv": uv or {}},
    }
    own = {"pyproject.toml": tomli_w.dumps(pyproject), "agent.py": textwrap.dedent(source)}
    return write_files(folder, own | (files or {}))


class Site:
    out_of_date = False  # whether its simulated machines are, as most real ones are
    forks = False  # whether commands skip their imports, which no benchmark may
    fills_in_names = False  # whether commands are given the fingerprints that a sealed broker needs

    def __init__(self, folder, backend="process"):
        self.folder, self.home, self.backend = folder, folder / "home", backend
        inherited = (it for it in os.environ if not it.startswith(("STRONGROOM_", "UV_", "PIP_")))
        self.env = {name: os.environ[name] for name in inherited} | {
            "STRONGROOM_HOME": str(self.home),
            "STRONGROOM_BACKEND": backend,
            "UV_CACHE_DIR": str(folder / "uv-cache"),
            "XDG_CONFIG_HOME": str(folder / "no-config"),
        }
        self.process = None
        self.script_agent = None
        self.postgres = self.s3 = self.database = self.behind = None

    @cached_property
    def stewards(self):
        """None, unless it is sealed."""
        return [
            Steward(home, self.env, self.forks) for home in sorted(self.home.glob("stewards/*"))
        ]

    @classmethod
    def copy_of(cls, template, folder, backend, **settings):
        """`init` takes seconds, so most tests start from a copy of what it made."""
        site = cls(folder, backend)

        def link(source, target):
            (os.link if re.search("/(images|releases)/", source) else shutil.copy2)(source, target)

        shutil.copytree(
            template, site.home, copy_function=link, ignore=shutil.ignore_patterns("workers")
        )
        if (cache := template / "workers").exists():  # with the hard links that are inside it
            subprocess.run(["cp", "-a", cache, site.home], check=True)
        site.address = f"127.0.0.1:{free_port()}"
        # Most tests count enclaves or launches, so they have no pools unless they ask.
        site.configure(listen=site.address, **{"pool_ceiling": 0} | settings)
        profile = site.home / "profiles/admin.json"
        profile.write_text(json.dumps(json.loads(profile.read_text()) | {"address": site.address}))
        return site

    def moved(self, postgres=None, s3=None):
        """To those servers, where `database` is also its prefix in the bucket."""
        if postgres:
            self.postgres, self.s3, self.database = postgres, s3, postgres.new_database()
            to = Stores(database=postgres.settings(self.database), s3=s3.settings(self.database))
            cluster_move.move(self.home / "broker", to, lambda _: None)
        return self

    def sibling(self, folder, **settings):
        """Another broker of this cluster, given only what docs/deployment.md says it needs."""
        other = copy.copy(self)
        other.folder, other.home, other.process = folder, folder / "home", None
        other.behind = None
        other.env = self.env | {"STRONGROOM_HOME": str(other.home)}
        (other.home / "broker").mkdir(parents=True)
        for name in ("broker.toml", "master-keys.json", "simulation.json", *_CAS):
            if (path := self.home / "broker" / name).exists():
                shutil.copy(path, other.home / "broker")
        if self.stewards:
            releases = (site.home / "broker/releases" for site in (self, other))
            shutil.copytree(*releases, copy_function=os.link)
            other.stewards = []
        other.address = f"127.0.0.1:{free_port()}"
        other.configure(listen=other.address, **settings)
        other.take_profiles(self)
        return other

    def take_profiles(self, source):
        shutil.copytree(source.home / "profiles", self.home / "profiles", dirs_exist_ok=True)
        for it in self.home.glob("profiles/*.json"):
            it.write_text(json.dumps(json.loads(it.read_text()) | {"address": self.address}))

    def configure(self, **settings):
        if self.stewards and (measured := settings.keys() - OPERATORS - LAUNCHERS):
            pytest.skip(f"On a sealed broker, {min(measured)} changes only with a new release.")
        self.write_settings(**settings)

    def write_settings(self, **settings):
        path = self.home / "broker/broker.toml"
        path.write_text(tomli_w.dumps(tomllib.loads(path.read_text()) | settings))

    def variant_base(self, **changes):
        """Stores a base that differs from the first listed in one byte, and in those fields.

        Returns the digests of both.
        """
        settings = tomllib.loads((self.home / "broker/broker.toml").read_text())
        blobs = Blobs(self.home / "broker/images")
        fields = json.loads(blobs.read(settings["bases"][0])) | changes
        files = fields["layer"]["files"]
        files["python/python3"] = blobs.put(blobs.read(files["python/python3"]) + b"\0")
        if fields["gramine"]:
            files.setdefault(LIBOS, files["python/python3"])
            files.setdefault(LOADER, files["python/python3"])
        return settings["bases"][0], blobs.put(json.dumps(fields).encode())

    def start(self, *options, prefix=()):
        self.launch(*options, prefix=prefix)
        for steward in self.stewards:
            steward.start("--address", self.address)
        return self.wait_until_ready("--no-worker" not in options)

    def launch(self, *options, prefix=()):
        jail = [] if "--jail" in options else ["--jail", BEST_JAIL]
        # So that no test depends on this machine's size. The worker still caps what is really used.
        memory = [] if "--memory" in options or self.backend == "sgx" else ["--memory", "32GiB"]
        arguments, log = ["serve", *jail, *memory, *options], self.folder / "serve.log"
        if self._may_fork and not prefix and not self.out_of_date:
            self.process = forks.Fork(arguments, self.env, [os.devnull, log, log])
        else:
            argv = [*prefix, *(OUT_OF_DATE_COMMAND if self.out_of_date else COMMAND), *arguments]
            with log.open("ab") as output:
                self.process = subprocess.Popen(argv, env=self.env, stdout=output, stderr=output)
        return self

    def wait_until_ready(self, with_worker=True):
        def ready():
            assert self.process.poll() is None, self.output
            try:
                return self.workers() or not with_worker
            except StrongroomError:
                return False

        try:
            eventually(ready, 60)
        except BaseException:
            self._kill()
            raise
        self.accept_machine("")
        return self

    @property
    def _may_fork(self):
        """Not if its environment would make a new interpreter start differently."""
        differing = {name for name, _ in self.env.items() ^ os.environ.items()}
        early = ("PYTHON", "LC_", "LANG", "TZ", "LD_", "OTEL_")
        return self.forks and not any(name.startswith(early) for name in differing)

    def _kill(self):
        """Its worker ends with it."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def start_behind(self, *options):
        """This one gets no worker. `behind` is a second broker, which has one."""
        if self.stewards:  # and so only one serves
            return self.start(*options)
        self.behind = self.sibling(self.folder / "behind").start(*options)
        eventually(self.start("--no-worker").workers)
        return self

    def stop(self):
        try:
            if self.process and self.process.poll() is None:
                self.process.terminate()
                assert self.process.wait(30) == 0, self.output
        finally:
            self._kill()
            for steward in self.stewards:
                steward.stop()
            if self.behind:
                self.behind.stop()
        assert "Traceback" not in self.output, self.output
        assert "\n  Raised " not in self.output, self.output  # which is all that an enclave says
        return self

    @property
    def output(self):
        log = self.folder / "serve.log"
        return log.read_text() if log.exists() else ""

    def descendants(self):
        return psutil.Process((self.behind or self).process.pid).children(recursive=True)

    def enclaves(self):
        found = []
        for process in self.descendants():
            try:
                is_one = process.cmdline()[0].endswith(("ld.so", "libpal.so", "loader"))
                is_the_broker = self.stewards and process.ppid() == self.process.pid
                found += [process] if is_one and not is_the_broker else []
            except (psutil.Error, IndexError):
                continue
        return found

    def vendor(self):
        """The simulated vendor, as only the broker's own machine can have it."""
        return simulation_of(self.home / "broker").vendor(datetime.now(UTC))

    def _skip_if_sealed(self):
        if self.stewards:
            pytest.skip("It opens the broker's state from outside, which a sealed broker forbids.")

    def opened(self):
        self._skip_if_sealed()
        return open_installation(self.home / "broker")

    def transact(self, work, *arguments):
        """As only a holder of the broker's master key can. A running broker follows."""
        with self.opened() as opened:
            return opened.run(work, *arguments)

    def records(self, kind, **where):
        return self.transact(_matching, kind, where)

    def change(self, kind, where=None, /, **changes):
        """For states that take too long to reach, such as a date passing. It logs nothing."""

        def change(tx):
            assert [tx.update(record, **changes) for record in _matching(tx, kind, where or {})]

        self.transact(change)

    def forget(self, kind, **where):
        self.transact(lambda tx: tx.drop(*_matching(tx, kind, where)))

    def trust_intel(self):
        """As `init` without --simulation leaves it."""
        self.change(Constants, root=INTEL_ROOT)
        self.forget(PrivateKey, id="simulated root")

    def falsify(self, run_id, **changes):
        """A finished run's record, as a dishonest broker would. It restarts to forget the old."""

        def rewrite(tx):
            tx.archive(run := tx.recall(Run, run_id).replace(**changes))
            tx.execute(archive.delete().filter_by(name=row_name(Run, run.key)))

        self._skip_if_sealed()
        self.stop()
        self.transact(rewrite)
        self.start()

    def sql(self, statement, *parameters):
        if self.postgres:
            with self.postgres.connect(self.database) as db:
                done = db.execute(_for_postgres(statement, db), parameters or None)
                return done.fetchall() if done.description else []
        with closing(sqlite3.connect(self.home / "broker/broker.db", timeout=20)) as db, db:
            return db.execute(statement, parameters).fetchall()

    def log(self, run_id=None):
        entries = [json.loads(entry) for (entry,) in self.sql("SELECT entry FROM log ORDER BY seq")]
        return [it for it in entries if run_id in (None, it.get("run"))]

    def cli(self, *arguments, code=0, stdin=b""):
        arguments, given = self.before_command(arguments), {"env": self.env, "cwd": self.folder}
        if self._may_fork and not stdin:  # which a user would pipe in
            done = forks.run(arguments, **given)
        else:
            argv = [*COMMAND, *map(str, arguments)]
            done = subprocess.run(argv, **given, input=stdin, capture_output=True)
        done.text = (done.stdout + done.stderr).decode(errors="replace")
        assert done.returncode == code, done.text
        self.after_command(arguments, code)
        return done

    def before_command(self, arguments):
        return naming.arguments(self, arguments) if self.fills_in_names else arguments

    def after_command(self, arguments, code):
        if code == 0 and arguments[:2] in (("dataset", "add"), ("dataset", "create")):
            profile = arguments[arguments.index("--as") + 1] if "--as" in arguments else None
            self.accept_machine(arguments[2], profile)

    def accept_machine(self, dataset, profile=None):
        """As its owner would, where the machine may not be up to date. "" is for a task alone."""
        if self.backend != "sgx" and not self.out_of_date:
            return
        request = policy_pb2.CreateExceptionRequest(
            dataset=dataset,
            findings=set(TcbStatus) - {TcbStatus.UP_TO_DATE, TcbStatus.REVOKED},
            reason="It is only test data.",
            expire_time=datetime.now(UTC) + timedelta(days=7),
        )
        with self.connect(profile) as broker:
            broker.policies.CreateException(request)

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)

    def connect(self, profile=None):
        return Connection(Profiles(self.home).load(profile))

    def workers(self):
        with self.connect() as broker:
            return broker.broker.GetStatus(broker_pb2.GetStatusRequest()).workers

    def invite(self, *roles, name=None):
        with self.connect() as broker:
            request = identity_pb2.CreateIdentityRequest(
                name=name or unique(roles[0]), roles=[f"ROLE_{it.upper()}" for it in roles]
            )
            return read_token(broker.identities.CreateIdentity(request).token)

    def identity(self, *roles, name=None):
        invitation = self.invite(*roles, name=name)
        return _enrolment.log_in(Profiles(self.home), invitation.name, invitation)

    def agent(self, *source, profile=None, **settings):
        folder = project(self.folder / unique("project"), *source, **settings)
        with self.connect(profile) as broker:
            return _uploads.add_agent(broker, _source.select(folder)).agent_version

    def dataset(self, content=b"data", name=None, profile=None, append=False):
        """Bytes make a file, and a dict makes a folder. Returns the name."""
        name, is_folder = name or unique("data"), isinstance(content, dict)
        source = write_files(
            self.folder / unique("data"), content if is_folder else {"a.csv": content}
        )
        with self.connect(profile) as broker:
            path = source if is_folder else source / "a.csv"
            _uploads.add_dataset(broker, name, path, append=append, key_type=0)
        self.accept_machine(name, profile)
        return name

    def grant(self, dataset, agent, profile=None, **terms):
        with self.connect(profile) as broker:
            request = policy_pb2.CreateGrantRequest(dataset=dataset, agent=pinned(agent), **terms)
            if self.stewards:
                naming.pin(self, broker, request)
            return broker.policies.CreateGrant(request).grant

    def permit(self, *names, action=""):
        """Cedar that lets them do that, or anything that needs no naming, with the script agent."""
        with self.connect() as broker:
            listed = broker.identities.ListIdentities(
                identity_pb2.ListIdentitiesRequest()
            ).identities
        whom = ", ".join(f'Caller::"{each.id}"' for each in listed if each.name in names)
        what = f'action == Action::"{action}"' if action else "action"
        code = f'context.measurement == "{self.scripted().mrenclave}"'
        return f"permit (principal, {what}, resource) when {{ principal in [{whom}] && {code} }};\n"

    def set_policy(self, dataset, cedar, profile=None):
        named = naming.everyone(self)
        request = policy_pb2.SetPolicyRequest(dataset=dataset, cedar=cedar, identities=named)
        with self.connect(profile) as broker:
            broker.policies.SetPolicy(request)
        self.accept_machine(dataset, profile)

    def granted(self, content=b"data", **terms):
        """A new dataset on which the script agent may run."""
        dataset = self.dataset(content)
        self.grant(dataset, self.scripted(), **terms)
        return dataset

    def scripted(self):
        self.script_agent = self.script_agent or self.agent()
        return self.script_agent

    def run(self, code, dataset, agent=None, profile=None, **options):
        inputs = dataset if isinstance(dataset, dict) else {"data": dataset}
        with Client(profile, home=self.home) as client:
            task = {"code": textwrap.dedent(code)}
            return client.run(pinned(agent or self.scripted()), inputs=inputs, task=task, **options)

    def spec(self, code, dataset, **fields):
        task = json.dumps({"code": textwrap.dedent(code)})
        agent = pinned(self.scripted())
        return run_pb2.RunSpec(agent=agent, inputs={"data": dataset}, task_json=task, **fields)

    def begin(self, code, dataset, profile=None):
        """Start a run, and wait until its enclave has the task."""
        with self.connect(profile) as broker:
            run = broker.runs.CreateRun(run_pb2.CreateRunRequest(spec=self.spec(code, dataset))).run
        eventually(lambda: self.record(run.id).state != run_pb2.RUN_STATE_PENDING)
        return run.id

    def record(self, run_id, profile=None):
        with self.connect(profile) as broker:
            return broker.runs.GetRun(run_pb2.GetRunRequest(id=run_id)).run

    def ended(self, run_id):
        eventually(lambda: self.record(run_id).HasField("end_time"))
        return self.record(run_id)

    def read(self, run_id, part, profile=None):
        with self.connect(profile) as broker:
            return _running.read(broker, run_id, run_pb2.RunPart.Value(f"RUN_PART_{part.upper()}"))[
                1
            ]


def _for_postgres(statement, db):
    """Tests make a write fail with a trigger, which they spell as SQLite does."""
    if dropped := re.fullmatch(r"DROP TRIGGER (\w+)", statement):
        return f'DROP FUNCTION "{dropped[1]}" CASCADE'
    trigger = (
        r"CREATE TRIGGER (\w+) (.+? ON \w+) (?:WHEN (.+) )?BEGIN SELECT RAISE\(\w+, ('.*')\); END"
    )
    if made := re.fullmatch(trigger, statement):
        name, event, when, text = made.groups()
        body = f"$$ BEGIN RAISE {text}; END $$"
        db.execute(f'CREATE FUNCTION "{name}"() RETURNS trigger LANGUAGE plpgsql AS {body}')
        each = f"FOR EACH ROW WHEN ({when or 'true'})"
        return f'CREATE TRIGGER "{name}" {event} {each} EXECUTE FUNCTION "{name}"()'
    return statement.replace("%", "%%").replace("?", "%s") if "?" in statement else statement


def pinned(agent):
    return agent if isinstance(agent, str) else f"{agent.name}@{agent.mrenclave}"


def _matching(tx, kind, where):
    found = tx.every(kind)
    return [each for each in found if all(getattr(each, name) == where[name] for name in where)]
