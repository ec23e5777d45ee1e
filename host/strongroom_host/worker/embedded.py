"""Starts a broker's own worker, as a process that never has the broker's keys in its memory."""

import asyncio
import json
import os
import sys
from dataclasses import asdict

from strongroom_host.worker.options import Options
from strongroom_proto.transport import Credentials


async def run(options: Options, credentials: Credentials) -> None:
    """Returns when it has ended, and ends it if cancelled."""
    given = {"credentials": asdict(credentials), "options": asdict(options)}
    reader, writer = os.pipe()
    with open(writer, "wb", buffering=0) as lifeline, open(reader, "rb") as stdin:  # noqa: ASYNC230
        command = sys.executable, "-P", "-m", __package__
        process = await asyncio.create_subprocess_exec(
            *command, stdin=stdin, start_new_session=True
        )
        try:
            lifeline.write(json.dumps(given).encode() + b"\n")
            await process.wait()
        finally:
            lifeline.close()
            await process.wait()
