"""Checks each entry against the authority that the entries before it made.

A receipt alone takes all of this on the broker's word:
1. Whoever was given something was a live identity, under a name that it had.
2. Each decision was made by the policy in force.
3. A dataset was changed only by its owners, and its owners only after a quorum signed a motion.
4. Each release states the true number of earlier runs.
5. A run names the runs that wrote its inputs, and what its relatives let out.
6. No entry of a receipt is skipped.
7. A version was withdrawn only by a quorum, and was given to nobody afterwards.
"""

from collections.abc import Iterable
from datetime import datetime

from strongroom_attestation.log import fold
from strongroom_attestation.log.activity import CHILDREN, EARLIER, Activity
from strongroom_attestation.log.authority import Authority, Record
from strongroom_attestation.log.fold import Facts, Identity, OpenReceipt, Ownership, SessionActivity
from strongroom_attestation.policy.question import OPERATOR
from strongroom_attestation.policy.request import RUN_COUNTS

_FOR_THE_CALLER = (
    *("run.released", "run.succeeded", "gateway.permitted", "gateway.delegated"),
    *("outputs.written", "pieces.released"),
)
_LETTING_OUT = (
    *_FOR_THE_CALLER,
    *("run.read", "key.released", "approval.shown", "approval.granted", "dataset.read"),
    "pseudonyms.revealed",
)
_BY_AN_OWNER = (
    *("policy.changed", "owners.changed", "retention.changed", "proposal.signed"),
    *("dataset.recovered", "version.withdrawn"),
)
_CREATING: dict[str, type[Record]] = {"identity.created": Identity, "dataset.created": Ownership}


class Contradiction(Exception):
    """Its words follow "Entry N"."""


