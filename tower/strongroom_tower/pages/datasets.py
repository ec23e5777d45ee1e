from collections.abc import Iterator
from typing import Any

from strongroom import _review
from strongroom_proto.v1 import dataset_pb2 as pb
from strongroom_proto.v1.lifecycle_pb2 import ListHoldsRequest
from strongroom_proto.v1.policy_pb2 import GetPolicyRequest
from strongroom_tower import cards, links, lists
from strongroom_tower.visit import Page, Visit
from strongroom_tower.wording import in_words

_VERSIONS = 10


def listing(visit: Visit) -> Page:
    return lists.filtered(visit, "datasets", "Datasets", _matching)


def _matching(visit: Visit) -> dict[str, Any]:
    request = pb.ListDatasetsRequest(search=visit.get("search"), **visit.paging)
    found = visit.broker.datasets.ListDatasets(request)
    return {"datasets": found.datasets, "after": found.next_page_token}


def show(visit: Visit, name: str) -> Page:
    tower, datasets = visit.tower, visit.broker.datasets
    dataset = datasets.GetDataset(pb.GetDatasetRequest(name=name)).dataset
    versions = datasets.ListDatasetVersions(
        pb.ListDatasetVersionsRequest(
            dataset=name, page_size=_VERSIONS, page_token=visit.paging["page_token"]
        )
    )
    own = tower.identity.name in dataset.owners and "owner" in tower.roles
    policy = rules = callers = lineage = None
    if own or "auditor" in tower.roles:
        policy = visit.broker.policies.GetPolicy(GetPolicyRequest(dataset=name)).policy
        callers = cards.by_caller(policy)
        shown = {place for cards in callers.values() for card in cards for place in card.positions}
        rules = in_words(policy.cedar, tower.names, dataset.id, visit.now, omitted=shown)
    gone = dataset.HasField("destroy_time")
    if dataset.latest.number and not gone and (policy or "admin" in tower.roles):
        version = f"{name}@{visit.get('version') or dataset.latest.number}"
        lineage = datasets.GetLineage(pb.GetLineageRequest(dataset=version))
    return Page(
        "dataset",
        dataset.name,
        dataset=dataset,
        versions=versions.versions,
        after=versions.next_page_token,
        policy=policy,
        callers=callers,
        rules=rules,
        proposals=_review.proposals(visit.broker, name) if policy else [],
        unconfirmed=own and _awaits_reconfirming(visit, dataset.id),
        revocable=[grant.id for grant in policy.grants] if policy and own else [],
        own=own,
        lineage=lineage,
        openable=lineage and links.openable_runs(visit, (step.run_id for step in lineage.steps)),
        tree=lineage and [*_tree(lineage)],
    )


def _awaits_reconfirming(visit: Visit, dataset_id: str) -> bool:
    holds = [reply.hold for reply in visit.broker.lifecycle.ListHolds(ListHoldsRequest())]
    return any(hold.scope == dataset_id for hold in holds)


def _tree(found: pb.GetLineageResponse) -> Iterator[dict[str, Any]]:
    """Depth first, with what each version was made from beneath it, once."""
    steps = {step.run_id: step for step in found.steps}
    below = {step.run_id: [*step.inputs] for step in found.steps}
    for step in found.steps:
        below.setdefault(step.wrote or step.parent_id, []).append(step.run_id)
    waiting, seen = [(found.version, 0)], set()
    while waiting:
        node, depth = waiting.pop()
        again = node in seen and node in below
        yield {"node": node, "depth": depth, "step": steps.get(node), "again": again}
        seen.add(node)
        waiting += [(child, depth + 1) for child in reversed([] if again else below.get(node, []))]
