"""The rows of a CSV or TSV file. A cell stays the text that was typed."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tuning.errors import listed
from tuning.limits import ROW_BYTES, row_too_large
from tuning.sources.excerpts import Excerpt
from tuning.sources.headers import Header
from tuning.sources.records import Record, byte_length

_AFTER_A_COMMA = re.compile(r" |\d{3}\b")
_ESCAPED_QUOTE = '\\"'
_LINES_IN_A_CELL = 1000


@dataclass(frozen=True)
class Table:
    separator: str
    header: Header
    titles: tuple[str, ...]
    """The lines above the header."""
    start: int
    """The number of lines above the first row."""
    widths: range
    """How many cells a row may have. Some writers end the header, or each row, with a separator."""
    is_spaced: bool
    """Whether a space follows every separator."""
    is_quoted: bool
    line_end: str
    by_line = False

    def records(self, excerpt: Excerpt) -> Iterator[Record]:
        lines = _Lines(excerpt, self.start)
        quoting = csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE
        while True:
            try:
                for cells in lines.rows(delimiter=self.separator, skipinitialspace=self.is_spaced, quoting=quoting):
                    yield from self._record(lines, cells)
                return
            except csv.Error as error:
                yield from () if lines.try_unescaped() else self._misquoted(lines, error)

    def _record(self, lines: "_Lines", cells: list[str]) -> Iterator[Record]:
        names = self.header.names
        is_title = bool(self.titles) and lines.text.strip() in self.titles
        if not any(map(str.strip, cells)) or is_title or self.header.is_again(lines.place, cells):
            return
        if len(names) == 1 and self.separator == "," and all(map(_AFTER_A_COMMA.match, cells[1:])):
            cells = [",".join(cells)]  # Where Excel separates by semicolons, it leaves the commas of a text unquoted.
        if len(cells) not in self.widths or "".join(cells[len(names) :]).strip():
            yield lines.bad(
                f"{len(cells)} cells, but the header has {len(names)}: {listed(names)}. "
                "Name every column, and put quotes around cells that hold the separator or a line break."
            )
        else:
            yield self.header.record(lines.place, [cell.replace(self.line_end, "\n") for cell in cells])

    def _misquoted(self, lines: "_Lines", error: csv.Error) -> Iterator[Record]:
        lines.find_end(self.separator)
        cells = lines.text.split(self.separator)
        is_plain_tsv = self.separator == "\t" and not re.search(r'[\r\n]|\\"', lines.text)
        if is_plain_tsv and len(cells) in self.widths:
            yield from self._record(lines, cells)
        else:
            yield lines.bad(f'not valid CSV: {error}. Close each quote, and write " in a cell as "".')


class _Lines:
    """Feeds a CSV reader, and holds the lines of the row that it is reading."""

    def __init__(self, excerpt: Excerpt, skipped: int) -> None:
        self._rest = itertools.islice(excerpt.lines(), skipped, None)
        self.place = excerpt.place(skipped + 1)
        self._held: list[str] = []
        self._returned: list[str] = []
        self._size = 0
        self._unescapes = False

    @property
    def text(self) -> str:
        return "".join(self._held).rstrip("\r\n")

    def rows(self, **dialect: Any) -> Iterator[list[str]]:
        allow_long_cells()
        self._next_row()
        lines = (line.replace(_ESCAPED_QUOTE, '""') if self._unescapes else line for line in iter(self._take, ""))
        for cells in csv.reader(lines, strict=True, **dialect):
            yield cells
            self._next_row()

    def try_unescaped(self) -> bool:
        """Whether the row will be read again, as Spark and R write it: with a backslash before a quote."""
        if self._unescapes or _ESCAPED_QUOTE not in self.text:
            return False
        self._keep(0)
        self._unescapes = True
        return True

    def find_end(self, separator: str) -> None:
        """Of a row whose quotes are wrong. If nothing closes its open quote, it is one line, and good rows follow."""
        self._keep(1)
        if self._held[0].count('"') % 2:
            later = itertools.islice(iter(self._take, ""), _LINES_IN_A_CELL)
            odd = next((line for line in later if line.count('"') % 2), "")
            if not odd or re.search(rf'(^|{re.escape(separator)})"(?:[^"]|"")*+$', odd):
                self._keep(1)

    def bad(self, problem: str) -> Record:
        return Record(self.place, self.text, byte_length(self.text), problem)

    def _keep(self, count: int) -> None:
        """The row's other lines will be read again."""
        self._returned += reversed(self._held[count:])
        del self._held[count:]
        self._size = 0

    def _next_row(self) -> None:
        self.place = self.place._replace(number=self.place.number + len(self._held))
        self._unescapes &= not self._held
        self._held, self._size = [], 0

    def _take(self) -> str:
        if line := self._returned.pop() if self._returned else next(self._rest, ""):
            self._held.append(line)
            self._size += byte_length(line)
        if self._size > ROW_BYTES + 2:
            raise row_too_large(self.place, "Look for a quote that isn't closed.")
        return line


def allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * ROW_BYTES))
