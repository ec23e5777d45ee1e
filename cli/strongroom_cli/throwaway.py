"""A simulated broker that lasts for one command."""

import json
import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from strongroom._broker.connection import Connection
from strongroom_cli.machine import COMMAND, free_port
from strongroom_host.broker.app.initialise import initialise
from strongroom_host.gramine import Gramine
from strongroom_host.image.store import Store
from strongroom_proto.errors import Code, StrongroomError


@contextmanager
def throwaway_broker(
    home: Path,
    store: Store,
    *,
    gramine: Gramine | None,
    backend: str,
    jail: str,
    log: IO[str],
    env: Mapping[str, str] | None = None,
) -> Iterator[Connection]:
    """Its keys and data are in `home`. Bases and unpacked wheels go in `store`, to be reused."""

    def share_store(folder: Path) -> str:
        folder.symlink_to(store.folder)
        return store.own_base(gramine)

    credentials = initialise(
        home / "broker",
        share_store,
        simulation=True,
        listen=f"127.0.0.1:{free_port()}",
        hosts=[],
        first_identity="dev",
        pool_ceiling=0,
    )
    argv = [*COMMAND, "serve", "--json", "--jail", jail, *["--backend", backend] * bool(backend)]
    env = {**os.environ, **(env or {}), "STRONGROOM_HOME": str(home)}
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=log, text=True) as process:
        try:
            said = json.loads(process.stdout.readline() or "{}") if process.stdout else {}
            if error := said.get("error"):
                raise StrongroomError(Code[error["code"]], error["message"], error["hint"])
            with Connection(credentials) as broker:
                yield broker
        finally:
            process.terminate()
            process.wait()  # after Ctrl-C, Popen would not, and its folder would go from under it
