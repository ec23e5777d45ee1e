"""Authors' requests for grants. An author learns their outcome, and nothing of the policy."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from strongroom_attestation.mandate import sha256
from strongroom_attestation.policy import grants
from strongroom_host.broker.core import paging
from strongroom_host.broker.core.catalog import blocks, datasets, identities, proposals
from strongroom_host.broker.core.governance import grant_drafts, grant_effects, reviews
from strongroom_host.broker.core.policy import grant_overlaps, policies
from strongroom_host.broker.core.records.catalog import Dataset
from strongroom_host.broker.core.records.governance import GrantRequest, Proposal
from strongroom_host.broker.core.transaction import Transaction, new_id, timestamp
from strongroom_proto import job_grants
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import MAX_INPUTS, check_at_most
from strongroom_proto.v1 import review_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_AUDITOR
from strongroom_proto.v1.policy_pb2 import CreateGrantRequest

MAX_OPEN = 200  # for each author, with one for each dataset. As many closed ones are kept
MAX_CEDAR, MAX_REASON = 32 << 10, 500

_JobIds = tuple[tuple[str, str], ...]


def request_grant(tx: Transaction, request: pb.RequestGrantRequest) -> pb.RequestGrantResponse:
    names = list(dict.fromkeys(request.datasets))
    own = _oldest_first(tx.where(GrantRequest, writer_id=tx.actor.id))
    closed = [earlier for earlier in own if earlier.state != "open"]
    if not names or request.terms.dataset:
        raise StrongroomError(Code.INVALID_ARGUMENT, "A request lists one or more datasets.")
    if request.terms.need_approval and not request.terms.approvers:
        message = "An approver sees the data, so a request must name one."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Add --approver NAME.")
    check_at_most(len(names), MAX_INPUTS, "The number of datasets", "")
    wanted, job = _grants_by_dataset(tx, request)
    if len(own) - len(closed) + len(wanted) > MAX_OPEN:
        message = f"An author has at most {MAX_OPEN} open requests, counting each dataset."
        raise StrongroomError(Code.TOO_LARGE, message, "Use `strongroom requests withdraw`.")
    tx.drop(*closed[:-MAX_OPEN])

    if request.terms.replace:
        message = "Only an owner can replace a grant."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Ask without --replace.")

    request_id, notices = new_id("request"), list[str]()
    for dataset_id, its_grants in wanted.items():
        cedar = "\n\n".join(_cedar_for(tx, dataset_id, asked).strip() for asked in its_grants)
        check_at_most(len(cedar.encode()), MAX_CEDAR, "A requested grant")
        policies.validate(cedar)
        _open(tx, request_id, dataset_id, cedar, job, carried_over=False)
        for new in grant_overlaps.terms_in(tx, dataset_id, cedar):
            notices += grant_effects.destinations_not_allowed(tx, dataset_id, new)
    made = [_message(tx, part) for part in _oldest_first(tx.where(GrantRequest, id=request_id))]
    return pb.RequestGrantResponse(requests=made, notices=dict.fromkeys(notices))


def _grants_by_dataset(
    tx: Transaction, request: pb.RequestGrantRequest
) -> tuple[dict[str, list[CreateGrantRequest]], _JobIds]:
    """The grants to ask of each dataset, by its id, and the job that they are for, if any."""
    if not (request.outputs or request.ancestors or request.downloads):
        wanted: dict[str, list[CreateGrantRequest]] = {}
        for name in dict.fromkeys(request.datasets):
            asked = CreateGrantRequest(dataset=name)
            asked.MergeFrom(request.terms)
            wanted.setdefault(datasets.named_unambiguously(tx, name).id, [asked])
        return wanted, ()
    job = job_grants.parse(request.datasets, request.outputs, request.ancestors, request.downloads)
    found = {name: _dataset_of(tx, job, name) for name in job.datasets}
    job_grants.require_one_name_each(ids := {name: dataset.id for name, dataset in found.items()})
    with_tokens = [
        name for name, dataset in found.items() if dataset.pseudonyms and dataset.pseudonyms.columns
    ]
    real_names = {name: dataset.name for name, dataset in found.items()}
    parts = job_grants.split(job, request.terms, with_tokens, real_names)
    return (
        {ids[name]: its_grants for name, its_grants in parts.items()},
        tuple((use, ids[name]) for use, names in job.uses.items() for name in names),
    )


def _dataset_of(tx: Transaction, job: job_grants.Job, name: str) -> Dataset:
    try:
        return datasets.named_unambiguously(tx, name)
    except StrongroomError as error:
        if error.code == Code.NOT_FOUND and name in job.outputs:
            error.hint = "Whoever is to own the output first runs `strongroom dataset create NAME`."
        raise


def _cedar_for(tx: Transaction, dataset_id: str, asked: CreateGrantRequest) -> str:
    # What was made from a dataset can outlive it.
    if not asked.derived and asked.get != "outputs":
        blocks.require_intact(tx, dataset_id)
    terms, comment = grant_drafts.draft(tx, asked, dataset_id, by_owner=False)
    grant_id = tx.new_statement_id(grants.ID_PREFIX)
    cedar = grants.add_grant("", grant_id, terms, comment)
    if terms.failures and not asked.HasField("failures"):
        # The default alone must not turn a change of base into a request for wider terms.
        narrower = grants.add_grant("", grant_id, replace(terms, failures=False), comment)
        if not reviews.is_base_only(tx, dataset_id, cedar) and reviews.is_base_only(
            tx, dataset_id, narrower
        ):
            return narrower
    return cedar


def request_copy(tx: Transaction, dataset_id: str, cedar: str) -> None:
    """Asks for a copy of a grant. It needs no quota, as there is at most one for each grant."""
    _open(tx, new_id("request"), dataset_id, cedar, (), carried_over=True)


def asked_for(tx: Transaction, dataset_id: str, measurement: str) -> list[GrantRequest]:
    """The requests for that measurement, whether they are open or were decided."""
    found = tx.where(GrantRequest, measurement=measurement)
    return [part for part in found if part.dataset_id == dataset_id and part.state != "withdrawn"]


def list_requests(
    tx: Transaction, request: pb.ListGrantRequestsRequest
) -> pb.ListGrantRequestsResponse:
    dataset_id = datasets.named(tx, request.dataset).id if request.dataset else ""
    listed = (
        part
        for part in _candidates(tx, request.id, dataset_id)
        if (request.closed or part.state == "open")
        and dataset_id in ("", part.dataset_id)
        and (part.writer_id == tx.actor.id or _may_review(tx, part))
    )
    found, token = paging.page(listed, request)
    messages = [_message(tx, part) for part in found]
    return pb.ListGrantRequestsResponse(requests=messages, next_page_token=token)


def _candidates(tx: Transaction, request_id: str, dataset_id: str) -> Iterable[GrantRequest]:
    """Includes every request that the actor may see. It uses the narrowest index that fits."""
    if request_id:
        return tx.where(GrantRequest, id=request_id)
    if dataset_id:
        return tx.where(GrantRequest, dataset_id=dataset_id)
    if tx.actor.has(ROLE_AUDITOR):
        return tx.values(GrantRequest)
    found = set(tx.where(GrantRequest, writer_id=tx.actor.id))
    for owned in datasets.owned_by(tx, tx.actor.id):
        found.update(tx.where(GrantRequest, dataset_id=owned))
    return found


def withdraw(
    tx: Transaction, request: pb.WithdrawGrantRequestRequest
) -> pb.WithdrawGrantRequestResponse:
    closed = _close(tx, request.id, lambda part: part.writer_id == tx.actor.id, "withdrawn")
    return pb.WithdrawGrantRequestResponse(requests=closed)


def withdraw_all_for(tx: Transaction, measurement: str) -> None:
    """For a deleted version, whose code can no longer be reviewed."""
    theirs = _oldest_first(tx.where(GrantRequest, measurement=measurement))
    for request_id in dict.fromkeys(part.id for part in theirs if part.state == "open"):
        _close(tx, request_id, theirs.__contains__, "withdrawn", "The version was deleted.")


def decline(
    tx: Transaction, request: pb.DeclineGrantRequestRequest
) -> pb.DeclineGrantRequestResponse:
    reason = " ".join(request.reason.split())
    check_at_most(len(reason), MAX_REASON, "The reason", " characters")
    dataset_id = datasets.named(tx, request.dataset).id if request.dataset else ""

    def is_own(asked: GrantRequest) -> bool:
        owners = datasets.owners_of(tx, asked.dataset_id)
        return tx.actor.id in owners and dataset_id in ("", asked.dataset_id)

    closed = _close(tx, request.id, is_own, "declined", reason)
    return pb.DeclineGrantRequestResponse(requests=closed)


def propose_grants(tx: Transaction, request: pb.ProposeGrantsRequest) -> pb.ProposeGrantsResponse:
    dataset = datasets.owned(tx, request.dataset)
    if not (asked := reviewed(tx, dataset.id, request.reviews)):
        raise StrongroomError(Code.INVALID_ARGUMENT, "Say which requests to grant.")
    for part, review in asked:
        if not request.replace and (lifts := json.loads(review).get("lifts")):
            message = f"Grants add up, so {part.id} would lift limits of {' and of '.join(lifts)}."
            hint = "To lift them, add --replace. Otherwise decline it."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
    detail = {"reviews": dict(request.reviews), "merges": []}
    proposal = propose_addition(tx, dataset.id, detail, [part for part, _ in asked])
    return pb.ProposeGrantsResponse(proposal=proposal)


def propose_addition(
    tx: Transaction,
    dataset_id: str,
    detail: proposals.Detail,
    parts: Sequence[GrantRequest | Proposal],
) -> str:
    """Owners who want the same thing end up signing the same proposal."""
    cedar = "\n\n".join(part.cedar for part in parts)
    policy = policies.current(tx, dataset_id).cedar
    policies.validate(with_addition(tx, dataset_id, policy, cedar, detail["reviews"]))
    for proposal in proposals.of_dataset(tx, dataset_id):
        if (proposal.kind, proposal.detail) == (proposals.ADDITION, detail):
            return proposal.id
    return proposals.propose(tx, dataset_id, proposals.ADDITION, detail, cedar)


def with_addition(
    tx: Transaction, dataset_id: str, policy: str, cedar: str, digests: Mapping[str, str]
) -> str:
    """The policy with those statements, less the grants that those reviews say they replace."""
    shown = [json.loads(review) for _, review in reviewed(tx, dataset_id, digests)]
    replaced = [grant_id for review in shown for grant_id in review.get("replaces", ())]
    return grant_overlaps.add(tx, dataset_id, policy, cedar, replaced)


def reviewed(
    tx: Transaction, dataset_id: str, digests: Mapping[str, str]
) -> list[tuple[GrantRequest, str]]:
    """Those requests, oldest first, with their reviews, which must still have these digests."""
    found = []
    for request_id, digest in digests.items():
        if not (asked := tx.find(GrantRequest, request_id, dataset_id)) or asked.state != "open":
            raise StrongroomError(Code.CONFLICT, f"{quoted(request_id)} is not an open request.")
        if sha256(review := reviews.write(tx, asked)) != digest:
            message = f"Something that was shown of {request_id} has changed since."
            hint = f"Look again: strongroom requests show {request_id}"
            raise StrongroomError(Code.CONFLICT, message, hint)
        found.append((asked, review))
    return sorted(found, key=lambda pair: pair[0].seq)


def mark_granted(tx: Transaction, dataset_id: str, digests: Mapping[str, str]) -> None:
    for request_id, digest in digests.items():
        _close(tx, request_id, lambda part: part.dataset_id == dataset_id, "granted", digest=digest)


def _open(
    tx: Transaction,
    request_id: str,
    dataset_id: str,
    cedar: str,
    job: _JobIds,
    *,
    carried_over: bool,
) -> None:
    request = GrantRequest(
        id=request_id,
        dataset_id=dataset_id,
        seq=tx.tail.size,
        asker_id=tx.actor.id,
        cedar=cedar.strip(),
        measurement=grants.find_grants(cedar)[0].measurement,
        created=tx.now,
        carried_over=carried_over,
        job=job,
    )
    tx.put(request)
    tx.log("request.created", dataset=dataset_id, request=request_id)


def _close(
    tx: Transaction,
    request_id: str,
    which: Callable[[GrantRequest], bool],
    state: str,
    reason: str = "",
    **facts: str,
) -> list[pb.GrantRequest]:
    parts = _oldest_first(tx.where(GrantRequest, id=request_id))
    closed = [
        tx.update(part, state=state, reason=reason)
        for part in parts
        if part.state == "open" and which(part)
    ]
    if not closed:
        message = f"There is no open request {quoted(request_id)} that is yours to close."
        raise StrongroomError(Code.NOT_FOUND, message, "See `strongroom requests list --all`.")
    for part in closed:
        tx.log(f"request.{state}", dataset=part.dataset_id, request=part.id, **facts)
        for proposal in proposals.of_dataset(tx, part.dataset_id):
            if part.id in proposal.detail.get("reviews", ()):
                proposals.close(tx, proposal, "superseded", by=part.id)
    return [_message(tx, part) for part in closed]


def _oldest_first(requests: list[GrantRequest]) -> list[GrantRequest]:
    return sorted(requests, key=lambda request: request.seq)


def _may_review(tx: Transaction, request: GrantRequest) -> bool:
    """A review says what the policy has granted, so it is only for those who may read that."""
    return tx.actor.has(ROLE_AUDITOR) or tx.actor.id in datasets.owners_of(tx, request.dataset_id)


def _message(tx: Transaction, request: GrantRequest) -> pb.GrantRequest:
    asked = policies.grant_message(tx, grants.find_grants(request.cedar)[0])
    is_shown = request.state == "open" and _may_review(tx, request)
    return pb.GrantRequest(
        id=request.id,
        dataset=blocks.name_of(tx, request.dataset_id),
        asker=identities.name_of(tx, request.asker_id),
        caller=asked.caller,
        agent=asked.agent,
        mrenclave=asked.mrenclave,
        state=request.state,
        reason=request.reason,
        create_time=timestamp(request.created),
        review=reviews.write(tx, request) if is_shown else "",
    )
