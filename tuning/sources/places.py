"""Where a row came from."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import BinaryIO, NamedTuple

from tuning.errors import file_errors
from tuning.files import as_path, open_binary

_STRIDE = 1 << 20
# Counting the lines of so many bytes takes about a second.
_QUICKLY_COUNTED = 1 << 30


class Place(NamedTuple):
    file: str
    unit: str
    number: int
    offset: int = 0
    """The byte from which `number` counts. The lines before it are counted only when they are asked for."""

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {LineCounter().number(self)}"

    def at_once(self) -> str:
        """For a message that shouldn't hold up a stream."""
        is_far = self.offset > _QUICKLY_COUNTED
        return f"{self.file}, {self.unit} {self.number} from byte {self.offset:,}" if is_far else str(self)


Places = Callable[[], Sequence[Place]]
"""Gives those of a chunk's rows."""


def compact(places: Sequence[Place]) -> Places:
    """In eight bytes a row."""
    runs = itertools.groupby(places, lambda place: (place.file, place.unit, place.offset))
    return partial(_expanded, [(shared, array("q", (place.number for place in run))) for shared, run in runs])


def _expanded(runs: list[tuple[tuple[str, str, int], Sequence[int]]]) -> list[Place]:
    return [Place(file, unit, number, offset) for (file, unit, offset), numbers in runs for number in numbers]


class LineCounter:
    """Reads each file once, however many places it is asked about."""

    def __init__(self) -> None:
        self._strides: dict[str, list[int]] = defaultdict(lambda: [0])
        self._before: dict[tuple[str, int], int] = {}

    def number(self, place: Place) -> int:
        """Counted from the start of its file."""
        if place.offset and (key := (place.file, place.offset)) not in self._before:
            self._before[key] = self._count(*key)
        return place.number + self._before.get((place.file, place.offset), 0)

    def as_json(self, place: Place) -> dict[str, str | int]:
        return {"file": place.file, place.unit: self.number(place)}

    def _count(self, name: str, offset: int) -> int:
        counts, (whole, rest) = self._strides[name], divmod(offset, _STRIDE)
        with file_errors(f"read {name}"), open_binary(as_path(name)) as file:
            more = (_line_ends(file, number * _STRIDE, _STRIDE) for number in range(len(counts) - 1, whole))
            counts[-1:] = itertools.accumulate(more, initial=counts[-1])
            return counts[whole] + _line_ends(file, whole * _STRIDE, rest)


def _line_ends(file: BinaryIO, start: int, size: int) -> int:
    """A CR counts unless an LF follows it, which may be the byte after these."""
    file.seek(start)
    data = file.read(size + 1)
    return data.count(b"\n", 0, size) + data.count(b"\r", 0, size) - data.count(b"\r\n")
