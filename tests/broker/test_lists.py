"""Pages of lists, on plain values."""

from strongroom._broker.connection import pages
from strongroom_host.broker.core.catalog import agents, datasets, names
from strongroom_host.broker.core.governance import grant_requests
from strongroom_proto.v1.dataset_pb2 import ListDatasetsRequest
from strongroom_proto.v1.review_pb2 import ListGrantRequestsRequest, RequestGrantRequest
from tests.core.world import AGENT, Core
from tests.site import fails


def test_pages_are_in_the_order_of_making():
    core, made = Core(), ["ledger", *(f"data-{n}" for n in range(9, 0, -1))]
    for name in made[1:]:
        core.add_dataset(name)
    listed = pages(
        lambda request: core.do("ann", datasets.list_datasets, request),
        ListDatasetsRequest(page_size=4),
    )
    found = [[dataset.name for dataset in page.datasets] for page in listed]
    assert found == [made[:4], made[4:8], made[8:]]


def test_request_is_listed_once_for_its_writer_its_owners_and_auditors():
    core = Core()

    def ask(who):
        request = RequestGrantRequest(datasets=["ledger"], terms={"agent": AGENT})
        return core.do(who, grant_requests.request_grant, request).requests[0].id

    def seen_by(who, **which):
        listed = core.do(who, grant_requests.list_requests, ListGrantRequestsRequest(**which))
        return [request.id for request in listed.requests]

    anns, owners = ask("ann"), ask("owner")
    for which in ({}, {"dataset": "ledger"}):
        assert seen_by("owner", **which) == seen_by("admin", **which) == [anns, owners]
        assert (seen_by("ann", **which), seen_by("bob", **which)) == ([anns], [])
    assert (seen_by("ann", id=anns), seen_by("ann", id=owners)) == ([anns], [])


def test_like_name_is_not_searched_for_among_too_many(monkeypatch):
    core = Core()
    for most, hint in ((1, "Did you mean 'analyst'?"), (0, "See `strongroom agent list`.")):
        monkeypatch.setattr(names, "_SUGGESTED_AMONG", most)
        with fails("NOT_FOUND") as caught:
            core.do("ann", agents.named, "analist")
        assert caught.value.hint == hint
