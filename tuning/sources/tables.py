"""CSV and TSV files. A cell stays the text that was typed."""

import csv
from collections.abc import Iterator

from tuning.errors import TuningError, listed
from tuning.sources.chunk import Place, Record
from tuning.sources.excerpts import Excerpt
from tuning.sources.paths import extension

_SEPARATORS = ",\t;|"
_LONGEST_CELL = 64 << 20


def read_table(excerpt: Excerpt) -> Iterator[Record]:
    rows = _cells(excerpt)
    for place, header in rows:
        names = _column_names(place, header)
        for place, cells in rows:
            if len(cells) != len(names):
                raise TuningError(
                    f"{place}: {len(cells)} cells, but the header has {len(names)}: {listed(names)}. "
                    "Put quotes around cells that hold the separator or a line break."
                )
            yield Record.of(place, dict(zip(names, cells, strict=True)))


def _column_names(place: Place, header: list[str]) -> list[str]:
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(header, 1)]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise TuningError(f"{place}: the header names {listed(repeated)} twice. Rename one of the columns.")
    return names


def _cells(excerpt: Excerpt) -> Iterator[tuple[Place, list[str]]]:
    """Each row that isn't blank, with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    reader = csv.reader(excerpt.lines(), delimiter=_separator(excerpt), strict=True)
    place = excerpt.place(1)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield place, cells
            place = place._replace(number=reader.line_num + 1)
    except csv.Error as error:
        raise TuningError(f'{place}: not valid CSV: {error}. Close each quote, and write " in a cell as "".') from error


def _separator(excerpt: Excerpt) -> str:
    """The one that the header uses most. A header of one cell has none, and the extension decides."""
    header = next((line for line in excerpt.lines() if line.strip()), "")
    unquoted = "".join(header.split('"')[::2])
    return max("\t" * (extension(excerpt.path) == ".tsv") + _SEPARATORS, key=unquoted.count)
