"""Granting, requesting and revoking all the datasets of a job at once.

The broker changes one policy at a time. So every grant is previewed before the first is made, and
repeating a call makes only the grants that are missing.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from strongroom._arguments import listed
from strongroom._broker.connection import Connection
from strongroom._policy import grants, job_leftovers, reviews, sealed_brokers
from strongroom._policy.reviews import Signed, sign_own
from strongroom._workspace import Workspace
from strongroom_proto import job_grants
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.job_grants import Job
from strongroom_proto.limits import check_name
from strongroom_proto.v1 import dataset_pb2, review_pb2
from strongroom_proto.v1 import policy_pb2 as pb
from strongroom_proto.v1.broker_pb2 import GetStatusRequest

Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Granted:
    """The job's grants on one dataset."""

    dataset: str
    grants: list[pb.CreateGrantResponse]
    signed: list[Signed]  # the proposals that they became, if the dataset has a quorum

    def signed_for(self, grant: pb.CreateGrantResponse) -> Signed | None:
        """The signed proposal that has this grant: its own, or the one it was merged into."""
        for signed in self.signed:
            motion = signed.proposed.motion
            if grant.proposal in (motion.proposal, *motion.detail.get("merges", ())):
                return signed
        return None


@dataclass(frozen=True)
class Revoked:
    dataset: str
    grants: list[pb.Grant]
    signed: Signed | None
    withdrawn: list[str]  # your proposals that would have made such a grant
    still_proposed: list[str]  # and those of other owners

    @property
    def withdrawals(self) -> list[str]:
        return [f"On {self.dataset}, withdrew {proposal}." for proposal in self.withdrawn]


@dataclass
class Outcome:
    granted: list[Granted] = field(default_factory=list)
    revoked: list[Revoked] = field(default_factory=list)
    created: list[str] = field(default_factory=list)  # outputs that did not exist
    skipped: dict[str, list[str]] = field(default_factory=dict)  # others' datasets, with owners


def job_of(inputs: Names, output: Names, ancestor: Names, download: Names) -> Job:
    return job_grants.parse(listed(inputs), listed(output), listed(ancestor), listed(download))


def grant(
    broker: Connection,
    job: Job,
    terms: pb.CreateGrantRequest,
    workspace: Workspace,
    show: Callable[[Granted], None] = lambda _: None,
) -> Outcome:
    """Grants the job on the datasets that you own. `terms` must have `unless_granted`.

    `show` is called as soon as each dataset is done, because a later one may fail.
    """
    found = _look_up(broker, job, may_be_missing={*job.outputs})
    missing = [check_name(name, "dataset") for name in job.datasets if name not in found]
    outcome = Outcome(skipped=_owned_by_others(broker, job, found))
    terms.dataset = job.inputs[0]  # or `pin` takes it for a grant of the operator's
    images = (
        sealed_brokers.pin(broker, terms, workspace) if sealed_brokers.is_sealed(broker) else []
    )
    with_tokens = [name for name, dataset in found.items() if dataset.pseudonyms.columns]
    real_names = {name: dataset.name for name, dataset in found.items()}
    parts = job_grants.split(job, terms, with_tokens, real_names)
    parts = {name: parts[name] for name in parts if name not in outcome.skipped}

    leftovers: dict[str, list[str]] = {}

    def preview(name: str) -> None:
        with _failing_on(broker, name, outcome):
            previews = [_preview(broker, part, terms) for part in parts[name]]
            if terms.replace:
                is_read = name in job.inputs or name in job.ancestors
                leftovers[name] = job_leftovers.find(broker, name, previews, is_read=is_read)

    for name in parts:
        if name in found:
            preview(name)
    sealed_brokers.require_rebuilt(broker, images, workspace)
    for name in missing:
        with _failing_on(broker, name, outcome):
            broker.datasets.CreateDataset(dataset_pb2.CreateDatasetRequest(name=name))
        outcome.created.append(name)
        workspace.notice(f"Created the empty dataset {name}, which you own.")
        preview(name)
    for name in parts:
        outcome.granted.append(granted := Granted(name, [], []))
        try:
            with _failing_on(broker, name, outcome):
                for grant_id in leftovers.get(name, ()):
                    which = pb.RevokeGrantsRequest(grant=grant_id)
                    which.unless_revoked = not terms.unless_granted.renew  # a task's own change
                    _report_leftover(_revoke_on(broker, name, which, workspace), workspace)
                for part in parts[name]:
                    if any(made.replaced for made in granted.grants):
                        _preview(broker, part, terms)  # what it would replace may be gone
                    granted.grants.append(broker.policies.CreateGrant(part))
                granted.signed.extend(_sign(broker, granted, terms, workspace))
        finally:
            if granted.grants:
                show(granted)
    workspace.notices(_unnamed_ancestors(broker, job, found, outcome))
    return outcome


