"""The `strongroom` command, and the one place where its errors are printed."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

from strongroom._files import file_error
from strongroom_cli import output
from strongroom_cli.arguments import names
from strongroom_cli.catalogue import COMMANDS, top
from strongroom_proto import tracing
from strongroom_proto.errors import Code, StrongroomError

# These are verbs, so the second word is taken for a name, which it may really be.
_MEANT = {
    "run list": "runs list",
    "run show": "runs show RUN",
    "grant list": "dataset grants DATASET",
    "grant show": "dataset grants DATASET",
    "worker list": "status",
    "worker show": "status",
}


def main() -> NoReturn:
    names.mend_words_of_bash()
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # children only ever exec
    try:
        _check_arguments()
        if os.environ.get("_STRONGROOM_COMPLETE"):
            from typer._completion_classes import completion_init

            completion_init()
        with _traced(sys.argv[1:]):
            code = top()(prog_name="strongroom", standalone_mode=False)
        sys.stdout.flush()
    except typer.Abort:
        raise KeyboardInterrupt from None
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 1
    except Exception as error:
        if os.environ.get("STRONGROOM_TRACEBACK"):
            raise
        known = _understood(error)
        if (meant := _MEANT.get(" ".join(sys.argv[1:3]))) and known.code.exit_code == 2:
            known.hint = f"Did you mean `strongroom {meant}`?"
        output.error(known, "--json" in sys.argv)
        code = known.code.exit_code
    sys.exit(code or 0)


@contextmanager
def _traced(arguments: list[str]) -> Iterator[None]:
    """The span has only the command's name: its arguments may hold a task."""
    name = next((word for word in arguments[:2] if word != "--"), "")
    if name not in COMMANDS or name in ("serve", "worker"):  # those export under their own names
        yield
        return
    parent = os.environ.get("TRACEPARENT")
    with tracing.exporting("cli"), tracing.span(f"strongroom {name}", parent) as span:
        try:
            yield
        except Exception as error:
            span.failure = _understood(error).code.name
            raise


def _check_arguments() -> None:
    for position, argument in enumerate(sys.argv[1:], 1):
        if argument != argument.encode(errors="replace").decode():
            raise StrongroomError(Code.INVALID_ARGUMENT, f"Argument {position} is not UTF-8.")


def _understood(error: Exception) -> StrongroomError:
    if isinstance(error, StrongroomError):
        return error
    if isinstance(error, typer.TyperException):
        context = getattr(error, "ctx", None)
        hint = f"See `{context.command_path if context else 'strongroom'} --help`."
        in_a_group = context and hasattr(context.command, "commands")
        if getattr(error, "option_name", "") in ("--as", "--json") and in_a_group:
            hint = "Options follow the command, as in `strongroom dataset list --as NAME --json`."
        return StrongroomError(Code.INVALID_ARGUMENT, error.format_message(), hint)
    if isinstance(error, OSError):
        return file_error(error)
    hint = f"{Code.INTERNAL.hint} Set STRONGROOM_TRACEBACK=1 to see the traceback."
    return StrongroomError(Code.INTERNAL, f"Unexpected {type(error).__name__}: {error}.", hint)
