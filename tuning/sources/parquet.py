"""Parquet files. A row group, or a run of small ones, is a part."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tuning.errors import TuningError, described
from tuning.files import is_on_hub, size_of
from tuning.limits import ROW_BYTES, row_too_large
from tuning.sources.arrow_tables import ROWS_PER_READ, table_chunks
from tuning.sources.binary import open_binary
from tuning.sources.chunk import Chunk, EmptyFile, chunk_bytes, grouped, rows_per_chunk
from tuning.sources.parts import Part, Span

# A row group may hold this many bytes beside its rows.
_OVERHEAD = 1 << 20
# To find a footer, pyarrow reads this much of a file's end.
_TAIL_BYTES = 1 << 16


class OtherSchema(Exception):
    """A Parquet file's columns are not those that were expected."""


def parquet_parts(path: Path, schema: pa.Schema | None = None) -> list[Part]:
    """Cut a Parquet file into parts, by its footer alone.

    If it has no rows, this raises EmptyFile. If a `schema` is given and the file has another, it raises OtherSchema.
    """
    reading = uuid.uuid4().hex
    with _opened(path) as file:
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        if schema is not None and not file.schema_arrow.equals(schema):
            raise OtherSchema
        footer = _footer_span(path, file.metadata) if is_on_hub(path) else None
    if not any(group.num_rows for group in groups):
        raise EmptyFile(path)
    parts = []
    rows_before = 0
    for group_numbers, size in grouped(
        range(len(groups)), lambda number: groups[number].total_byte_size, chunk_bytes()
    ):
        row_count = sum(groups[number].num_rows for number in group_numbers)
        if size > row_count * ROW_BYTES + _OVERHEAD:  # This is known before anything is decompressed.
            raise row_too_large(f"{path}, from row {rows_before + 1}")
        rows = range(rows_before, rows_before + row_count)
        read = partial(_read_part, path, reading, group_numbers, rows, size, chunk_bytes())
        spans = [*_column_spans(path, [groups[number] for number in group_numbers]), footer] if footer else []
        parts.append(Part(size, read, description=f"parquet {group_numbers} {chunk_bytes()}", spans=spans))
        rows_before += row_count
    return parts


def _footer_span(path: Path, metadata: pq.FileMetaData) -> Span:
    size = size_of(path)
    return Span(path, max(0, size - metadata.serialized_size - _TAIL_BYTES), size)


def _column_spans(path: Path, groups: list[pq.RowGroupMetaData]) -> list[Span]:
    """Give the one range that holds all columns of these row groups, unless they have no rows."""
    columns = [group.column(number) for group in groups if group.num_rows for number in range(group.num_columns)]
    starts = [column.dictionary_page_offset or column.data_page_offset for column in columns]
    ends = [start + column.total_compressed_size for start, column in zip(starts, columns, strict=True)]
    return [Span(path, min(starts), max(ends))] if columns else []


@lru_cache(maxsize=2)
def _footer(path: Path, reading: str) -> pq.FileMetaData:
    """Parse a footer once for all the parts of one `reading` of the file. It may be larger than any of them."""
    with _opened(path) as file:
        return file.metadata


def _read_part(
    path: Path, reading: str, group_numbers: list[int], rows: range, size: int, chunk_size: int
) -> Iterator[Chunk]:
    batch_rows = min(ROWS_PER_READ, rows_per_chunk(len(rows), size, chunk_size))
    with _opened(path, _footer(path, reading)) as file:
        batches = file.iter_batches(batch_rows, group_numbers, use_threads=False)
        tables = (pa.Table.from_batches([batch]) for batch in batches)  # `pa.table` would import pandas.
        for chunk in table_chunks(str(path), tables, chunk_size, rows.start):
            # Parquet's encodings make a part smaller than its rows are in memory, so a chunk counts for its share.
            yield replace(chunk, size=size * chunk.row_count // len(rows))


@contextmanager
def _opened(path: Path, footer: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
    try:
        with (
            open_binary(path) as raw,
            pq.ParquetFile(raw, metadata=footer, buffer_size=1 << 20, pre_buffer=False) as file,
        ):
            yield file
    except (OSError, ValueError, pa.ArrowException) as error:
        raise TuningError(f"can't read {path}: {described(error)}") from error
