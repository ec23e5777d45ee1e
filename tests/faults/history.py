"""What was seen during a trial, as plain data. Only the last part is asked of the broker.

A request has a tag, which is also the name of an input or an output, so the log shows whose each
run is. A proof is TAG.EXECUTION.DIGEST: the agent had that task, and could read that dataset.
"""

import json
from dataclasses import asdict, dataclass, field


@dataclass
class History:
    faults: list = field(default_factory=list)
    mishaps: list = field(default_factory=list)  # such as a recovery that never came
    outputs: dict = field(default_factory=dict)  # of each process

    # What clients sent and were told.
    requests: dict = field(default_factory=dict)  # by tag: dataset, keyed, copies
    answers: list = field(default_factory=list)  # tag, run, and what was said of it
    errors: list = field(default_factory=list)  # time, code, message
    digests: dict = field(default_factory=dict)  # of what the agent should read, by dataset
    budgets: dict = field(default_factory=dict)  # by dataset
    uploads: list = field(default_factory=list)  # dataset, sha256, and any version given
    keys: list = field(default_factory=list)  # the id of each release to a client
    checkpoints: list = field(default_factory=list)
    entries: dict = field(default_factory=dict)  # by index, as an auditor read them
    receipts: list = field(default_factory=list)

    # What was seen with no broker's help.
    calls: list = field(default_factory=list)  # at the outside server: proof, number, month
    sightings: list = field(default_factory=list)  # proofs, in /proc
    forks: dict = field(default_factory=dict)  # by steward, if it is sealed: why each was refused

    # What the broker had in the end.
    trust: str = ""
    log: list = field(default_factory=list)  # the lines of an export
    runs: dict = field(default_factory=dict)  # by id: state, reason, result, outputs
    versions: dict = field(default_factory=dict)  # the SHA-256 of each, as downloaded
    verified: dict = field(default_factory=dict)  # what `verify` made of a bundle of it all

    def save(self, path):
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path):
        return cls(**json.loads(path.read_text()))

    def logged(self, *kinds):
        entries = (it for it in map(json.loads, self.log) if isinstance(it, dict))
        return [it for it in entries if not kinds or it["kind"] in kinds]

    def tags(self):
        """Of each run in the log."""
        return {
            it["run"]: tag
            for it in self.logged("run.created")
            for tag in (*it["inputs"], *it.get("outputs", ()))
            if tag in self.requests
        }

    def proofs(self):
        """Each that reached anyone."""
        results = [it.get("result") for it in (*self.answers, *self.runs.values())]
        found = {*self.sightings, *(it["proof"] for it in self.calls), *results}
        return sorted(it for it in found if it and it.count(".") == 2)
