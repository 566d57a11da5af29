"""Cut the files that we parse into parts.

A file with a row on each line is cut at every mebibyte, and small files are put together: each such part is one chunk,
found by seeking. Any other file is one part, which is read from its start.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import xxhash

from tuning.errors import TuningError, file_errors
from tuning.files import open_binary
from tuning.sources.chunk import Chunk, Part, Place, Record, RecordChunk, Row, chunk_starts, empty_file, grouped
from tuning.sources.excerpts import Excerpt, compression_ratio, decompressor, read_head
from tuning.sources.json_files import is_document, read_json
from tuning.sources.paths import extension, is_compressed
from tuning.sources.tables import read_table
from tuning.sources.text_files import read_text
from tuning.spec.dataset import TextUnit

PARSED = {"json", "csv", "text"}

_HEAD_BYTES = 1 << 16


class TextFile(NamedTuple):
    path: Path
    format: str
    unit: TextUnit
    size: int

    def records(self, excerpt: Excerpt) -> Iterator[Record]:
        read = {"json": read_json, "csv": read_table}.get(self.format)
        records = read(excerpt) if read else read_text(excerpt, self.unit)
        first = list(itertools.islice(records, 1))
        if not first and (excerpt.data is None or len(excerpt.data) == self.size):
            raise empty_file(self.path)
        return itertools.chain(first, records)

    def can_seek(self) -> bool:
        if is_compressed(self.path):
            return False
        if len(chunk_starts(self.size)) == 1:
            return True
        head = read_head(self.path, _HEAD_BYTES)
        start = head.decode("utf-8-sig", "replace")
        by_line = {"json": not is_document(start), "csv": False, "text": self.unit == "line"}[self.format]
        return by_line and ("\n" in start or "\r" not in start) and "\0" not in start and not decompressor(head)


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
            return Excerpt(path, data + file.readline() if data and not data.endswith(b"\n") else data, offset)

    def _first_line(self, file: BinaryIO) -> int:
        file.seek(max(0, self.start - 1))
        if self.start:
            file.readline(self.end - self.start + 1)
        return file.tell()


@dataclass(frozen=True)
class _ExcerptChunk:
    """Its bytes are decoded only if it is not in the cache."""

    excerpts: list[tuple[TextFile, Excerpt]]

    @property
    def size(self) -> int:
        return sum(len(excerpt.data or b"") for _, excerpt in self.excerpts)

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        for file, excerpt in self.excerpts:
            data = excerpt.data or b""
            reading = file.format, file.unit, extension(file.path), excerpt.offset == 0, len(data) == file.size
            digest.update(f"{reading} {len(data)} ".encode())
            digest.update(data)
        return digest.hexdigest()

    def rows(self) -> Iterator[tuple[Place, Row]]:
        return ((record.place, record.row()) for file, excerpt in self.excerpts for record in file.records(excerpt))


def parsed_parts(files: list[TextFile]) -> Iterator[Part]:
    for can_seek, run in itertools.groupby(files, TextFile.can_seek):
        yield from (_seeking_parts if can_seek else _sequential_parts)(list(run))


def _seeking_parts(files: list[TextFile]) -> Iterator[Part]:
    spans = (_Span(file, *ends) for file in files for ends in itertools.pairwise([*chunk_starts(file.size), file.size]))
    for group, size in grouped(spans, lambda span: span.end - span.start):
        yield Part(size, partial(_read_spans, group), is_one_chunk=True)


def _read_spans(spans: list[_Span]) -> Iterator[Chunk]:
    yield _ExcerptChunk([(span.file, span.read()) for span in spans])


def _sequential_parts(files: list[TextFile]) -> Iterator[Part]:
    """One file's compression stands for that of all, of which there may be thousands."""
    ratio = next((compression_ratio(file.path) for file in files if is_compressed(file.path)), 1)
    for group, size in grouped(files, lambda file: file.size):
        compressed = sum(file.size for file in group if is_compressed(file.path))
        yield Part(size + round(compressed * (ratio - 1)), partial(_read_files, group))


def _read_files(files: list[TextFile]) -> Iterator[Chunk]:
    records = (record for file in files for record in file.records(Excerpt(file.path)))
    return itertools.starmap(RecordChunk, grouped(records, lambda record: record.size))