class History:
    def __init__(self) -> None:
        self.authority = Authority()
        # For each signed version of a policy: who owned the dataset until then, and the SHA-256 of
        # the certificate with which each signed.
        self.signed: dict[tuple[str, int], tuple[Ownership, dict[str, str]]] = {}
        # Each start of a sealed broker: the entry's index, and the release's measurement.
        self.unlocked: dict[int, str] = {}
        self.restores: list[str] = []  # when the broker came back from a backup
        self._policies: dict[str, tuple[int, str]] = {}
        self._writers: dict[tuple[str, int], str] = {}  # of each version that a run wrote
        self._signers: dict[str, dict[str, str]] = {}  # of each motion, by its digest
        self._last_motion: dict[str, str] = {}  # that was signed, for each dataset
        self._inputs: dict[str, list[tuple[str, int]]] = {}  # of each run, until it ends
        self._passed: dict[str, tuple[str, set[str]]] = {}  # a dataset's last proposal, and signers
        self._withdrawn: dict[str, list[range]] = {}
        self._states_charges = False  # the first release's entries do not

    def follow(self, entry: Facts, time: datetime) -> None:
        """Raises Contradiction. For a malformed entry, it raises what reading that does."""
        kind = entry["kind"]
        subject = kind.partition(".")[0]
        if kind in _CREATING and self.authority.find(_CREATING[kind], entry[subject]):
            raise Contradiction("creates an identity or a dataset that exists already")
        if kind in _LETTING_OUT:
            self._check_actor(entry)
            self._check_policies(entry)
        if kind in _BY_AN_OWNER:
            self._check_owner(entry)
        if kind in fold.RELEASES:
            self._check_counts(entry, time)
        self._check_sources(entry)
        self._check_withdrawals(entry)
        if entry.get("receipt"):
            self._check_receipt(entry)
        self._remember(entry)
        fold.apply(self.authority, entry, time)

    def releases_between(self, first: int, last: int) -> list[str]:
        """The measurements of the sealed broker that logged those entries, in order."""
        start = max((index for index in self.unlocked if index <= first), default=first)
        serving = (
            unlocking for index, unlocking in self.unlocked.items() if start <= index <= last
        )
        return list(dict.fromkeys(serving))

    def _check_actor(self, entry: Facts) -> None:
        actor = self.authority.find(Identity, entry["actor"])
        # The first release let a read that had begun finish, though its reader was just revoked.
        if not actor or (actor.revoked and entry["kind"] != "run.read"):
            raise Contradiction("gives something to an identity that is unknown or revoked")
        asked_for = {decision["request"]["principal"]["id"] for decision in entry["decisions"]}
        if entry["kind"] in _FOR_THE_CALLER:
            asked_for.add(self.authority.get(OpenReceipt, entry["receipt"]).caller_id)
        if asked_for - {actor.id}:
            raise Contradiction("was decided for someone other than who asked")

    def _check_policies(self, entry: Facts) -> None:
        for decision in entry["decisions"]:
            in_force = self._policies.get(decision["scope"])
            if (decision["policy_version"], decision["policy"]) != in_force:
                raise Contradiction("was decided by a policy that was not in force")
        if entry["kind"] == "run.released":
            asked = {decision["scope"] for decision in entry["decisions"]}
            if {OPERATOR, *dict(self._inputs[entry["receipt"]])} - asked:
                raise Contradiction("releases a run without asking each of its policies")

    def _check_owner(self, entry: Facts) -> None:
        dataset_id = entry["scope" if entry["kind"] == "policy.changed" else "dataset"]
        if not (ownership := self.authority.find(Ownership, dataset_id)):
            return  # the policy is the operator's, or a secret's
        if entry["actor"] not in ownership.owners:
            raise Contradiction("is an owner's act by someone who was no owner")
        signers = self._signers_of_last_motion(dataset_id).keys() & ownership.owners
        if entry["kind"] == "owners.changed" and len(signers) < ownership.quorum:
            raise Contradiction("changes a dataset's owners without the signatures of its quorum")

    def _check_counts(self, entry: Facts, time: datetime) -> None:
        self._states_charges |= "charged" in entry
        for scope, decision in fold.counted_decisions(entry):
            facts, stated = decision["request"]["context"], {}
            if self._states_charges:
                agent = f"runs:{facts['agent']['id']}"
                stated = {(agent, budget): facts[budget] for budget in RUN_COUNTS}
                stated |= {
                    (tag, tag.partition("/")[0]): count
                    for tag, count in decision.get("counts", {}).items()
                }
            stated[facts["measurement"], "total"] = facts["run_number"]
            for (name, budget), count in stated.items():
                true = fold.count_after(self.authority, scope, entry["actor"], name, 1, time)
                if count < true.spent[budget.rpartition("_")[2]]:
                    raise Contradiction("states fewer runs than the log has")

    def _check_sources(self, entry: Facts) -> None:
        if entry["kind"] in ("run.created", "dataset.read", "key.released"):
            inputs = entry["inputs"].items()
            writers = {name: self._writers.get(tuple(version)) for name, version in inputs}
            if {name: run for name, run in writers.items() if run} != entry.get("sources", {}):
                raise Contradiction("hides or invents the run that wrote its input")

    def _check_withdrawals(self, entry: Facts) -> None:
        given: Iterable[tuple[str, int]] = ()
        match entry["kind"]:
            case "version.withdrawn":
                ownership = self.authority.get(Ownership, entry["dataset"])
                proposal, signers = self._passed.pop(entry["dataset"], ("", set()))
                signed = signers & {*ownership.owners} if proposal == entry.get("proposal") else ()
                if ownership.quorum > max(len(signed), 1):
                    raise Contradiction("withdraws a version without the signatures of its quorum")
            case "dataset.read" | "key.released":
                given = entry["inputs"].values()
            case "dataset.recovered":
                given = [(entry["dataset"], entry["version"])]
            case kind if kind in _FOR_THE_CALLER:
                given = self._inputs.get(entry["receipt"], ())
        for dataset_id, number in given:
            if any(number in numbers for numbers in self._withdrawn.get(dataset_id, ())):
                raise Contradiction("gives something from a version that was withdrawn")

    def _check_receipt(self, entry: Facts) -> None:
        receipt = self.authority.find(OpenReceipt, entry["receipt"])
        if (receipt.latest if receipt else None) != entry["after"]:
            raise Contradiction("does not follow the last entry of its receipt")
        for named_id, name in entry.get("names", {}).items():
            if (named := self.authority.find(Identity, named_id)) and name not in named.names:
                raise Contradiction("calls an identity by a name that it never had")
        session = self.authority.find(SessionActivity, entry.get("session", ""))
        earlier = session.so_far if session else Activity()
        children = receipt.children if receipt else Activity()
        for field, true, is_its_place in (
            (EARLIER, earlier, entry["kind"] == "run.created"),
            (CHILDREN, children, fold.ends_a_receipt(entry["kind"])),
        ):
            is_due = self._states_charges and is_its_place and true != Activity()
            if (field in entry or is_due) and entry.get(field) != true.for_the_log():
                raise Contradiction("hides or invents what related runs sent")

    def _remember(self, entry: Facts) -> None:
        match entry["kind"]:
            case "broker.unlocked":
                self.unlocked[entry["index"]] = str(entry["measurement"])
            case "broker.restored":
                self.restores.append(entry["time"])
            case "run.created":
                self._inputs[entry["receipt"]] = [*map(tuple, entry["inputs"].values())]
            case "run.succeeded" | "run.failed" | "run.refused":
                self._inputs.pop(entry["receipt"], None)
            case "policy.changed":
                scope, version = entry["scope"], entry["version"]
                self._policies[scope] = version, entry["sha256"]
                if "mandate" in entry:
                    signers = dict(self._signers_of_last_motion(scope))
                    self.signed[scope, version] = self.authority.get(Ownership, scope), signers
            case "proposal.signed":
                self._signers.setdefault(entry["digest"], {})[entry["actor"]] = entry["certificate"]
                self._last_motion[entry["dataset"]] = entry["digest"]
            case "proposal.passed":
                signers = self._signers.pop(entry["digest"], {})
                self._passed[entry["dataset"]] = entry["proposal"], set(signers)
            case "version.withdrawn":
                numbers = range(entry["version"], entry["last"] + 1)
                self._withdrawn.setdefault(entry["dataset"], []).append(numbers)
            case "outputs.written":
                for version in entry["versions"].values():
                    self._writers[tuple(version)] = entry["run"]

    def _signers_of_last_motion(self, dataset_id: str) -> dict[str, str]:
        return self._signers.get(self._last_motion.get(dataset_id, ""), {})
