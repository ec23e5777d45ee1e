"""Splits a job into ordinary grants, each in the policy of one dataset.

A client creates these grants for an owner, and the broker requests them for an author. Both use
this module, so a job means the same either way. Nothing records a job once it is granted.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import MAX_INPUTS, MAX_OUTPUTS, check_at_most, check_name
from strongroom_proto.v1.policy_pb2 import CreateGrantRequest

# These choose the kind of a single grant. A job chooses the kind for each dataset.
_REFUSED_TERMS = {
    "outputs": "Name each output with --output DATASET.",
    "write": "Name each output with --output DATASET.",
    "get": "Name an output with both --output and --download.",
    "output_name": "Write --output NAME=DATASET.",
    "derived": "Name a dataset that an input was made from with --ancestor DATASET.",
    **dict.fromkeys(("release", "transcripts", "tracebacks"), "Grant it on each dataset."),
}
_SHARED_TERMS = {
    *("agent", "mrsigner", "min_svn", "caller", "expire_time"),
    *("machines", "min_evaluation_number", "replace", "unless_granted"),
}


@dataclass(frozen=True)
class Job:
    """The datasets that an agent's runs use, by name or id."""

    inputs: Sequence[str]
    outputs: Sequence[str] = ()
    ancestors: Sequence[str] = ()  # the datasets that an input was made from
    downloads: Sequence[str] = ()  # the outputs that the caller may download
    # By output, the name that the agent writes it under, where that is not the dataset's name.
    output_names: Mapping[str, str] = field(default_factory=dict)

    @property
    def datasets(self) -> list[str]:
        return list(dict.fromkeys([*self.inputs, *self.ancestors, *self.outputs]))

    @property
    def uses(self) -> dict[str, Sequence[str]]:
        return {
            "inputs": self.inputs,
            "outputs": self.outputs,
            "ancestors": self.ancestors,
            "downloads": self.downloads,
        }

    def check(self) -> None:
        if not self.inputs:
            raise _invalid("A job needs at least one input.", "Name its inputs before the options.")
        if not all(self.datasets):
            raise _invalid("A dataset's name cannot be empty.", "See `strongroom dataset list`.")
        check_at_most(len({*self.inputs}), MAX_INPUTS, "The number of inputs", "")
        check_at_most(len({*self.ancestors}), MAX_INPUTS, "The number of ancestors", "")
        check_at_most(len({*self.outputs}), MAX_OUTPUTS, "The number of outputs", "")
        if names := {*self.downloads} - {*self.outputs}:
            message = f"--download names {quoted(min(names))}, which is not an output of the job."
            raise _invalid(message, "Name it with --output too. Of NAME=DATASET, give the DATASET.")
        if names := {*self.ancestors} & {*self.inputs, *self.outputs}:
            message = f"{quoted(min(names))} is an ancestor, and also an input or an output."
            raise _invalid(message, "Name it as an input, which covers what was made from it too.")


def parse(
    inputs: Sequence[str],
    outputs: Sequence[str],
    ancestors: Sequence[str],
    downloads: Sequence[str],
) -> Job:
    """Each output is DATASET or NAME=DATASET, as in `run`."""
    targets, names = list[str](), dict[str, str]()
    for output in dict.fromkeys(outputs):
        name, is_named, dataset = output.rpartition("=")
        if dataset in targets:
            message = f"Two outputs go to the dataset {quoted(dataset)}."
            raise _invalid(message, "Give each output its own dataset.")
        targets.append(dataset)
        if is_named:
            names[dataset] = check_name(name, "output")
    job = Job(_once(inputs), targets, _once(ancestors), _once(downloads), names)
    job.check()
    return job


def require_one_name_each(ids: Mapping[str, str]) -> None:
    """`ids` maps each name in a job to its dataset's id."""
    names: dict[str, str] = {}
    for name, dataset_id in ids.items():
        if (first := names.setdefault(dataset_id, name)) != name:
            message = f"{quoted(first)} and {quoted(name)} are the same dataset."
            raise _invalid(message, "Use its name everywhere, or its id everywhere.")


def split(
    job: Job,
    terms: CreateGrantRequest,
    pseudonymised: Collection[str],
    dataset_names: Mapping[str, str],
) -> dict[str, list[CreateGrantRequest]]:
    """For each dataset, its grant to run or to write, and then one for each download that it binds.

    `dataset_names` has the real name of each dataset that the job may have given by its id.
    """
    _check_terms(job, terms)
    output_names = _output_names(job, dataset_names)
    # If no dataset has tokens, --reveal stays in each grant and the broker explains the mistake.
    with_tokens = {*pseudonymised} & {*job.inputs, *job.ancestors} or {*job.datasets}
    grants = {}
    for name in job.datasets:
        is_read = name in job.inputs or name in job.ancestors
        use = _to_run(terms, name in with_tokens) if is_read else _only_run_limits(terms)
        use.outputs = is_read and bool(job.outputs)
        use.write, use.derived = name in job.outputs, name in job.ancestors
        if name in job.ancestors:
            use.ClearField("version")
        grants[name] = [use]
        for download in (download for download in job.downloads if is_read or download == name):
            get = _copy(terms, _SHARED_TERMS | ({"version"} if name in job.inputs else set()))
            # The agent may have written an input too. `derived` keeps that input closed.
            get.get, get.derived = "outputs", name != download
            # A caller can send any output to any dataset, so only the name says what it holds.
            get.output_name = output_names[download]
            grants[name].append(get)
        for grant in grants[name]:
            grant.dataset = name
    return grants


def _output_names(job: Job, dataset_names: Mapping[str, str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for output in job.outputs:
        name = job.output_names.get(output) or dataset_names.get(output, output)
        if name in names.values():
            message = f"The output {quoted(name)} is given twice."
            raise _invalid(message, "Give each its own name, with --output NAME=DATASET.")
        names[output] = name
    return names


def _once(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _check_terms(job: Job, terms: CreateGrantRequest) -> None:
    for term, _ in terms.ListFields():
        if hint := _REFUSED_TERMS.get(term.name):
            option = term.name.replace("_", "-")
            raise _invalid(f"--{option} is for a grant on one dataset, not for a job.", hint)
    if terms.HasField("version") and len({*job.inputs}) > 1:
        message = "--version is for a job with one input."
        raise _invalid(message, "Grant each input with its own command and its own --version.")


def _to_run(terms: CreateGrantRequest, has_tokens: bool) -> CreateGrantRequest:
    grant = CreateGrantRequest()
    grant.CopyFrom(terms)
    for budget in terms.budgets:
        if budget.startswith("reveals_") and not has_tokens:
            del grant.budgets[budget]
    return grant


def _only_run_limits(terms: CreateGrantRequest) -> CreateGrantRequest:
    """With a term for results or calls, a grant to write would also permit runs on the output."""
    grant = _copy(terms, _SHARED_TERMS | {"max_runs"})
    grant.budgets.update(
        {budget: most for budget, most in terms.budgets.items() if budget.startswith("runs_")}
    )
    if "run" in terms.need_approval:
        grant.need_approval.append("run")
        grant.approvers.extend(terms.approvers)
    return grant


def _copy(terms: CreateGrantRequest, names: Collection[str]) -> CreateGrantRequest:
    return CreateGrantRequest(
        **{term.name: value for term, value in terms.ListFields() if term.name in names}
    )


def _invalid(message: str, hint: str) -> StrongroomError:
    return StrongroomError(Code.INVALID_ARGUMENT, message, hint)
