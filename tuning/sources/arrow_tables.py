"""Chunks of Arrow tables, as Parquet files and `load_dataset` give them."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import xxhash

from tuning.sources.chunk import Place, Row, grouped, rows_per_chunk

ROWS_PER_READ = 1000


@dataclass(frozen=True)
class TableChunk:
    source: str
    rows_before: int
    tables: list[pa.Table]
    size: int

    def digest(self) -> str:
        sink = pa.BufferOutputStream()
        for table in self.tables:
            with pa.ipc.new_stream(sink, table.schema) as writer:
                writer.write_table(table)
        return xxhash.xxh3_128_hexdigest(sink.getvalue())

    def rows(self) -> Iterator[tuple[Place, Row]]:
        rows = ((row, table.schema) for table in self.tables for row in table.to_pylist())
        for number, (row, schema) in enumerate(rows, self.rows_before + 1):
            yield Place(self.source, "row", number), {f.name: _restored(row[f.name], f.type) for f in schema}


def table_chunks(source: str, tables: Iterable[pa.Table], rows_before: int = 0) -> Iterator[TableChunk]:
    """Large tables are cut, and small ones put together. Messages call them `source`."""
    for group, size in grouped((piece for table in tables for piece in _cut(table)), lambda piece: piece.nbytes):
        yield TableChunk(source, rows_before, group, size)
        rows_before += sum(map(len, group))


def _cut(table: pa.Table) -> Iterator[pa.Table]:
    """Into quarters of a chunk, so that a run of them makes one that is near its size."""
    step = rows_per_chunk(len(table), 4 * table.nbytes)
    return (table.slice(start, step) for start in range(0, len(table), step))


def _restored(value: Any, kind: pa.DataType) -> Any:
    """In Arrow, values of mixed types become JSON text, and objects gain other rows' keys as nulls. Undo both."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        present = [field for field in kind if value[field.name] is not None]
        return {field.name: _restored(value[field.name], field.type) for field in present}
    if isinstance(value, list) and hasattr(kind, "value_type") and not pa.types.is_primitive(kind.value_type):
        return [_restored(item, kind.value_type) for item in value]
    return value
