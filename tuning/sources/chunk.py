"""A chunk: about a mebibyte of whole rows, each of which remembers where it came from.

A source is a list of parts, which can be read in any order. A part is a run of chunks, which can't.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

from tuning.errors import TuningError
from tuning.sources.places import Place, Places

# A streaming cursor counts in parts and chunks, so where they are cut belongs to its format.
CHUNK_BYTES = 1 << 20

Row = dict[str, Any]
Item = TypeVar("Item")


class BadRow(NamedTuple):
    """What stands in a file where a row should."""

    reason: str
    text: str


class Chunk(Protocol):
    @property
    def size(self) -> int:
        """About how many bytes of its part the chunk stands for."""

    def digest(self) -> str:
        """A hash of the content, whatever its place."""

    def rows(self) -> Iterator[tuple[Place, Row | BadRow]]: ...

    def places(self) -> Places:
        """It holds none of the rows, and so may be kept."""


class Part(NamedTuple):
    size: int
    """In bytes, once decompressed. It may be an estimate."""
    chunks: Callable[[], Iterator[Chunk]]
    is_one_chunk: bool = False


def chunk_starts(size: int) -> range:
    return range(0, max(size, 1), CHUNK_BYTES)


def rows_per_chunk(rows: int, size: int) -> int:
    return max(1, rows * CHUNK_BYTES // max(size, 1))


def grouped(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[tuple[list[Item], int]]:
    """Runs of items that fill a chunk, each with its size."""
    group, size = [], 0
    for item in items:
        group.append(item)
        size += size_of(item)
        if size >= CHUNK_BYTES:
            yield group, size
            group, size = [], 0
    if group:
        yield group, size


class EmptyFile(TuningError):
    def __init__(self, file: object) -> None:
        super().__init__(f"{file} is empty: it holds no rows. Remove it, or leave it out of the paths.")
        self.file = file
