"""Rows and chunks: the units in which data is read.

A *chunk* is about a mebibyte of whole rows, each of which knows where it came from. A *part* is a run of chunks that
can only be read from its start. A source is a list of parts, which can be read in any order.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

from tuning.errors import TuningError
from tuning.sources.places import CompactPlaces, Place

# A streaming cursor counts in parts and chunks, so where they are cut belongs to its format.
CHUNK_BYTES = 1 << 20

Row = dict[str, Any]
Item = TypeVar("Item")


class BadRow(NamedTuple):
    """Something that stands in a file where a row should, and can't be read as one."""

    reason: str
    """What is wrong with it, and what the user can do."""
    text: str
    """What the file holds at that place."""


class Chunk(Protocol):
    """A run of rows that is cached, and sent to a worker, as a whole."""

    @property
    def size(self) -> int:
        """About how many bytes of its part the chunk stands for."""

    def digest(self) -> str:
        """Hash everything that decides the rows. Where they came from is left out, so a file may be moved."""

    def rows(self) -> Iterator[tuple[Place, Row | BadRow]]:
        """Give each row with its place. Every call makes new rows, so the caller may change them."""

    def places(self) -> CompactPlaces:
        """Give the rows' places. They hold none of the rows, so they are cheap to keep."""


def chunk_bytes() -> int:
    """Give the size of a chunk. A part that is cut as it is read holds on to this, so that all its readers agree."""
    return CHUNK_BYTES


def chunk_starts(size: int) -> range:
    """Give the offsets at which a file of `size` bytes is cut. There is at least one."""
    return range(0, max(size, 1), CHUNK_BYTES)


def rows_per_chunk(rows: int, size: int, chunk_size: int) -> int:
    """Estimate how many rows fill a chunk, given that `rows` of them take `size` bytes."""
    return max(1, rows * chunk_size // max(size, 1))


def grouped(items: Iterable[Item], size_of: Callable[[Item], int], chunk_size: int) -> Iterator[tuple[list[Item], int]]:
    """Collect consecutive items until they fill a chunk, and give each such group with its size."""
    group: list[Item] = []
    size = 0
    for item in items:
        group.append(item)
        size += size_of(item)
        if size >= chunk_size:
            yield group, size
            group = []
            size = 0
    if group:
        yield group, size


class EmptyFile(TuningError):
    """A file, or a workbook's sheet, holds no rows."""

    def __init__(self, file: object) -> None:
        super().__init__(f"{file} is empty: it holds no rows. Remove it, or leave it out of the paths.")
