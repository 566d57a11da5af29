"""Where a row came from."""

import itertools
from collections import defaultdict
from typing import NamedTuple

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

    def _count(self, name: str, offset: int) -> int:
        counts, (whole, rest) = self._strides[name], divmod(offset, _STRIDE)
        with file_errors(f"read {name}"), open_binary(as_path(name)) as file:
            file.seek((len(counts) - 1) * _STRIDE)
            more = (file.read(_STRIDE).count(b"\n") for _ in range(len(counts), whole + 1))
            counts[-1:] = itertools.accumulate(more, initial=counts[-1])
            file.seek(whole * _STRIDE)
            return counts[whole] + file.read(rest).count(b"\n")
