"""Reading the files that options name, and standard input, each up to a limit."""

import os
import sys
from pathlib import Path

import typer

from strongroom._files import read_bytes as read_bytes
from strongroom_cli import output
from strongroom_cli.arguments.options import wrong_usage
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import MAX_TASK, check_at_most, check_task
from strongroom_proto.text import decode


def read_text(source: str, limit: int, what: str) -> str:
    """A file, or standard input for "-". Never reads far past the limit."""
    most = 2 * limit + 2  # as UTF-16
    if source == "-":
        data = sys.stdin.buffer.read(most + 1)
    else:
        with open(source, "rb") as file:
            data = file.read(most + 1)
    if len(data) > most:
        check_at_most(len(data), limit, what)
    return decode(data, "Standard input" if source == "-" else source)


def read_task(option: str) -> str:
    is_read = option == "-" or option.startswith("@")
    task = read_text(option.removeprefix("@"), MAX_TASK, "The task") if is_read else option
    try:
        check_task(task)
    except StrongroomError as error:
        if error.code == Code.INVALID_ARGUMENT:
            error.hint = _likely_slip(task, is_read) or error.hint
        raise
    return task


def _likely_slip(task: str, is_read: bool) -> str:
    if not task.strip():
        return "The task is empty. If the agent needs no task, give {}."
    if "\u201c" in task:
        return (
            "The task has curly quotes, as word processors write them. JSON needs straight "
            'quotes: ".'
        )
    if is_read:
        return (
            "JSON allows no comments, no comma after the last item, and no text before or after "
            "the value."
        )
    if os.path.isfile(task):
        return "To read that file, put @ before its name."
    if ":" in task and '"' not in task:
        return (
            "The shell may have removed the double quotes. Put the task in a file: --task "
            '"@task.json".'
        )
    return ""


def read_input(path: Path, limit: int) -> bytes:
    """A file, or standard input for "-"."""
    if str(path) != "-":
        return read_bytes(path, limit)
    check_at_most(len(data := sys.stdin.buffer.read(limit + 1)), limit, "Standard input")
    return data


def read_collateral(path: Path) -> dict[str, bytes]:
    """A file, a folder, or standard input for "-"."""
    from strongroom._audit import evidence
    from strongroom_attestation.dcap.collateral_files import MAX_FILE

    return {"-": read_input(path, MAX_FILE)} if str(path) == "-" else evidence.read_collateral(path)


def read_quote(file: Path) -> bytes:
    from strongroom_attestation.dcap.quote_files import IN_CERTIFICATE, MAX_FILE, find_quote

    found = find_quote(
        read_input(file, MAX_FILE), "Standard input" if str(file) == "-" else str(file)
    )
    if found.place == IN_CERTIFICATE:
        output.notice(
            "Only the quote in the certificate is read. To check that the quote is bound to the "
            "certificate's key, give --report-data."
        )
    return found.quote


def read_password() -> bytes:
    if sys.stdin.isatty():
        text = typer.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
    else:
        text = read_text("-", 1024, "The password").rstrip("\r\n")
    if not text:
        raise wrong_usage("A password is needed.", "Give it on stdin.")
    return str(text).encode()
