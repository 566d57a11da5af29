"""CSV and TSV files. A cell stays the text that was typed."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tuning.errors import listed
from tuning.limits import ROW_BYTES, row_too_large
from tuning.sources.excerpts import Excerpt
from tuning.sources.headers import SAMPLE_ROWS, Header, KnownColumns, filled, find_header
from tuning.sources.places import Place
from tuning.sources.records import Record, byte_length

_SEPARATORS = ",\t;|"
_DECLARATION = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*[\r\n]', re.IGNORECASE)
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


@dataclass(frozen=True)
class Table:
    separator: str
    header: Header
    above: int
    """The number of lines above the header."""
    start: int
    """And that above the first row."""
    widths: range
    """How many cells a row may have. Some writers end the header, or each row, with a separator."""
    is_spaced: bool
    """Whether a space follows every separator."""
    line_end: str
    by_line = False

    def records(self, excerpt: Excerpt) -> Iterator[Record]:
        lines = _Lines(excerpt, self.start)
        while True:
            try:
                for cells in lines.rows(**self._dialect):
                    yield from self._record(lines, cells)
                return
            except csv.Error as error:
                yield from self._misquoted(lines, error)

    @property
    def _dialect(self) -> dict[str, Any]:
        return {"delimiter": self.separator, "skipinitialspace": self.is_spaced, "strict": True}

    def _record(self, lines: "_Lines", cells: list[str]) -> Iterator[Record]:
        names = self.header.names
        if not any(map(str.strip, cells)) or self.header.is_again(cells):
            return
        if len(cells) not in self.widths or "".join(cells[len(names) :]).strip():
            yield lines.bad(
                f"{len(cells)} cells, but the header has {len(names)}: {listed(names)}. "
                "Put quotes around cells that hold the separator or a line break."
            )
        else:
            yield self.header.record(lines.place, [cell.replace(self.line_end, "\n") for cell in cells])

    def _misquoted(self, lines: "_Lines", error: csv.Error) -> Iterator[Record]:
        """Only the first line is at fault: an open quote swallows good rows."""
        cells = lines.keep_first().rstrip("\r\n").split(self.separator)
        if self.separator == "\t" and len(cells) in self.widths:  # Much TSV has no quoting at all.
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

    def rows(self, **dialect: Any) -> Iterator[list[str]]:
        _allow_long_cells()
        self._next_row()
        for cells in csv.reader(iter(self._take, ""), **dialect):
            yield cells
            self._next_row()

    def keep_first(self) -> str:
        """The row's other lines will be read again."""
        self._returned += self._held[:0:-1]
        del self._held[1:]
        return self._held[0]

    def bad(self, problem: str) -> Record:
        return Record(self.place, text := "".join(self._held).rstrip("\r\n"), byte_length(text), problem)

    def _next_row(self) -> None:
        self.place = self.place._replace(number=self.place.number + len(self._held))
        self._held, self._size = [], 0

    def _take(self) -> str:
        if line := self._returned.pop() if self._returned else next(self._rest, ""):
            self._held.append(line)
            self._size += byte_length(line)
        if self._size > ROW_BYTES + 2:
            raise row_too_large(self.place, "Look for a quote that isn't closed.")
        return line


def _allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * ROW_BYTES))


@dataclass(frozen=True)
class Sample:
    """The start of a file, as a table with one separator."""

    separator: str
    lines: list[str]
    rows: list[list[str]]
    ends: list[int]
    """The number of lines before the first row, and up to the end of each."""
    known: KnownColumns

    @classmethod
    def best(cls, head: str, known: KnownColumns, *, prefer_tabs: bool) -> "Sample | None":
        """None if it has only blank rows."""
        _allow_long_cells()
        declared, lines = _DECLARATION.match(head), _LINE.findall(head)
        separators = declared[1] if declared else "\t" * prefer_tabs + _SEPARATORS
        samples = [cls._of(lines, int(bool(declared)), separator, known) for separator in separators]
        return max(samples, key=Sample._fit) if all(any(map(filled, one.rows)) for one in samples) else None

    @classmethod
    def _of(cls, lines: list[str], skipped: int, separator: str, known: KnownColumns) -> "Sample":
        reader = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=separator != " ")
        read = [(cells, skipped + reader.line_num) for cells in itertools.islice(reader, SAMPLE_ROWS)]
        return cls(separator, lines, [cells for cells, _ in read], [skipped, *(end for _, end in read)], known)

    @property
    def header_at(self) -> int:
        return find_header(self.rows, self.known)

    def _fit(self) -> tuple[int, bool, int, int]:
        """The right separator gives known names, or at least rows as wide as their header. One column shows none."""
        header, *rows = self.rows[self.header_at :]
        agreeing = sum(len(cells) == len(header) > 1 for cells in rows)
        return self.known.count(header), filled(header) > 1, agreeing, -self.header_at

    def table(self, file: str) -> Table:
        at = self.header_at
        cells, (above, start) = self.rows[at], self.ends[at : at + 2]
        # The last row of a sample may be cut short.
        rows = [row for row in csv.reader(self.lines[start:], delimiter=self.separator) if filled(row)]
        whole, named = rows[:-1] or rows, max(number for number, cell in enumerate(cells, 1) if cell.strip())
        has_trailer = len(rows) > 1 and all(len(row) == len(cells) + 1 and not row[-1].strip() for row in whole)
        return Table(
            self.separator,
            Header.of(Place(file, "line", above + 1), cells, self.known),
            above,
            start,
            range(named, len(cells) + has_trailer + 1),
            self._is_spaced(above, whole),
            self.lines[start - 1][len(self.lines[start - 1].rstrip("\r\n")) :] or "\n",
        )

    def _is_spaced(self, above: int, rows: list[list[str]]) -> bool:
        header = self.lines[above].split(self.separator)
        later = [cell for cells in (header, *rows) for cell in cells[1:2]]
        return len(later) > 1 and all(cell.startswith(" ") for cell in later + header[1:])
