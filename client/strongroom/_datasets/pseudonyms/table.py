"""Makes the table of tokens and values, in memory that does not grow with it."""

from collections import defaultdict
from collections.abc import Sequence

from strongroom._datasets.pseudonyms.spool import Block, Spool, SpooledFile
from strongroom_proto.pseudonyms import TABLE_HEAD

_IN_MEMORY = 32 << 20  # characters


class TableWriter:
    """Lines are put aside by their first two letters, and those 1,024 parts are sorted singly."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._size = spool, 0
        self._lines = defaultdict[str, list[str]](list)
        self._blocks = defaultdict[str, list[Block]](list)

    def add(self, lines: Sequence[str]) -> None:
        parts = self._lines
        for line in lines:
            parts[line[:2]].append(line)
        self._size += sum(map(len, lines))
        if self._size > _IN_MEMORY:
            self._put_aside()

    def finish(self) -> SpooledFile:
        (table := SpooledFile(self._spool)).write(TABLE_HEAD)
        for start in sorted({*self._lines, *self._blocks}):
            lines = {*self._lines.pop(start, ())}
            for block in self._blocks[start]:
                lines.update(self._spool.get(block).decode().split("\n"))
            table.write("\n".join([*sorted(lines), ""]).encode())
        table.finish()
        return table

    def _put_aside(self) -> None:
        for start, lines in self._lines.items():
            self._blocks[start].append(self._spool.put("\n".join(lines).encode()))
        self._lines.clear()
        self._size = 0
