"""Makes the files of an upload with the chosen columns hidden, and the table that undoes it.

All of it is made, and so checked, before any is sent. Meanwhile it is held in a sealed spool. The
same files and key always give the same bytes, so an upload can be resumed, and appended to.
"""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from strongroom._datasets.pseudonyms import csv_files, keys
from strongroom._datasets.pseudonyms.columns import Job, folded
from strongroom._datasets.pseudonyms.keys import Key
from strongroom._datasets.pseudonyms.paths import Paths
from strongroom._datasets.pseudonyms.samples import Samples
from strongroom._datasets.pseudonyms.spool import Spool, SpooledFile
from strongroom._datasets.pseudonyms.table import TableWriter
from strongroom._datasets.pseudonyms.tokens import Tokens
from strongroom._datasets.sources.origins import File
from strongroom_proto import pseudonyms
from strongroom_proto.errors import extra, quoted
from strongroom_proto.v1.dataset_pb2 import Dataset, Pseudonyms

_PARQUET = b"PAR1\x15"  # its mark, and the first byte of a page's header


@dataclass(frozen=True)
class Hidden:
    files: dict[str, SpooledFile]
    table: SpooledFile
    warnings: list[str]


def key_for(dataset: Dataset, given: Path | None, home: keys.Home) -> Key:
    if dataset.pseudonyms.key_id:
        return keys.of_dataset(dataset, given, home)
    return Key.read(given) if given else Key.generate()


@contextmanager
def hide(
    paths: Mapping[str, File],
    chosen: Pseudonyms,
    key: Key,
    held: Mapping[str, int] = {},
    progress: Callable[[int, int], None] = lambda *_: None,
) -> Iterator[Hidden]:
    """`held` has the size of each file in the version that is appended to."""
    done = 0

    def tell(size: int) -> None:
        progress(done + size, 0)

    with tempfile.TemporaryFile() as temporary:
        spool, samples, files = Spool(temporary), Samples(), {}
        tokens, table = Tokens(key, Paths(paths).require_free_of), TableWriter(spool)
        for name, path in paths.items():
            files[name] = out = SpooledFile(spool)
            job = Job(path, chosen, tokens, table, samples, out, held.get(name, 0), tell)
            _refuse_a_partition(job, name)
            with path.open("rb") as source:
                _hide_in(job, source, spool)
            out.finish()
            done += out.tell()
        yield Hidden(files, table.finish(), [*samples.warnings(tokens)])


def _hide_in(job: Job, source: io.BufferedReader, spool: Spool) -> None:
    if not source.peek().startswith(_PARQUET) and not str(job.path).endswith(".parquet"):
        return csv_files.hide(job, source)
    with extra("parquet", "Pseudonymising Parquet"):
        from strongroom._datasets.pseudonyms import parquet_files
    if not source.seekable():
        shutil.copyfileobj(source, piped := SpooledFile(spool))
        piped.finish()
        source = piped.open()
    return parquet_files.hide(job, source)


def _refuse_a_partition(job: Job, name: str) -> None:
    if name == pseudonyms.TABLE_PATH:
        raise job.refusal(
            "has the name that is reserved for the table of pseudonyms", "Rename the file."
        )
    for column, is_a_partition, _ in (part.partition("=") for part in name.split("/")):
        if is_a_partition and folded(unquote(column)) in (*job.chosen.columns, *job.chosen.dropped):
            problem = f"has a value of {quoted(column)} in its path, where it cannot be hidden"
            raise job.refusal(problem, "Write the files again, partitioned by another column.")
