"""An offer as a tool, and a tool's arguments as a run."""

import json
import re
from collections.abc import Mapping
from typing import Any

from mcp.types import Tool

from strongroom_attestation import schemas
from strongroom_cli.assistant.offers import Offer
from strongroom_cli.output import SIMULATED
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.agent_pb2 import AgentInterface, AgentVersion

# Models' APIs refuse a dot in a tool's name. No agent's name has capitals, so none can collide.
_DOT = "_DOT_"
_ANY_TASK = '{"type": "object"}'
_ANY_INPUTS = {"type": "object", "additionalProperties": {"type": "string"}}
_ARGUMENTS = {
    "type": "object",
    "properties": {"inputs": _ANY_INPUTS, "task": {}},
    "additionalProperties": False,
}


def agent_of(tool_name: str) -> str:
    return tool_name.replace(_DOT, ".")


def tool(offer: Offer, simulated: bool) -> Tool:
    version, interface = offer.version, offer.version.interface
    properties, required = {"task": _task(interface)}, []
    if offer.datasets:
        properties = {"inputs": _inputs(offer)} | properties
        required += ["inputs"] * (bool(interface.inputs) or not offer.alone)
    if interface.task_schema and not schemas.load(interface.task_schema).is_valid({}):
        required.append("task")
    said = interface.description.strip() or "The agent's author gave no description."
    runs = f"Runs the agent {version.name}@{version.mrenclave[:16]} in an enclave."
    return Tool(
        name=version.name.replace(".", _DOT),
        title=version.name,
        description=f"{said}\n\n{runs}" + f" {SIMULATED}" * simulated,
        input_schema=_ARGUMENTS | {"properties": properties, "required": required},
    )


def read_arguments(arguments: Mapping[str, Any]) -> tuple[dict[str, str], object]:
    """The inputs and the task."""
    _require(json.dumps(_ARGUMENTS), arguments, "arguments")
    return arguments.get("inputs", {}), arguments.get("task", {})


def require_fit(version: AgentVersion, inputs: Mapping[str, str], task: object) -> None:
    """Before the run, as one that fails uses up a budget and cannot say why."""
    if (names := sorted(version.interface.inputs)) and names != sorted(inputs):
        message = f"{version.name} takes exactly these inputs: {', '.join(names)}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Name a dataset for each input.")
    _require(version.interface.task_schema or _ANY_TASK, task, "task")


def _require(schema: str, value: Any, what: str) -> None:
    if error := next(schemas.load(schema).iter_errors(value), None):
        place = ".".join([what, *map(str, error.instance_path)])
        hint = (
            "Correct the arguments to fit the tool's schema. If the schema may have changed, "
            "list the tools again."
        )
        raise StrongroomError(Code.INVALID_ARGUMENT, f"In {place}: {error.message[:300]}.", hint)


def _inputs(offer: Offer) -> dict[str, Any]:
    dataset = {"type": "string", "enum": list(offer.datasets)}
    if not (declared := offer.version.interface.inputs):
        about = (
            "Maps each input name that the agent opens to a dataset. The input name is often the "
            "dataset's own name."
        )
        return {"type": "object", "description": about, "additionalProperties": dataset}
    return {
        "type": "object",
        "description": "The dataset to give the agent for each of its inputs.",
        "properties": {
            input_name: dataset | {"description": declared[input_name]}
            for input_name in sorted(declared)
        },
        "required": sorted(declared),
        "additionalProperties": False,
    }


def _task(interface: AgentInterface) -> dict[str, Any]:
    """The author's schema becomes part of the tool's, so its references move with it."""

    def moved(part: dict[str, Any]) -> dict[str, Any]:
        if isinstance(reference := part.get("$ref"), str):
            part["$ref"] = re.sub("^#(?=/|$)", "#/properties/task", reference)
        return part

    schema = json.loads(interface.task_schema or _ANY_TASK, object_hook=moved)
    return {key: value for key, value in schema.items() if key not in ("$id", "$schema")}
