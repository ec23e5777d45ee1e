"""What an agent's pyproject.toml says."""

import json
import re
import sys
import unicodedata
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from strongroom_attestation import schemas
from strongroom_host.documents import Table, read_toml, validate
from strongroom_host.image.metadata import read_metadata
from strongroom_manifests.gramine import FIXED_ENV
from strongroom_proto.limits import MAX_INPUTS, check_name
from strongroom_proto.text import parse_seconds, parse_size, visible

MAX_PYPROJECT = 256 << 10
MAX_ENV = 32 << 10
MAX_INTERFACE = 16 << 10
MAX_SCHEMA_DEPTH = 32


def _memory(value: object) -> int:
    if not 128 << 20 <= (size := parse_size(str(value))) <= 1 << 40:
        raise ValueError("expected 128MiB to 1TiB")
    return size


def _timeout(value: object) -> float:
    if not 1 <= (seconds := parse_seconds(str(value))) <= 86400:
        raise ValueError("expected 1s to 24h")
    return seconds


class Limits(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)

    memory: Annotated[int, BeforeValidator(_memory)] = 1 << 30
    cpus: int = Field(default=1, ge=1, le=256)
    threads: int = Field(default=32, ge=1, le=1024)
    timeout: Annotated[float, BeforeValidator(_timeout)] = 300.0

    @property
    def disk(self) -> int:
        """The size of /tmp, which is part of the memory."""
        return self.memory // 2


def _depth(value: object) -> int:
    below = [*value.values()] if isinstance(value, dict) else value
    return 1 + max(map(_depth, below), default=0) if isinstance(below, list) else 0


def _is_hidden(letter: str) -> bool:
    """Marks that have a glyph are part of many scripts."""
    name = unicodedata.name(letter, "")
    marks = unicodedata.category(letter) == "Mn" and not re.search("SELECTOR|JOINER|INHERENT", name)
    return visible(letter) != letter and letter not in "\r\n\xa0" and not marks


class Interface(Table):
    """[tool.strongroom.interface]: how to call the agent."""

    description: str = ""
    inputs: dict[str, str] = Field(default={}, max_length=MAX_INPUTS)
    task: dict[str, Any] = Field(default={})

    @property
    def task_schema(self) -> str:
        return json.dumps(self.task, ensure_ascii=False, allow_nan=False) if self.task else ""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        try:
            schema, depth = self.task_schema, _depth(self.task)
        except RecursionError:
            schema, depth = "", sys.maxsize
        except (TypeError, ValueError):
            raise ValueError(
                "the task's schema has a date, inf or nan, which JSON cannot represent"
            ) from None
        text = "".join([self.description, *self.inputs.values(), schema])
        # An assistant must be told nothing that a reviewer could not see.
        if hidden := next(filter(_is_hidden, text), None):
            raise ValueError(f"it has the invisible character U+{ord(hidden):04X}")
        if len(text.encode()) > MAX_INTERFACE:
            raise ValueError(f"expected at most {MAX_INTERFACE} bytes in all")
        if depth > MAX_SCHEMA_DEPTH:
            raise ValueError(f"the task's schema has more than {MAX_SCHEMA_DEPTH} levels")
        for name in self.inputs:
            check_name(name, "input")
        if schema:
            schemas.load(schema)
        return self


class Settings(Limits):
    """[tool.strongroom]. An unknown key is refused, as it might be a limit that was meant."""

    model_config = ConfigDict(extra="forbid")

    entrypoint: str = Field(examples=["agent:main"])
    include: list[str] = []
    not_secret: list[str] = []
    env: dict[str, str] = {}
    unpacked: list[str] = []
    sandbox: bool = False
    edmm: bool = False
    product_id: int = Field(default=0, ge=0, le=65535)
    svn: int = Field(default=0, ge=0, le=65535)
    interface: Interface | None = None

    @field_validator("entrypoint")
    @classmethod
    def _module_and_function(cls, entrypoint: str) -> str:
        module, _, function = entrypoint.partition(":")
        names = *module.split("."), function
        if module.endswith(".py") or not all(name.isidentifier() for name in names):
            raise ValueError('expected MODULE:FUNCTION, like "agent:main"')
        if module.partition(".")[0] in sys.stdlib_module_names:
            raise ValueError(f"{module} is the name of a standard module")
        return entrypoint

    @field_validator("env")
    @classmethod
    def _enforceable(cls, env: dict[str, str]) -> dict[str, str]:
        if len(repr(env).encode()) > MAX_ENV:
            raise ValueError(f"expected at most {MAX_ENV} bytes")
        for name, value in env.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or "\0" in value:
                raise ValueError(f"{name!r} cannot be an environment variable")
            if name in FIXED_ENV or name.startswith(("PYTHON", "LD_", "GLIBC_")):
                raise ValueError(f"{name} is reserved for the runtime")
        return env


@dataclass(frozen=True)
class Project:
    name: str
    version: str
    dependencies: list[str]
    settings: Settings


def read_project(pyproject: bytes) -> Project:
    metadata = read_metadata(pyproject, "pyproject.toml")
    tools = read_toml(pyproject, "pyproject.toml").get("tool")
    table = tools.get("strongroom", {}) if isinstance(tools, dict) else {}
    settings = validate(Settings, table, "[tool.strongroom] of pyproject.toml")
    name = check_name(metadata.name.lower(), "agent")
    return Project(name, metadata.version, metadata.dependencies, settings)