def request(
    broker: Connection, job: Job, terms: pb.CreateGrantRequest
) -> review_pb2.RequestGrantResponse:
    named = {output: f"{name}={output}" for output, name in job.output_names.items()}
    return broker.review.RequestGrant(
        review_pb2.RequestGrantRequest(
            datasets=job.inputs,
            terms=terms,
            outputs=[named.get(output, output) for output in job.outputs],
            ancestors=job.ancestors,
            downloads=job.downloads,
        )
    )


def revoke(
    broker: Connection,
    job: Job,
    which: pb.RevokeGrantsRequest,
    workspace: Workspace,
    show: Callable[[Revoked], None] = lambda _: None,
) -> Outcome:
    """Revokes on the datasets that you own, and withdraws your proposals of such grants.

    A failure on one does not leave the others open.
    """
    outcome, errors = Outcome(skipped=_owned_by_others(broker, job, _look_up(broker, job))), {}
    for name in job.datasets:
        if name in outcome.skipped:
            continue
        try:
            revoked = _revoke_on(broker, name, which, workspace)
        except StrongroomError as error:
            errors[name] = error
            continue
        if revoked.grants or revoked.withdrawn:
            outcome.revoked.append(revoked)
            show(revoked)
        if revoked.still_proposed:
            hint = (
                "Its proposer can run `strongroom proposals withdraw`. Until then, do not sign it."
            )
            errors[name] = StrongroomError(Code.CONFLICT, _still_proposed(revoked), hint)
    if errors:
        first = next(iter(errors.values()))
        reasons = dict.fromkeys(error.message for error in errors.values())
        gone = [done.dataset for done in outcome.revoked if done.grants and not done.signed]
        withdrawn = [proposal for done in outcome.revoked for proposal in done.withdrawn]
        first.message = " ".join(
            [
                f"Revoking failed on {', '.join(errors)}.",
                *reasons,
                *[f"The grants in force were revoked on {', '.join(gone)}."] * bool(gone),
                *[f"Withdrew {', '.join(withdrawn)}."] * bool(withdrawn),
            ]
        )
        first.details["withdrawn"] = withdrawn
        first.details["revoked"] = [grant.id for done in outcome.revoked for grant in done.grants]
        raise first
    return outcome


def _revoke_on(
    broker: Connection, dataset: str, which: pb.RevokeGrantsRequest, workspace: Workspace
) -> Revoked:
    asked = pb.RevokeGrantsRequest(dataset=dataset, withdraw_proposals=True)
    asked.MergeFrom(which)
    done, signed = grants.revoke(broker, asked, workspace)
    return Revoked(dataset, [*done.grants], signed, [*done.withdrawn], [*done.still_proposed])


def _still_proposed(revoked: Revoked) -> str:
    proposals = " and ".join(revoked.still_proposed)
    return f"On {revoked.dataset}, another owner's {proposals} would still make such a grant."


def _report_leftover(revoked: Revoked, workspace: Workspace) -> None:
    verb = "proposed to revoke" if revoked.signed else "removed"
    for gone in revoked.grants:
        kind = "download" if job_leftovers.is_a_download(gone) else "run or write"
        workspace.notice(
            f"On {revoked.dataset}, {verb} {gone.id}, a grant to {kind} that this job lacks."
        )
    workspace.notices(revoked.withdrawals)
    if revoked.still_proposed:
        workspace.notice(f"This job replaces an earlier one. {_still_proposed(revoked)}")


