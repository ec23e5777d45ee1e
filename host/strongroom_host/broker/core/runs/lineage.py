"""What each version that a run wrote was made from.

All its ancestors are stored with it when it is written, so no decision has to walk a graph.
"""

from collections import deque
from collections.abc import Mapping, Sequence

from strongroom_attestation.policy.question import Input, bound_by
from strongroom_host.broker.core.catalog import agents, blocks, datasets
from strongroom_host.broker.core.records.catalog import Dataset, DatasetVersion
from strongroom_host.broker.core.records.runs import Cohort, Derived
from strongroom_host.broker.core.runs import run_records
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.limits import check_at_most
from strongroom_proto.v1 import dataset_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN, ROLE_AUDITOR

MAX_BINDING_DATASETS, MAX_STEPS = 64, 200


def with_ancestors(tx: Transaction, inputs: Sequence[Input]) -> list[Input]:
    found = (
        Input(source, tx.get(Dataset, source).name, number, several=made.several.get(source, ()))
        for dataset in inputs
        if dataset.version and tx.find(Dataset, dataset.dataset_id)
        for made in [datasets.exact(tx, dataset)]
        for source, number in made.ancestors.items()
    )
    return bound_by(inputs, found)


def derived_from(tx: Transaction, dataset_id: str) -> list[Derived]:
    """The versions in other datasets that were made from this one, directly or indirectly."""
    return [
        derived
        for cohort in tx.where(Cohort, datasets=dataset_id)
        for derived in tx.where(Derived, cohort=cohort.id)
        if derived.dataset_id != dataset_id
    ]


def require_within_limit(binding_datasets: Sequence[Input]) -> None:
    check_at_most(
        len(binding_datasets),
        MAX_BINDING_DATASETS,
        "The number of datasets that would bind the run",
        "",
    )


def writers(tx: Transaction, inputs: Mapping[str, Input]) -> dict[str, str]:
    found = {
        name: datasets.exact(tx, dataset).run_id
        for name, dataset in inputs.items()
        if dataset.version
    }
    return {name: run_id for name, run_id in found.items() if run_id}


def output_name(tx: Transaction, version: DatasetVersion) -> str:
    """The name under which an agent wrote that version, or empty if it was uploaded.

    The caller chooses the dataset that each output goes to, so only this name says what the files
    are. A run cannot send two outputs to one dataset.
    """
    outputs = run_records.get(tx, version.run_id).outputs if version.run_id else {}
    return next((name for name, target in outputs.items() if target == version.dataset_id), "")


def get_lineage(tx: Transaction, request: pb.GetLineageRequest) -> pb.GetLineageResponse:
    dataset = datasets.named(tx, request.dataset.partition("@")[0])
    if not tx.actor.has(ROLE_ADMIN, ROLE_AUDITOR):
        datasets.owned(tx, dataset.name)
    reference, last = request.dataset, datasets.latest_number(dataset)
    if last and "@" not in reference and not datasets.current(tx, dataset):
        # All versions are withdrawn, but owners still need to see what was made from them.
        reference += f"@{last}"
    start = datasets.look_up(tx, reference)
    binding_datasets = bound_by([], with_ancestors(tx, [start]))
    made = {blocks.name_of(tx, derived.dataset_id) for derived in derived_from(tx, dataset.id)}
    response = pb.GetLineageResponse(
        version=_named(start),
        bound_by=sorted(dataset.dataset for dataset in binding_datasets),
        descendants=sorted(made),
    )
    waiting, seen = deque([start]), {start}
    while waiting and len(response.steps) < MAX_STEPS:
        written = waiting.popleft()
        family = [run_records.get(tx, run_id) for run_id in writers(tx, {"": written}).values()]
        for run in family:  # the loop adds child runs to this list
            inputs = run_records.inputs_of(tx, run).values()
            response.steps.add(
                run_id=run.id,
                agent=agents.name_of(tx, run.agent_id),
                mrenclave=run.mrenclave,
                wrote="" if run.parents else _named(written),
                parent_id=run.parents[0] if run.parents else "",
                inputs=dict.fromkeys(_named(dataset) for dataset in inputs if dataset.version),
            )
            children = (run_records.get(tx, child_id) for child_id in run.children)
            family += [child for child in children if child.release]
            waiting += [dataset for dataset in dict.fromkeys(inputs) if dataset not in seen]
            seen.update(inputs)
    response.cut_short = any(writers(tx, {"": dataset}) for dataset in waiting)
    return response


def _named(dataset: Input) -> str:
    return f"{dataset.dataset}@{dataset.version}"
