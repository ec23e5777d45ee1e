"""Once the faults are over, asks for everything back, through the public entries."""

import hashlib
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from strongroom import StrongroomError
from strongroom._broker.connection import pages
from strongroom._runs import run_calls
from strongroom_proto.v1 import dataset_pb2, run_pb2
from tests.faults.faults import soon
from tests.faults.load import WRITTEN, state_of
from tests.site import COMMAND


def collect(deployment, history):
    site, folder = deployment.site, deployment.folder
    with site.connect() as broker, ThreadPoolExecutor(4) as threads:

        def listed(**only):
            request = run_pb2.ListRunsRequest(page_size=500, **only)
            return [run for page in pages(broker.runs.ListRuns, request) for run in page.runs]

        def settled():
            time.sleep(0.2)
            return not listed(state="RUN_STATE_PENDING") + listed(state="RUN_STATE_RUNNING")

        soon(settled, 60)  # with no restart, which would end them
        runs = listed()
        records = threads.map(lambda it: _record(broker, it), runs)
        history.runs = dict(zip((it.id for it in runs), records, strict=True))
        names = [
            it.name
            for page in pages(broker.datasets.ListDatasets, dataset_pb2.ListDatasetsRequest())
            for it in page.datasets
        ]
        for name in {*names} - {WRITTEN}:
            site.grant(name, "", get="uploads")
        versions = [
            f"{name}@{it.number}"
            for name in names
            for page in pages(
                broker.datasets.ListDatasetVersions,
                dataset_pb2.ListDatasetVersionsRequest(dataset=name),
            )
            for it in page.versions
        ]
        digests = threads.map(lambda it: _digest(broker, it), versions)
        history.versions = dict(zip(versions, digests, strict=True))
    site.cli("trust", "export", trust := folder / "trust.json")
    site.cli("log", "export", log := folder / "log.jsonl")
    site.cli("audit", "export", folder / "bundle.zip")
    history.trust, history.log = trust.read_text(), log.read_text().splitlines()


def verify_offline(folder, history):
    """For when no broker is running."""
    (kept := folder / "checkpoint.txt").write_text(history.checkpoints[-1])
    given = folder / "bundle.zip", "--trust", folder / "trust.json", "--checkpoint", kept
    done = subprocess.run([*COMMAND, "verify", *given, "--json"], capture_output=True, text=True)
    history.verified = {"code": done.returncode, "said": json.loads(done.stdout or "{}")}
    (folder / "bundle.zip").unlink()


def _record(broker, run):
    record = state_of(run) | {"outputs": [*run.outputs]}
    if run.state == run_pb2.RUN_STATE_SUCCEEDED:
        try:
            record["result"] = json.loads(run_calls.read(broker, run.id, "RUN_PART_RESULT")[1])
        except StrongroomError as error:
            record["result"] = error.code.name
    return record


def _digest(broker, version):
    try:
        with broker.errors():
            steps = broker.datasets.ReadDataset(dataset_pb2.ReadDatasetRequest(dataset=version))
            return hashlib.sha256(b"".join(it.data for it in steps)).hexdigest()
    except StrongroomError as error:
        return error.code.name
