"""Every address. A page reads, and only an action changes anything."""

from collections.abc import Callable

from strongroom_tower.pages import (
    agents,
    approvals,
    datasets,
    grants,
    holds,
    inbox,
    log,
    overview,
    proposals,
    requests,
    runs,
    source,
    stop,
)
from strongroom_tower.visit import Done, Download, Page

PAGES: dict[str, Callable[..., Page | Download]] = {
    "": holds.unless_locked(overview.show),
    "runs": runs.listing,
    "runs/{run_id}": runs.show,
    "receipts/{receipt_id}": runs.receipt,
    "receipts/{receipt_id}/file": runs.receipt_file,
    "agents": agents.listing,
    "agents/{name}": agents.show,
    "agents/{name}/{mrenclave}": agents.show,
    "agents/{name}/{mrenclave}/sbom": agents.sbom_file,
    "agents/{name}/{mrenclave}/source": source.show,
    "agents/{name}/{mrenclave}/{sha256}/file": source.save,
    "datasets": datasets.listing,
    "datasets/{name}": datasets.show,
    "datasets/{name}/grant": grants.form,
    "datasets/{name}/grant/preview": grants.preview,
    "inbox": inbox.show,
    "inbox/requests/{request_id}/{dataset}": requests.show,
    "inbox/proposals/{proposal_id}": proposals.show,
    "inbox/holds/{scope}": holds.show,
    "approvals": inbox.show,
    "approvals/{approval_id}": approvals.show,
    "log": log.search,
    "stop": stop.show,
}
ACTIONS: dict[str, Callable[..., Done | Page]] = {
    "runs/{run_id}/cancel": stop.cancel,
    "stop/all": stop.cancel_all,
    "agents/{name}/suspend": stop.suspend,
    "agents/{name}/resume": stop.resume,
    "datasets/{name}/revoke": stop.revoke,
    "approvals/{approval_id}/answer": approvals.answer,
    "inbox/requests/{request_id}/{dataset}/approve": requests.approve,
    "inbox/requests/{request_id}/{dataset}/decline": requests.decline,
    "inbox/proposals/{proposal_id}/sign": proposals.sign,
    "inbox/proposals/{proposal_id}/withdraw": proposals.withdraw,
    "inbox/holds/{scope}/reconfirm": holds.reconfirm,
    "inbox/unlock": holds.unlock,
    "datasets/{name}/grant/make": grants.make,
}
