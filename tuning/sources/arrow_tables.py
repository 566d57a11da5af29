"""Chunks of Arrow tables, as Parquet files and `load_dataset` give them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tuning.errors import TuningError, described
from tuning.limits import DEPTH, ROW_BYTES, TOO_DEEP, row_too_large
from tuning.sources.chunk import BadRow, Row, grouped, rows_per_chunk
from tuning.sources.json_text import loads
from tuning.sources.places import CompactPlaces, Place, numbered_rows

ROWS_PER_READ = 1000

# Tables are cut into pieces smaller than a chunk, so that a run of them makes a chunk near the right size.
_PIECES_PER_CHUNK = 4
_FLOAT32 = pa.float32()


@dataclass(frozen=True)
class TableChunk:
    """A chunk whose rows are in Arrow tables."""

    source: str
    """What messages call the file or repository."""
    rows_before: int
    """How many of the source's rows come before this chunk."""
    tables: list[pa.Table]
    size: int

    @property
    def row_count(self) -> int:
        return sum(len(table) for table in self.tables)

    def digest(self) -> str:
        sink = pa.BufferOutputStream()
        for table in self.tables:
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
        return xxhash.xxh3_128_hexdigest(sink.getvalue())

    def rows(self) -> Iterator[tuple[Place, Row | BadRow]]:
        number = self.rows_before
        for table in self.tables:
            for row in _rows_of(table):
                number += 1
                yield Place(self.source, "row", number), row

    def places(self) -> CompactPlaces:
        return numbered_rows(self.source, self.rows_before, self.row_count)


def table_chunks(
    source: str, tables: Iterable[pa.Table], chunk_size: int, rows_before: int = 0
) -> Iterator[TableChunk]:
    """Make chunks by cutting large tables and putting small ones together. Messages call their origin `source`."""
    for pieces, size in grouped(_pieces_of(tables, chunk_size), lambda piece: piece.nbytes, chunk_size):
        chunk = TableChunk(source, rows_before, pieces, size)
        _check_depth(chunk)
        _check_row_sizes(chunk)
        yield chunk
        rows_before += chunk.row_count


def _pieces_of(tables: Iterable[pa.Table], chunk_size: int) -> Iterator[pa.Table]:
    for table in tables:
        step = rows_per_chunk(len(table), _PIECES_PER_CHUNK * table.nbytes, chunk_size)
        for start in range(0, len(table), step):
            yield table.slice(start, step)


def _check_depth(chunk: TableChunk) -> None:
    """Walk down the schema one level at a time, and refuse it if any type is left below the limit."""
    level = list(chunk.tables[0].schema.types)
    for _ in range(DEPTH):
        level = [kind.field(index).type for kind in level for index in range(kind.num_fields)]
    if level:
        raise TuningError(f"{chunk.source}: {TOO_DEEP}.")


def _check_row_sizes(chunk: TableChunk) -> None:
    if chunk.size <= ROW_BYTES:
        return
    number = chunk.rows_before
    for table in chunk.tables:
        for index in range(len(table)):
            number += 1
            if table.slice(index, 1).nbytes > ROW_BYTES:
                raise row_too_large(Place(chunk.source, "row", number))


def _rows_of(table: pa.Table) -> list[Row | BadRow]:
    """Convert a table to rows. If that fails, the table is halved again and again, until the bad rows stand alone."""
    types = {field.name: field.type for field in table.schema}
    try:
        return [{name: _restored(row[name], kind) for name, kind in types.items()} for row in table.to_pylist()]
    except (ValueError, OverflowError, pa.ArrowException) as error:  # One cause is text that isn't UTF-8.
        if len(table) == 1:
            return [BadRow(f"a value can't be read ({described(error)}). Fix or remove the row.", "")]
        half = len(table) // 2
        return _rows_of(table.slice(0, half)) + _rows_of(table.slice(half))


def _restored(value: Any, kind: pa.DataType) -> Any:
    """Undo what Arrow does to a value: mixed types become JSON text, and objects gain other rows' keys as nulls."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return loads(value)
    if kind == _FLOAT32:  # Without this, 0.1 would read as 0.10000000149.
        return float(str(np.float32(value)))
    if pa.types.is_map(kind):
        return {key: _restored(item, kind.item_type) for key, item in value if item is not None}
    if pa.types.is_struct(kind):
        present = [field for field in kind if value[field.name] is not None]
        return {field.name: _restored(value[field.name], field.type) for field in present}
    if isinstance(value, list) and hasattr(kind, "value_type") and not pa.types.is_primitive(kind.value_type):
        return [_restored(item, kind.value_type) for item in value]
    return value
