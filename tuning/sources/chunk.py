"""A chunk: about a mebibyte of whole rows, each of which remembers where it came from."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import xxhash

from tuning.errors import TuningError

CHUNK_BYTES = 1 << 20

Row = dict[str, Any]


class Place(NamedTuple):
    file: str
    unit: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"


class Chunk(Protocol):
    @property
    def size(self) -> int:
        """About how many bytes of its source the chunk stands for."""

    def digest(self) -> str:
        """A hash of the content, whatever its place."""

    def rows(self) -> Iterator[tuple[Place, Row]]: ...


class Record(NamedTuple):
    """A row as JSON text. It is parsed only if its chunk is not in the cache."""

    place: Place
    text: str

    @classmethod
    def of(cls, place: Place, row: Row) -> Self:
        return cls(place, json.dumps(row, ensure_ascii=False))


@dataclass(frozen=True)
class RecordChunk:
    records: list[Record]
    size: int

    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest("".join(f"{len(text)} {text}" for _, text in self.records).encode())

    def rows(self) -> Iterator[tuple[Place, Row]]:
        return ((record.place, _parse(record)) for record in self.records)


def chunked(records: Iterable[Record]) -> Iterator[RecordChunk]:
    group, size = [], 0
    for record in records:
        group.append(record)
        size += len(record.text)
        if size >= CHUNK_BYTES:
            yield RecordChunk(group, size)
            group, size = [], 0
    if group:
        yield RecordChunk(group, size)


class _WrittenNumber(float):
    """A float that prints as it was written, so that 1.10 used as text stays "1.10"."""

    def __init__(self, literal: str) -> None:
        self.literal = literal

    def __str__(self) -> str:
        return self.literal


_DECODER = json.JSONDecoder(parse_float=_WrittenNumber)


def _parse(record: Record) -> Row:
    try:
        row = _DECODER.decode(record.text)
    except (ValueError, RecursionError) as error:
        raise broken_json(record.place, error) from error
    if not isinstance(row, dict):
        raise TuningError(f"{record.place}: a row must be a JSON object, {{...}}; found {record.text.strip()[:40]!r}.")
    return row


def broken_json(place: Place, error: Exception) -> TuningError:
    cause = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    )
    return TuningError(f"{place}: not valid JSON: {cause}. Mend or remove the row.")
