"""A dataset's examples: its chunks, run through the handlers into the cache, and read back by number."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from tuning.cache import Cache, read_batch
from tuning.examples import UNTRAINED, Example, ExampleTable, Ints, to_columns
from tuning.handlers.pipeline import Recipe, process
from tuning.handlers.shapes import Layout
from tuning.sources.chunk import Chunk

# What the order needs to know of an example. A row is counted at its first example.
INDEX = np.dtype(
    [("length", "i4"), ("trained", "i4"), ("masked", "u1"), ("rows", "u1"), ("group", "u8"), ("digest", "u8")]
)


@dataclass(frozen=True)
class Store:
    """Small enough to hand to a loader's workers."""

    files: list[Path]
    starts: Ints
    """The number of each file's first example."""

    def __getitem__(self, number: int) -> Example:
        file = int(self.starts.searchsorted(number, "right")) - 1
        return _open(self.files[file])[number - self.starts[file]]


# Well below the number of mappings that Linux allows a process.
@lru_cache(maxsize=16384)
def _open(path: Path) -> ExampleTable:
    return ExampleTable(read_batch(path))


@dataclass
class StoreBuilder:
    """Takes a dataset's chunks in order. The first that gives a row chooses the layout for the rest."""

    recipe: Recipe
    cache: Cache
    layout: Layout | None = None
    column_names: dict[str, None] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    stops: set[str] = field(default_factory=set)
    unread: set[str] = field(default_factory=set)
    chunks_processed: int = 0
    files: list[Path] = field(default_factory=list)
    indexes: list[np.ndarray] = field(default_factory=lambda: [np.empty(0, INDEX)])

    def add(self, chunk: Chunk) -> None:
        key = [chunk.digest(), self.recipe.describe(), self.layout and asdict(self.layout)]
        self.files.append(self.cache.file(key, partial(self._process, chunk)))
        batch = read_batch(self.files[-1])
        self.indexes.append(np.rec.fromarrays([batch[name].to_numpy() for name in INDEX.names or ()], dtype=INDEX))
        notes = json.loads(batch.schema.metadata[b"notes"])
        self.layout = notes["layout"] and Layout(**notes["layout"])
        self.column_names |= dict.fromkeys(notes["column_names"])
        self.counts.update(notes["counts"])
        self.dropped.update(notes["dropped"])
        self.stops.update(notes["stops"])
        self.unread.update(notes["unread"])

    @property
    def trained_tokens(self) -> int:
        return sum(int(index["trained"].sum()) for index in self.indexes)

    def __len__(self) -> int:
        return sum(map(len, self.indexes))

    def build(self) -> tuple[Store, np.ndarray]:
        """The store, and its index."""
        return Store(self.files, np.cumsum([len(index) for index in self.indexes[:-1]])), np.concatenate(self.indexes)

    def _process(self, chunk: Chunk) -> Iterable[pa.RecordBatch]:
        result = process(chunk, self.recipe, self.layout)
        self.chunks_processed += 1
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
