"""A chunk: about a mebibyte of whole rows, each of which remembers where it came from.

A source is a list of parts, which can be read in any order. A part is a run of chunks, which can't.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import xxhash

from tuning.errors import TuningError
from tuning.files import open_binary

# A streaming cursor counts in parts and chunks, so where they are cut belongs to its format.
CHUNK_BYTES = 1 << 20

Row = dict[str, Any]
Item = TypeVar("Item")


class Place(NamedTuple):
    file: str
    unit: str
    number: int
    offset: int = 0
    """The byte from which `number` counts. The lines before it are counted only when a message needs them."""
    path: Path | None = None

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self._lines_before() + self.number}"

    def _lines_before(self) -> int:
        if not self.offset or not self.path:
            return 0
        with open_binary(self.path) as file:
            return sum(file.read(min(CHUNK_BYTES, self.offset - at)).count(b"\n") for at in chunk_starts(self.offset))


class Chunk(Protocol):
    @property
    def size(self) -> int:
        """About how many bytes of its part the chunk stands for."""

    def digest(self) -> str:
        """A hash of the content, whatever its place."""

    def rows(self) -> Iterator[tuple[Place, Row]]: ...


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


def byte_length(text: str) -> int:
    return len(text if text.isascii() else text.encode())


class Record(NamedTuple):
    """A row as JSON text. It is parsed only if its chunk is not in the cache."""

    place: Place
    text: str
    size: int
    """About its length in its file."""

    @classmethod
    def of(cls, place: Place, cells: dict[str, str]) -> Self:
        return cls(place, json.dumps(cells, ensure_ascii=False), sum(map(byte_length, cells.values())) + len(cells))

    def row(self) -> Row:
        try:
            row = _DECODER.decode(self.text)
        except (ValueError, RecursionError) as error:
            raise broken_json(self.place, error) from error
        if not isinstance(row, dict):
            raise TuningError(f"{self.place}: a row must be a JSON object, {{...}}; found {self.text.strip()[:40]!r}.")
        return row


@dataclass(frozen=True)
class RecordChunk:
    records: list[Record]
    size: int

    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest("".join(f"{len(text)} {text}" for _, text, _ in self.records).encode())

    def rows(self) -> Iterator[tuple[Place, Row]]:
        return ((record.place, record.row()) for record in self.records)


class _WrittenNumber(float):
    """A float that prints as it was written, so that 1.10 used as text stays "1.10"."""

    def __init__(self, literal: str) -> None:
        self.literal = literal

    def __str__(self) -> str:
        return self.literal


_DECODER = json.JSONDecoder(parse_float=_WrittenNumber)


def broken_json(place: Place, error: Exception) -> TuningError:
    cause = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    )
    return TuningError(f"{place}: not valid JSON: {cause}. Mend or remove the row.")


def empty_file(path: object) -> TuningError:
    return TuningError(f"{path} is empty: it holds no rows. Remove it, or leave it out of the paths.")
