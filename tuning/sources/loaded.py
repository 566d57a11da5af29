"""Everything that `datasets.load_dataset` reads for us: Parquet, Arrow, repositories and other builders."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from tuning.errors import TuningError, described
from tuning.sources.chunk import CHUNK_BYTES, Place, Row

_ROWS_PER_READ = 1000


@dataclass(frozen=True)
class TableChunk:
    source: str
    rows_before: int
    table: pa.Table

    @property
    def size(self) -> int:
        return int(self.table.nbytes)

    def digest(self) -> str:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.table.schema) as writer:
            writer.write_table(self.table)
        return xxhash.xxh3_128_hexdigest(sink.getvalue())

    def rows(self) -> Iterator[tuple[Place, Row]]:
        for number, row in enumerate(self.table.to_pylist(), self.rows_before + 1):
            decoded = {field.name: _restored(row[field.name], field.type) for field in self.table.schema}
            yield Place(self.source, "row", number), decoded


def is_empty(file: Path) -> bool:
    """Asked first, because datasets fails obscurely on a file with no bytes or, for Parquet, no rows."""
    try:
        return file.stat().st_size == 0 or bool(pq.read_metadata(file).num_rows == 0)
    except (OSError, pa.ArrowException):
        return False


def load(source: str, path: str, *, local: bool, **keywords: Any) -> Iterator[TableChunk]:
    """Read `load_dataset(path, **keywords)`, which messages call `source`."""
    rows_before = 0
    for table in _tables(source, path, local, keywords):
        step = max(1, len(table) * CHUNK_BYTES // max(table.nbytes, 1))
        for start in range(0, len(table), step):
            yield TableChunk(source, rows_before + start, table.slice(start, step))
        rows_before += len(table)


def _tables(source: str, path: str, local: bool, keywords: dict[str, Any]) -> Iterator[pa.Table]:
    # Local files are streamed: the copy that datasets would keep is keyed by path and time, and can be stale.
    try:
        with _unreported(local):
            dataset = datasets.load_dataset(path, **{"streaming": local, **keywords})
        yield from dataset.with_format("arrow").iter(_ROWS_PER_READ)
    except Exception as error:
        what = f"can't read {source}" if local else f"{source} is no local path, and can't be loaded from the Hub"
        raise TuningError(f"{what}: {described(error.__cause__ or error)}") from error


@contextmanager
def _unreported(local: bool) -> Iterator[None]:
    """datasets reports each use of a builder to a server. Reading a local file should need no network."""
    reports = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = reports and not local
    try:
        yield
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = reports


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
