"""What the gateway calls on the agent's behalf: the tools of MCP servers, and other agents."""

import json
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from strongroom_enclave.calls import Calls
from strongroom_wire.text import utf8_json


class Tool:
    """Call it with keyword arguments. It returns MCP's result, or raises PermissionError."""

    def __init__(
        self, name: str, description: str, input_schema: dict[str, Any], call: Callable[..., Any]
    ) -> None:
        self.name, self.description, self.input_schema = name, description, input_schema
        self._call = call

    def __call__(self, /, **arguments: Any) -> Any:
        return self._call(**arguments)


def through(name: str) -> Callable[..., Any]:
    return lambda **arguments: ask(f"tool {name}", arguments, ConnectionError)


def ask(target: str, request: object, failure: type[Exception]) -> Any:
    pieces: SimpleQueue[tuple[bytes, str]] = SimpleQueue()
    Calls.of_this_run().begin(target, utf8_json(request), lambda *piece: pieces.put(piece))
    reply, end = b"", ""
    while not end:
        data, end = pieces.get()
        reply += data
    if end != "whole":
        raise failure("the reply was cut short")
    head = b"HTTP/1.1 100"
    while head.startswith(b"HTTP/1.1 100"):
        head, _, reply = reply.partition(b"\r\n\r\n")
    if head.startswith(b"HTTP/1.1 200"):
        return json.loads(reply) if b"application/json" in head else reply
    said = json.loads(reply)["error"]
    kind = PermissionError if head.startswith(b"HTTP/1.1 403") else failure
    raise kind(said["message"] + f" {said['hint']}" * (target == "agent"))
