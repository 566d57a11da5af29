"""CSV and TSV files. A cell stays the text that was typed."""

import csv
from collections.abc import Iterator
from pathlib import Path

from tuning.errors import TuningError, listed
from tuning.sources.chunk import Place, Record
from tuning.sources.text_files import lines

_SEPARATORS = ",\t;|"
_LONGEST_CELL = 64 << 20


def read_table(path: Path) -> Iterator[Record]:
    rows = _cells(path)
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


def _cells(path: Path) -> Iterator[tuple[Place, list[str]]]:
    """Each row that isn't blank, with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    reader = csv.reader(lines(path), delimiter=_separator(path), strict=True)
    place = Place(str(path), "line", 1)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield place, cells
            place = place._replace(number=reader.line_num + 1)
    except csv.Error as error:
        raise TuningError(f'{place}: not valid CSV: {error}. Close each quote, and write " in a cell as "".') from error


def _separator(path: Path) -> str:
    """The one that the header uses most. A header of one cell has none, and the extension decides."""
    header = next((line for line in lines(path) if line.strip()), "")
    unquoted = "".join(header.split('"')[::2])
    return max("\t" * (path.suffix.lower() == ".tsv") + _SEPARATORS, key=unquoted.count)
