"""JSON Schemas. They fetch nothing, and their patterns take linear time."""

import json
from functools import lru_cache

import jsonschema_rs

from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import check_at_most
from strongroom_wire.text import utf8_json

MAX_SCHEMA = 64 << 10


@lru_cache(256)
def load(text: str) -> jsonschema_rs.Validator:
    check_at_most(len(text), MAX_SCHEMA, "The JSON Schema")
    try:
        if not isinstance(schema := json.loads(text), dict):
            raise ValueError("it is not an object")
        return jsonschema_rs.validator_for(
            schema,
            offline=True,
            validate_formats=True,
            pattern_options=jsonschema_rs.RegexOptions(),
        )
    except (ValueError, RecursionError, jsonschema_rs.ReferencingError) as error:
        place = "".join(f"/{step}" for step in getattr(error, "instance_path", ()))
        problem = f"at {place}, " * bool(place) + str(error).splitlines()[0]
        message = f"The JSON Schema cannot be used: {problem[:300]}."
        hint = (
            "Write valid JSON, with no $ref to another document, and no look-ahead or "
            "look-behind in a pattern."
        )
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint) from None


def fits(schema: str, document: bytes) -> bool:
    """Only as the runtime writes JSON. Spare digits or a repeated key would escape the schema."""
    try:
        value = json.loads(document)
        escaped = json.dumps(value, separators=(",", ":"), allow_nan=False)  # by earlier runtimes
        plain = document in (utf8_json(value, (",", ":")), escaped.encode())
        return plain and load(schema).is_valid(value)
    except (ValueError, RecursionError, OverflowError):
        return False
