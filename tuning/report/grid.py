"""A table as data, which the terminal and the page each draw in their own way."""

from collections.abc import Sequence
from typing import Literal, NamedTuple


class Column(NamedTuple):
    """A column's heading, and how its cells are drawn."""

    heading: str
    kind: Literal["text", "number", "share", "picture"] = "number"
    """Numbers are aligned on the right. A share is a number with a bar, and a picture a row of upright bars."""
    is_optional: bool = False
    """Whether a narrow screen may leave it out, since the details of each dataset have it too."""


class Cell(NamedTuple):
    """What stands in one row of one column."""

    text: str = ""
    share: float = 0
    """The length of a share's bar, from 0 to 1."""
    heights: Sequence[float] = ()
    """The height of each bar of a picture, from 0 to 1."""
    alarming_from: int | None = None
    """The position of the first of those bars that stands for something wrong, if any does."""
    tone: Literal["plain", "quiet", "strong", "alarming"] = "plain"


class Grid(NamedTuple):
    """A table whose first column names its rows."""

    columns: list[Column]
    rows: list[list[Cell]]
    caption: str = ""

    def without_optional_columns(self) -> "Grid":
        kept = [at for at, column in enumerate(self.columns) if not column.is_optional]
        return Grid([self.columns[at] for at in kept], [[row[at] for at in kept] for row in self.rows], self.caption)


def count_cell(number: int, sign: str = "") -> Cell:
    """A count, which is shortened from ten million on. `sign` marks an estimate."""
    if not number:
        return Cell("0", tone="quiet")
    for size, letter in [(10**12, "T"), (10**9, "B"), (10**6, "M")]:
        if number >= max(size, 10**7):
            return Cell(f"{sign}{number / size:,.1f}{letter}")
    return Cell(f"{sign}{number:,}")
