"""What an assistant is told of a run: its result or its error, and never its diagnostics."""

import base64
import json
from contextlib import suppress
from typing import Any

from mcp.types import (
    BlobResourceContents,
    CallToolResult,
    ContentBlock,
    EmbeddedResource,
    TextContent,
)

from strongroom_cli.commands.runs.results import content_of
from strongroom_cli.output import SIMULATED
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import check_task
from strongroom_proto.v1.run_pb2 import FORMAT_JSON, RunAgentResponse


def of_result(done: RunAgentResponse, most: int) -> CallToolResult:
    run, (form, data) = done.run, content_of(done)
    if len(data) > most:  # never cut short: a part would be taken for the whole
        raise StrongroomError(
            Code.TOO_LARGE,
            f"The run succeeded, but its result has {len(data):,} bytes, and the limit for an "
            f"assistant is {most:,}.",
            "Ask for a smaller result, or have a person save this one: strongroom runs result "
            f"{run.id} --out FILE",
            run.id,
        )
    fields = {
        "run_id": run.id,
        "agent": run.agent,
        "mrenclave": run.mrenclave,
        "inputs": {given.name: f"{given.dataset}@{given.version}" for given in run.inputs},
    }
    if form == FORMAT_JSON:
        with suppress(StrongroomError, RecursionError):
            value = json.loads(data)
            # The protocol cannot carry deep nesting or half a surrogate pair, so those go as text.
            check_task(json.dumps(value, ensure_ascii=False, separators=(",", ":")))
            return _answer(fields | {"result_format": "json", "result": value}, run.simulated)
    with suppress(UnicodeDecodeError):
        return _answer(fields | {"result_format": "text", "result": data.decode()}, run.simulated)
    blob = BlobResourceContents(
        uri=f"strongroom://runs/{run.id}/result",
        mime_type="application/octet-stream",
        blob=base64.b64encode(data).decode(),
    )
    attached = EmbeddedResource(resource=blob)
    return _answer(fields | {"result_format": "bytes"}, run.simulated, attached)


def of_error(error: StrongroomError, simulated: bool | None) -> CallToolResult:
    """`simulated` is None if the broker has never answered."""
    said = {"code": error.code.name, "message": error.message, "hint": error.hint}
    return _answer({"run_id": error.run_id or None, "error": said}, simulated)


def _answer(fields: dict[str, Any], simulated: bool | None, *more: ContentBlock) -> CallToolResult:
    """Some clients show a model only the text, and some only the structure, so each has all."""
    fields = {"simulated": simulated} | ({"warning": SIMULATED} if simulated else {}) | fields
    text = TextContent(text=json.dumps(fields, ensure_ascii=False))
    return CallToolResult(
        content=[text, *more], structured_content=fields, is_error="error" in fields
    )
