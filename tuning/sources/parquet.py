"""Parquet files. A row group, or a run of small ones, is a part."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tuning.errors import TuningError, described
from tuning.files import open_binary
from tuning.limits import ROW_BYTES, row_too_large
from tuning.sources.arrow_tables import ROWS_PER_READ, table_chunks
from tuning.sources.chunk import Chunk, EmptyFile, chunk_bytes, grouped, rows_per_chunk
from tuning.sources.parts import Part

# A row group may hold this many bytes beside its rows.
_OVERHEAD = 1 << 20


def parquet_parts(path: Path) -> list[Part]:
    """Cut a Parquet file into parts, by its footer alone. If it has no rows, this raises EmptyFile."""
    with _opened(path) as file:
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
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
        read = partial(_read_part, path, group_numbers, rows, size, chunk_bytes())
        parts.append(Part(size, read, description=f"parquet {group_numbers} {chunk_bytes()}"))
        rows_before += row_count
    return parts


def _read_part(path: Path, group_numbers: list[int], rows: range, size: int, chunk_size: int) -> Iterator[Chunk]:
    batch_rows = min(ROWS_PER_READ, rows_per_chunk(len(rows), size, chunk_size))
    with _opened(path) as file:
        batches = file.iter_batches(batch_rows, group_numbers, use_threads=False)
        tables = (pa.Table.from_batches([batch]) for batch in batches)  # `pa.table` would import pandas.
        for chunk in table_chunks(str(path), tables, chunk_size, rows.start):
            # Parquet's encodings make a part smaller than its rows are in memory, so a chunk counts for its share.
            yield replace(chunk, size=size * chunk.row_count // len(rows))


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with open_binary(path) as raw, pq.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (OSError, ValueError, pa.ArrowException) as error:
        raise TuningError(f"can't read {path}: {described(error)}") from error
