"""Clients that keep working through the faults, and write down all that they are told."""

import copy
import hashlib
import itertools
import os
import random
import threading
import time
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

from strongroom import Client, StrongroomError
from strongroom._broker.connection import Connection
from strongroom._broker.profiles import Profiles
from strongroom._datasets import uploads
from strongroom._runs import run_calls
from strongroom_proto.v1 import (
    dataset_pb2,
    destination_pb2,
    log_pb2,
    policy_pb2,
    run_pb2,
    secret_pb2,
)
from tests.site import pinned
from tests.spoils import REPORT, World

UPLOADS, WRITTEN, SECRET = "uploads", "written", "secret:key"
DEADLINE = 20  # seconds
_PASSED = ["card"]  # which a digest can look like
BUDGETS = [{"calls_in_month": 7, "calls_in_run": 3}, {"runs": 4}]


def state_of(run):
    state = run_pb2.RunState.Name(run.state).removeprefix("RUN_STATE_")
    return {"state": state, "reason": run.error.reason}


class Load:
    def __init__(self, deployment, history, url, seed):
        self._deployment, self._history, self._url, self._seed = deployment, history, url, seed
        self._home, self._numbers = deployment.client_home, itertools.count()
        self._stopping, self._threads = threading.Event(), []
        self._world, self._metered, self._read = World(deployment.vendor), {}, 0
        site = deployment.site
        with site.connect() as broker:
            api = destination_pb2.Destination(name="api", url=url)
            request = destination_pb2.CreateDestinationRequest(destination=api)
            digest = broker.destinations.CreateDestination(request).destination.digest
            self._calling = {"destinations": [f"api@{digest}"], "passed": _PASSED}
            broker.secrets.CreateSecret(secret_pb2.CreateSecretRequest(name="key", value=b"k" * 32))
            broker.datasets.CreateDataset(dataset_pb2.CreateDatasetRequest(name=WRITTEN))
            self._upload(broker, UPLOADS, b"first")
            self._plain = self._dataset(broker)
        history.budgets[self._plain] = {}
        self._first = self.new_agent()
        site.grant(SECRET, "", release={"mrenclave": REPORT.mrenclave.hex()})

    def new_agent(self):
        """For all but budgets, which are for one agent. Workers have yet to fetch it."""
        site, source = self._deployment.site, Path(__file__).with_name("agent.py").read_text()
        files = {"ballast.txt": os.urandom(150 << 10).hex()}  # more than a filled disk has left
        agent = pinned(site.agent(source, files=files, memory="256MiB"))
        site.grant(self._plain, agent, outputs=True, **self._calling)
        site.grant(WRITTEN, agent, write=True)
        for it in (WRITTEN, self._plain):
            site.grant(it, agent, get="outputs")
        self._agent = agent
        return agent

    def start(self):
        jobs = {
            self.run_once: 0.1,
            self.run_with_retries: 0.1,
            self.run_on_a_budget: 0.1,
            self.run_and_watch: 0.1,
            self.use_a_session: 0.1,
            self.upload: 0.8,
            self.obtain_a_key: 0.5,
            self.follow_the_log: 0.5,
        }
        # Two race for each budget.
        for number, (job, rest) in enumerate([*jobs.items(), (self.run_on_a_budget, 0.1)]):
            given = job, rest, random.Random(f"{self._seed}/{number}")
            self._threads.append(threading.Thread(target=self._keep_at, args=given, daemon=True))
            self._threads[-1].start()

    def close(self):
        self._stopping.set()
        give_up = time.monotonic() + 120
        for it in self._threads:
            it.join(max(give_up - time.monotonic(), 0))
        if any(it.is_alive() for it in self._threads):
            self._history.mishaps.append("A client was still waiting two minutes after the end.")
        self._threads = []

    def succeeds(self, profile):
        """Whether a fresh run does, through that broker."""
        with suppress(StrongroomError), self._noting(), Client(profile, home=self._home) as client:
            return self._run(client, self._request(random.Random(0), self._plain, brief=True))
        return False

    def run_once(self, chance):
        with self._client(chance) as client:
            self._run(client, self._request(chance, self._plain))

    def run_with_retries(self, chance, dataset=None):
        """Through any broker. Even an answer that is final may be asked for again."""
        request = self._request(chance, dataset or self._plain, keyed=True)
        tag = request["task"]["tag"]
        for attempt in range(8):
            with suppress(StrongroomError), self._noting(), self._client(chance) as client:
                self._run(client, request)
            said = [it for it in self._history.answers[-200:] if it["tag"] == tag]
            if any(it.get("reason") == "POLICY_REFUSED" for it in said):
                return "refused"
            if (said and chance.random() < 0.7) or self._stopping.wait(0.3 * attempt):
                break
        return None

    def run_on_a_budget(self, chance):
        """A budget that has run out is replaced, so that many faults come near the end of one."""
        if not (dataset := self._metered.get(kind := chance.randrange(len(BUDGETS)))):
            with self._connection(chance) as broker:
                dataset = self._metered[kind] = self._granted(broker, BUDGETS[kind])
        refused = self.run_with_retries(chance, dataset)
        tags = {
            tag for tag, it in self._history.requests.copy().items() if it["dataset"] == dataset
        }
        if refused or len(tags) > 7:
            self._metered.pop(kind, None)

    def run_and_watch(self, chance):
        """Begun at one broker, and then followed or cancelled at any."""
        request = self._request(chance, self._plain, keyed=chance.random() < 0.5)
        tag, spec = request["task"]["tag"], run_calls.spec_of(**request)
        with self._connection(chance) as broker:
            run = broker.runs.CreateRun(run_pb2.CreateRunRequest(spec=spec), DEADLINE).run
        self._told(tag, run.id, **state_of(run))
        with self._connection(chance) as broker:
            if chance.random() < 0.25:
                time.sleep(chance.uniform(0, 0.5))
                run = broker.runs.CancelRun(run_pb2.CancelRunRequest(id=run.id), DEADLINE).run
                self._told(tag, run.id, **state_of(run))
            for it in broker.runs.WatchRun(run_pb2.WatchRunRequest(id=run.id), DEADLINE):
                self._told(tag, run.id, **state_of(it.run))

    def use_a_session(self, chance):
        with (
            self._client(chance) as client,
            client.session(self._agent, inputs={"data": self._plain}, timeout=DEADLINE) as session,
        ):
            for _ in range(chance.randint(1, 8)):
                request = self._request(chance, self._plain, keyed=chance.random() < 0.5)
                task = request["task"] | {"input": "data"}
                key, outputs = request["idempotency_key"], {task["tag"]: WRITTEN}
                with self._telling(task["tag"]), self._client(chance) as through_any:
                    (it := copy.copy(session))._client = through_any
                    run = it.call(task, outputs=outputs, timeout=DEADLINE, idempotency_key=key)
                self._succeeded(task["tag"], run)

    def upload(self, chance):
        with self._connection(chance) as broker:
            self._upload(broker, UPLOADS, os.urandom(int(2 ** chance.uniform(8, 20.5))))

    def obtain_a_key(self, chance):
        with self._client(chance) as client:
            released = client.release(
                SECRET, quote=lambda it: self._world.quote(report_data=it), timeout=DEADLINE
            )
            self._history.keys.append(released.id)

    def follow_the_log(self, chance):
        with self._connection(chance) as broker:
            for it in broker.log.ReadLog(log_pb2.ReadLogRequest(start_index=self._read), DEADLINE):
                self._history.entries |= {str(n): e for n, e in enumerate(it.entries, self._read)}
                self._history.checkpoints += filter(None, [it.checkpoint])
                self._read += len(it.entries)

    def _keep_at(self, job, rest, chance):
        while not self._stopping.wait(chance.uniform(0, 2 * rest)):
            try:
                with suppress(StrongroomError), self._noting():
                    job(chance)
            except Exception:
                self._history.mishaps.append(f"A client failed: {traceback.format_exc()}")

    def _request(self, chance, dataset, keyed=False, brief=False):
        tag, metered = f"t{next(self._numbers)}", dataset != self._plain
        calls = 1 if brief else chance.choice([1, 2, 4] if metered else [0, 0, 1, 2, 4])
        copies = 0 if brief or metered else chance.choice([0, 0, 1, 5000])
        self._history.requests[tag] = {"dataset": dataset, "keyed": keyed, "copies": copies}
        task = {"tag": tag, "input": tag, "url": self._url, "copies": copies}
        task["calls"] = chance.choices(["GET", "POST"], k=calls)
        task["seconds"] = 0 if brief else chance.uniform(0, 0.4)
        outputs, key = {tag: WRITTEN} if copies else {}, tag if keyed else None
        given = {"agent": self._first if metered else self._agent, "inputs": {tag: dataset}}
        return given | {"task": task, "outputs": outputs, "idempotency_key": key}

    def _run(self, client, request):
        with self._telling(tag := request["task"]["tag"]):
            run = client.run(timeout=DEADLINE, **request)
        self._succeeded(tag, run)
        self._history.receipts.append(run.receipt.decode())
        return True

    def _dataset(self, broker):
        name, content = f"data-{next(self._numbers)}", os.urandom(100_000)
        self._history.digests[name] = hashlib.sha256(content).hexdigest()[:16]
        self._upload(broker, name, content)
        return name

    def _granted(self, broker, budget):
        """Grants add up, so a dataset whose grant was not acknowledged is never used."""
        terms = {"max_runs": budget["runs"]} if "runs" in budget else {"budgets": budget}
        name = self._dataset(broker)
        request = policy_pb2.CreateGrantRequest(
            dataset=name, agent=self._first, **terms, **self._calling
        )
        broker.policies.CreateGrant(request, DEADLINE)
        self._history.budgets[name] = budget
        return name

    def _upload(self, broker, name, content):
        sent = {"dataset": name, "sha256": hashlib.sha256(content).hexdigest()}
        self._history.uploads.append(sent)
        (path := self._home / f"upload-{threading.get_ident()}").write_bytes(content)
        added = uploads.add_dataset(broker, name, path, append=False, key_type=0)
        sent["version"] = added.dataset.latest.number

    def _succeeded(self, tag, run):
        written = {"output": run.outputs[tag]} if run.outputs else {}
        self._told(tag, run.run_id, state="SUCCEEDED", reason="", result=run.result, **written)

    def _told(self, tag, run_id, **what):
        self._history.answers.append({"tag": tag, "run": run_id, **what})

    @contextmanager
    def _telling(self, tag):
        try:
            yield
        except StrongroomError as error:
            if error.run_id:
                self._told(tag, error.run_id, reason=error.code.name, message=error.message)
            raise

    @contextmanager
    def _noting(self):
        try:
            yield
        except StrongroomError as error:
            said = {"time": time.time(), "code": error.code.name, "message": error.message}
            self._history.errors.append(said)
            raise

    def _client(self, chance):
        return Client(chance.choice(self._deployment.brokers).name, home=self._home)

    def _connection(self, chance):
        return Connection(Profiles(self._home).load(chance.choice(self._deployment.brokers).name))
