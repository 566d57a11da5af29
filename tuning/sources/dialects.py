"""How a CSV or TSV file is written, from its start."""

import csv
import itertools
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from tuning.sources.headers import SAMPLE_ROWS, Header, KnownColumns, filled, find_header
from tuning.sources.places import Place
from tuning.sources.tables import Table, allow_long_cells

_SEPARATORS = ",\t;|"
_DECLARATION = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*[\r\n]', re.IGNORECASE)
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
# No writer that quotes leaves a quote inside a cell that doesn't start with one.
_STRAY_QUOTE = re.compile(r'(^|\t)[^"\t]+"[^\t]*[^"\t\r\n]')


def find_table(file: str, head: str, known: KnownColumns, *, prefer_tabs: bool) -> Table | None:
    """None if it has only blank rows."""
    allow_long_cells()
    declared, lines = _DECLARATION.match(head), _LINE.findall(head)
    separators = declared[1] if declared else "\t" * prefer_tabs + _SEPARATORS
    samples = [_Sample.of(lines, int(bool(declared)), separator, known) for separator in separators]
    return max(samples, key=_Sample.fit).table(file) if all(any(map(filled, one.rows)) for one in samples) else None


@dataclass(frozen=True)
class _Sample:
    """The start of a file, as a table with one separator."""

    separator: str
    lines: list[str]
    rows: list[list[str]]
    ends: list[int]
    """The number of lines before the first row, and up to the end of each."""
    known: KnownColumns

    @classmethod
    def of(cls, lines: list[str], skipped: int, separator: str, known: KnownColumns) -> Self:
        reader = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=separator != " ")
        read = [(cells, skipped + reader.line_num) for cells in itertools.islice(reader, SAMPLE_ROWS)]
        return cls(separator, lines, [cells for cells, _ in read], [skipped, *(end for _, end in read)], known)

    @cached_property
    def at(self) -> int:
        """The header's place among the rows."""
        return find_header(self.rows, self.known)

    def fit(self) -> tuple[int, int, bool, int]:
        """The right separator gives known names, or at least rows as wide as their header. One column shows none."""
        header, *rows = self.rows[self.at :]
        agreeing = sum(len(cells) == len(header) > 1 for cells in rows)
        return self.known.count(header), agreeing, len(header) > 1, -self.at

    def table(self, file: str) -> Table:
        cells, (above, start) = self.rows[self.at], self.ends[self.at : self.at + 2]
        rows = [row for row in self.rows[self.at + 1 :] if filled(row)]
        named = max(number for number, cell in enumerate(cells, 1) if cell.strip())
        # The last row of a sample may be cut short.
        has_trailer = len(rows) > 1 and all(len(row) == len(cells) + 1 and not row[-1].strip() for row in rows[:-1])
        return Table(
            separator=self.separator,
            header=Header.of(Place(file, "line", above + 1), cells, self.known),
            titles=tuple(line.strip() for line in self.lines[:above]),
            start=start,
            widths=range(named, len(cells) + has_trailer + 1),
            is_spaced=self._is_spaced(),
            is_quoted=self._is_quoted(),
            line_end=self._line_end(start),
        )

    def _line_end(self, start: int) -> str:
        """Python on Windows may end a row with CR CR LF, and a line in a cell with CR LF."""
        last = self.lines[start - 1]
        end = last[len(last.rstrip("\r\n")) :] or "\n"
        return "\r\n" if end == "\r" and self.lines[start : start + 1] == ["\r\n"] else end

    def _is_spaced(self) -> bool:
        """Whether a space follows each separator of the header and of the rows, except perhaps before a quote."""
        separator = re.escape(self.separator)
        quoted, plain = '"(?:[^"]|"")*+"', f"[^{separator}]*+"
        spaced = re.compile(rf"(?:{quoted}|{plain})(?:{separator}(?:{quoted}|( )(?:{quoted}|{plain})))+")
        rows = (
            "".join(self.lines[first:end]).rstrip("\r\n") for first, end in itertools.pairwise(self.ends[self.at :])
        )
        header, *matches = (spaced.fullmatch(row) for row in rows if row.strip())
        matches = matches[:-1] or matches  # The last row of a sample may be cut short.
        spaces = sum(bool(match and match[1]) for match in matches)
        return bool(header and header[1]) and all(matches) and spaces >= min(2, len(matches)) > 0

    def _is_quoted(self) -> bool:
        """Much TSV has no quoting. Then each line is a row, and quotes are misplaced or join many lines."""
        tabs, lines = len(self.rows[self.at]) - 1, [line for line in self.lines[self.ends[self.at] :] if line.strip()]
        if self.separator != "\t" or not tabs or any(line.count("\t") != tabs for line in lines[:-1]):
            return True
        joins_many = any(end - first > 2 for first, end in itertools.pairwise(self.ends[self.at :]))
        is_doubled = any('""' in line or '\\"' in line for line in lines)
        return is_doubled or not (joins_many or any(map(_STRAY_QUOTE.search, lines)))
