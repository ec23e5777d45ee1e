"""Hiding columns with no broker, under a fixed key."""

import csv
import io
from types import SimpleNamespace

from strongroom._datasets.pseudonyms import columns, hidden_files, tokens
from strongroom._datasets.pseudonyms.keys import Key
from strongroom_proto import pseudonyms
from tests.site import write_files

KEY = Key(bytes(range(32)))


def token(value, kind="name", key=KEY):
    return f"{kind}_{tokens.bodies_of(key, kind, tokens.tidy([value]))[0]}"


def hidden(folder, content, pseudonymise="name", drop="", held=0, path="a.csv"):
    chosen = columns.parse(filter(None, [pseudonymise]), filter(None, [drop]))
    write_files(folder, {path: content})
    with hidden_files.hide({path: folder / path}, chosen, KEY, {path: held}) as made:
        data, table = made.files[path].open().read(), made.table.open().read()
    return SimpleNamespace(data=data, table=table, warnings=made.warnings)


def rows(made, delimiter=","):
    return [*csv.reader(io.StringIO(made.data.decode(), newline=""), delimiter=delimiter)]


def values(made):
    """All that its table has."""
    lines = (line.split(" ", 2) for line in made.table.decode().split("\n")[1:-1])
    return {f"{kind}_{body}": value for body, kind, value in lines}


def table_of(data, reads):
    def read(offset, size):
        reads.append(size)
        return data[offset : offset + size]

    return pseudonyms.Table(len(data), read)