def _look_up(
    broker: Connection, job: Job, may_be_missing: Iterable[str] = ()
) -> dict[str, dataset_pb2.Dataset]:
    found = {}
    for name in job.datasets:
        try:
            with broker.errors():
                asked = dataset_pb2.GetDatasetRequest(name=name)
                found[name] = broker.datasets.GetDataset(asked).dataset
        except StrongroomError as error:
            if error.code != Code.NOT_FOUND or name not in may_be_missing:
                raise
    job_grants.require_one_name_each({name: dataset.id for name, dataset in found.items()})
    return found


def _owned_by_others(
    broker: Connection, job: Job, found: Mapping[str, dataset_pb2.Dataset]
) -> dict[str, list[str]]:
    you = broker.broker.GetStatus(GetStatusRequest()).identity.name
    others = {
        name: [*dataset.owners] for name, dataset in found.items() if you not in dataset.owners
    }
    if len(others) == len(job.datasets):
        message = f"You own none of these datasets: {', '.join(others)}."
        hint = "Only their owners can change their grants. An author can use `grant request`."
        raise StrongroomError(Code.ACCESS_REFUSED, message, hint)
    return others


def _preview(
    broker: Connection, part: pb.CreateGrantRequest, terms: pb.CreateGrantRequest
) -> pb.PreviewGrantResponse:
    """Binds `part` to its preview, and the whole job to the first preview's measurement."""
    part.agent = terms.agent
    preview = broker.policies.PreviewGrant(pb.PreviewGrantRequest(terms=part))
    if preview.grant.mrenclave:
        part.agent = terms.agent = f"{preview.grant.agent}@{preview.grant.mrenclave}"
    part.preview_digest = preview.digest
    return preview


def _sign(
    broker: Connection, granted: Granted, terms: pb.CreateGrantRequest, workspace: Workspace
) -> list[Signed]:
    """Merges a dataset's proposals, because the first to pass would void the others' signatures."""
    proposals = list(dict.fromkeys(made.proposal for made in granted.grants if made.proposal))
    if len(proposals) > 1:
        kinds = {reviews.fetch(broker, proposal).motion.kind for proposal in proposals}
        if kinds == {"addition"}:
            merged = broker.review.MergeProposals(review_pb2.MergeProposalsRequest(ids=proposals))
            named = [*filter(None, [terms.caller, *terms.approvers])]
            return [sign_own(broker, merged.proposal, workspace, named)]
        workspace.notice(
            f"Replacing the grants on {granted.dataset} takes {len(proposals)} proposals, and "
            "only one can pass at a time. When one has passed, repeat this to propose the rest."
        )
    return [sign_own(broker, proposal, workspace) for proposal in proposals]


@contextmanager
def _failing_on(broker: Connection, dataset: str, outcome: Outcome) -> Iterator[None]:
    """Adds to an error which dataset it is about, and how far the job had got."""
    try:
        with broker.errors():
            yield
    except StrongroomError as error:
        made = [done.dataset for done in outcome.granted if done.grants]
        state = "Nothing was granted."
        if outcome.granted:  # a grant may have been made, and its reply lost
            state = f"The grants made so far stay, on {', '.join(made)}. " * bool(made)
            state += "Repeating this is safe, and makes only the grants that are missing."
        error.message = f"On {dataset}: {error.message} {state}"
        error.details["granted"] = [one.grant.id for done in outcome.granted for one in done.grants]
        error.details["created"] = outcome.created
        raise


def _unnamed_ancestors(
    broker: Connection, job: Job, found: Mapping[str, dataset_pb2.Dataset], outcome: Outcome
) -> Iterator[str]:
    """A job never grants on a dataset that it does not name, so this only gives advice."""
    named = {dataset.name for dataset in found.values()}
    for name in dict.fromkeys(job.inputs):
        if name in outcome.skipped or name not in found or not found[name].latest.run_id:
            continue
        with suppress(StrongroomError), broker.errors():
            lineage = broker.datasets.GetLineage(dataset_pb2.GetLineageRequest(dataset=name))
            if others := [dataset for dataset in lineage.bound_by if dataset not in named]:
                yield (
                    f"{name} was made from {', '.join(others)}, whose policies must permit this "
                    f"job too. If they do not yet, add --ancestor {','.join(others)}"
                )
