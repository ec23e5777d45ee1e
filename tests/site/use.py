"""Short ways to use a site through its commands, its SDK and gRPC."""

import json
import subprocess
import textwrap
from datetime import UTC, datetime, timedelta

from strongroom import Client
from strongroom._agents import agent_versions, source_files
from strongroom._broker import enrolment
from strongroom._broker.connection import Connection
from strongroom._broker.profiles import Profiles
from strongroom._datasets import uploads
from strongroom._runs import run_calls
from strongroom_attestation.dcap.tcb import TcbStatus
from strongroom_proto.pem import read_token
from strongroom_proto.v1 import broker_pb2, identity_pb2, policy_pb2, run_pb2
from tests import forks, naming
from tests.forks import COMMAND
from tests.site.helpers import eventually, unique
from tests.site.projects import pinned, project, write_files


class Use:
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
        return enrolment.log_in(Profiles(self.home), invitation.name, invitation)

    def agent(self, *source, profile=None, **settings):
        folder = project(self.folder / unique("project"), *source, **settings)
        with self.connect(profile) as broker:
            return agent_versions.add_agent(broker, source_files.select(folder)).agent_version

    def dataset(self, content=b"data", name=None, profile=None, append=False):
        """Bytes make a file, and a dict makes a folder. Returns the name."""
        name, is_folder = name or unique("data"), isinstance(content, dict)
        source = write_files(
            self.folder / unique("data"), content if is_folder else {"a.csv": content}
        )
        with self.connect(profile) as broker:
            path = source if is_folder else source / "a.csv"
            uploads.add_dataset(broker, name, path, append=append, key_type=0)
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
            return run_calls.read(
                broker, run_id, run_pb2.RunPart.Value(f"RUN_PART_{part.upper()}")
            )[1]
