"""Cut the files that we parse into parts.

A file with a row on each line is cut at every mebibyte, and small files are put together: each such part is one chunk,
found by seeking. Any other file is one part, which is read from its start.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol, Self

import xxhash

from tuning.errors import TuningError, file_errors
from tuning.files import open_binary
from tuning.limits import ROW_BYTES
from tuning.sources.chunk import BadRow, Chunk, Part, Row, chunk_starts, grouped
from tuning.sources.compression import compression_ratio
from tuning.sources.encoding import Encoding
from tuning.sources.excerpts import Excerpt
from tuning.sources.places import Place, Places
from tuning.sources.records import Record, RecordChunk


class Form(Protocol):
    """How rows are written in a file. Its repr is part of the cache's key."""

    @property
    def by_line(self) -> bool:
        """Whether each line is a row."""

    def records(self, excerpt: Excerpt) -> Iterator[Record]: ...


class TextFile(NamedTuple):
    path: Path
    size: int
    encoding: Encoding
    form: Form
    is_compressed: bool
    has_row_per_line_feed: bool

    def excerpt(self, data: bytes | None = None, offset: int = 0) -> Excerpt:
        """An excerpt may go to a worker, so what takes the whole file to find out is found out first."""
        is_settled = data is not None and not self.encoding.needs_mending(data)
        return Excerpt(str(self.path), replace(self.encoding, doubt=0) if is_settled else self.encoding, data, offset)

    def can_seek(self) -> bool:
        return not self.is_compressed and (self.has_row_per_line_feed or len(chunk_starts(self.size)) == 1)


class _Span(NamedTuple):
    """The lines that start in these bytes."""

    file: TextFile
    start: int
    end: int

    def read(self) -> Excerpt:
        path = self.file.path
        with file_errors(f"read {path}"), open_binary(path) as file:
            if file.seek(0, 2) != self.file.size:
                raise TuningError(f"{path} has changed while it was being read. Work on a copy that stays as it is.")
            offset = self._first_line(file)
            data = file.read(max(0, self.end - offset))
            if data and not data.endswith(b"\n"):
                data += file.readline(ROW_BYTES + 3)
        return self.file.excerpt(data, offset)

    def _first_line(self, file: BinaryIO) -> int:
        file.seek(max(0, self.start - 1))
        if self.start:
            file.readline(self.end - self.start + 1)
        return file.tell()


@dataclass(frozen=True)
class _ExcerptChunk:
    """Its bytes are decoded only if it is not in the cache."""

    spans: list[_Span]
    excerpts: list[Excerpt]

    @classmethod
    def of(cls, spans: list[_Span]) -> Self:
        return cls(spans, [span.read() for span in spans])

    @property
    def size(self) -> int:
        return sum(len(excerpt.data or b"") for excerpt in self.excerpts)

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        for span, excerpt in zip(self.spans, self.excerpts, strict=True):
            data = excerpt.data or b""
            digest.update(f"{span.file.form!r} {excerpt.encoding.name} {excerpt.encoding.doubt} {len(data)} ".encode())
            digest.update(data)
        return digest.hexdigest()

    def rows(self) -> Iterator[tuple[Place, Row | BadRow]]:
        return ((record.place, record.row()) for record in self.records())

    def records(self) -> Iterator[Record]:
        for span, excerpt in zip(self.spans, self.excerpts, strict=True):
            yield from span.file.form.records(excerpt)

    def places(self) -> Places:
        return partial(_places_in, self.spans)


def _places_in(spans: list[_Span]) -> list[Place]:
    return [record.place for record in _ExcerptChunk.of(spans).records()]


def parsed_parts(files: list[TextFile]) -> Iterator[Part]:
    for can_seek, run in itertools.groupby(files, TextFile.can_seek):
        yield from (_seeking_parts if can_seek else _sequential_parts)(list(run))


def _seeking_parts(files: list[TextFile]) -> Iterator[Part]:
    spans = (_Span(file, *ends) for file in files for ends in itertools.pairwise([*chunk_starts(file.size), file.size]))
    for group, size in grouped(spans, lambda span: span.end - span.start):
        yield Part(size, partial(_read_spans, group), is_one_chunk=True)


def _read_spans(spans: list[_Span]) -> Iterator[Chunk]:
    yield _ExcerptChunk.of(spans)


def _sequential_parts(files: list[TextFile]) -> Iterator[Part]:
    """One file's compression stands for that of all, of which there may be thousands."""
    ratio = next((compression_ratio(file.path) for file in files if file.is_compressed), 1)
    for group, size in grouped(files, lambda file: file.size):
        compressed = sum(file.size for file in group if file.is_compressed)
        yield Part(size + round(compressed * (ratio - 1)), partial(_read_files, group))


def _read_files(files: list[TextFile]) -> Iterator[Chunk]:
    records = (record for file in files for record in file.form.records(file.excerpt()))
    return itertools.starmap(RecordChunk, grouped(records, lambda record: record.size))
