"""Printing what an agent emits, as it comes."""

import base64
import json
from contextlib import closing
from typing import TextIO

from strongroom._broker.connection import Connection
from strongroom._runs import run_calls
from strongroom_cli import output
from strongroom_proto.v1 import run_pb2 as pb

WITHHELD = (
    "The agent's streamed output is withheld: the result is sealed to a recipient, or a policy "
    "must check the whole result first."
)


def follow(
    broker: Connection, spec: pb.RunSpec, seconds: float | None, to: TextIO, in_json: bool
) -> pb.RunAgentResponse:
    """Runs it. Text is printed as it is, so that a model's tokens join up."""
    is_mid_line = False
    with closing(run_calls.Replies(broker, pb.StreamRunRequest(spec=spec), seconds)) as replies:
        try:
            while not (reply := replies.read()).HasField("done"):
                for piece in reply.pieces:
                    text = _line(reply.run_id, piece) if in_json else _text(piece, is_mid_line)
                    output.write(text, to)
                    is_mid_line = not text.endswith("\n") if text else is_mid_line
                if reply.withheld:
                    output.write("\n" * is_mid_line, to)
                    is_mid_line = False
                    output.notice(WITHHELD)
        finally:
            output.write("\n" * is_mid_line, to)
    return reply.done


def _line(run_id: str, piece: pb.Piece) -> str:
    is_json = piece.HasField("json")
    value = json.loads(piece.json) if is_json else base64.b64encode(piece.data).decode()
    fields = {"run_id": run_id, "piece_format": "json" if is_json else "bytes", "piece": value}
    return json.dumps(fields) + "\n"


def _text(piece: pb.Piece, is_mid_line: bool) -> str:
    if piece.json.startswith('"'):
        return in_words(piece)
    return "\n" * is_mid_line + in_words(piece) + "\n"


def in_words(piece: pb.Piece) -> str:
    if not piece.HasField("json"):
        return f"({output.counted(len(piece.data), 'byte')})"
    value = json.loads(piece.json)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
