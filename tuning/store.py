"""A dataset's examples: its chunks, run through the handlers into the cache, and read back by number."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import xxhash

from tuning.cache import Cache, Make, read_batch
from tuning.errors import file_errors
from tuning.examples import UNTRAINED, Example, ExampleTable, Ints, to_columns
from tuning.handlers.pipeline import Recipe, process
from tuning.handlers.shapes import Layout
from tuning.sources.chunk import Chunk

# What the order needs to know of an example. A row is counted at its first example.
INDEX = np.dtype(
    [("length", "i4"), ("trained", "i4"), ("masked", "u1"), ("rows", "u1"), ("group", "u8"), ("digest", "u8")]
)
# The field that each `sampling_unit` counts.
UNITS = {"rows": "rows", "tokens": "length", "trained_tokens": "trained"}

# How far a process works ahead of a chunk that another has claimed.
_LOOKAHEAD = 32


def index_digest(entries: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(entries["digest"].astype("<u8").tobytes() + entries["rows"].tobytes())


@dataclass(frozen=True)
class Stored:
    """One chunk's examples."""

    path: Path
    batch: pa.RecordBatch
    size: int
    """That of the chunk."""
    is_new: bool

    @cached_property
    def index(self) -> np.ndarray:
        return np.rec.fromarrays([self.batch[name].to_numpy() for name in INDEX.names or ()], dtype=INDEX)

    @cached_property
    def notes(self) -> dict[str, Any]:
        return dict(json.loads(self.batch.schema.metadata[b"notes"]))

    @property
    def layout(self) -> Layout | None:
        return Layout(**self.notes["layout"]) if self.notes["layout"] else None


def joined_index(chunks: Iterable[Stored]) -> np.ndarray:
    return np.concatenate([np.empty(0, INDEX), *(chunk.index for chunk in chunks)])


@dataclass
class Storer:
    """Takes a dataset's chunks. The first that gives a row chooses the layout for the rest."""

    recipe: Recipe
    cache: Cache
    layout: Layout | None = None

    def store(self, chunk: Chunk) -> Stored:
        return self._fetch(*self._job(chunk), chunk.size, False)

    def store_all(self, chunks: Iterable[Chunk]) -> Iterator[Stored]:
        """In order. A chunk that another process has claimed is passed over at first, so that ranks share the work."""
        pending: deque[tuple[Path, Make, int, bool]] = deque()
        for chunk in chunks:
            path, make = self._job(chunk)
            pending.append((path, make, chunk.size, self.cache.offer(path, make)))
            while pending and (len(pending) > _LOOKAHEAD or not self.layout or pending[0][0].exists()):
                yield self._fetch(*pending.popleft())
        yield from (self._fetch(*job) for job in pending)

    def _job(self, chunk: Chunk) -> tuple[Path, Make]:
        key = [chunk.digest(), self.recipe.describe(), self.layout and asdict(self.layout)]
        return self.cache.path(key), partial(_batches, chunk, self.recipe, self.layout)

    def _fetch(self, path: Path, make: Make, size: int, is_new: bool) -> Stored:
        batch, written = self.cache.fetch(path, make)
        stored = Stored(path, batch, size, is_new or written)
        self.layout = self.layout or stored.layout
        return stored


@dataclass(frozen=True)
class Store:
    files: list[Path]
    starts: Ints
    """The number of each file's first example."""
    open: Callable[[Path], ExampleTable]

    @classmethod
    def on_demand(cls, files: list[Path], sizes: Sequence[int]) -> Self:
        """For more files than a process may map."""
        return cls(files, np.cumsum([0, *sizes[:-1]]), _open)

    @classmethod
    def holding(cls, chunks: Sequence[Stored]) -> Self:
        """Its files may be deleted while it is in use, and their memory is given back with it."""
        tables = {chunk.path: ExampleTable(chunk.batch) for chunk in chunks}
        starts = np.cumsum([0, *(len(chunk.index) for chunk in chunks[:-1])])
        return cls([chunk.path for chunk in chunks], starts, tables.__getitem__)

    def __getitem__(self, number: int) -> Example:
        file = int(self.starts.searchsorted(number, "right")) - 1
        return self.open(self.files[file])[number - self.starts[file]]


# Well below the number of mappings that Linux allows a process.
@lru_cache(maxsize=16384)
def _open(path: Path) -> ExampleTable:
    with file_errors(f"read {path}", "If the cache was cleared, start again."):
        return ExampleTable(read_batch(path))


def _batches(chunk: Chunk, recipe: Recipe, layout: Layout | None) -> list[pa.RecordBatch]:
    with recipe.encoder.lock:
        result = process(chunk, recipe, layout)
    examples = [example for row in result.rows for example in row.examples]
    index = np.array([entry for row in result.rows for entry in _entries(*row)], INDEX)
    notes = {
        "layout": result.layout and asdict(result.layout),
        "column_names": result.column_names,
        "counts": result.context.counts,
        "dropped": result.context.dropped,
        "unread": sorted(result.context.unread),
        "stops": sorted(result.context.stops),
    }
    columns = to_columns(examples) | {name: index[name] for name in INDEX.names or ()}
    return [pa.record_batch(columns, metadata={"notes": json.dumps(notes)})]


def _entries(group: int, examples: list[Example]) -> Iterator[tuple[int, ...]]:
    for number, example in enumerate(examples):
        masked = bool((example.labels[1:] == UNTRAINED).any())
        yield len(example), example.trained_tokens, masked, number == 0, group, example.digest()
