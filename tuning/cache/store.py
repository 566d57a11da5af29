"""The examples of a run of cached chunks, numbered from 0 and read back by number."""

import bisect
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from tuning.arrays import Ints
from tuning.cache.chunk_file import CachedChunk
from tuning.cache.columns import ExampleTable
from tuning.cache.folder import read_batch
from tuning.errors import file_errors
from tuning.sources.places import Place, Places
from tuning.transform.examples import Example, Origin
from tuning.transform.index import join_indexes
from tuning.transform.tasks import Task
from tuning.transform.tokens.flat import Tokens


class ExampleStore:
    """Holds the index of its examples in memory, and leaves their tokens in the cache's files.

    With `holds_chunks`, it holds each chunk's batch for as long as it lives, so the file may be deleted meanwhile.
    Without, files are mapped when they are read, so there may be more of them than a process can map.
    """

    def __init__(self, task: Task, *, holds_chunks: bool) -> None:
        self.index = join_indexes([])
        self.files: list[Path] = []
        self._task = task
        self._holds_chunks = holds_chunks
        self._offsets = [0]
        """The number of each file's first example, and then the number of all."""
        self._places: list[Places] = []
        self._tables: list[ExampleTable] = []
        self._owner = object()
        """Keeps this store's mappings apart from an earlier store's, whose files may have been damaged and rebuilt."""

    def extend(self, chunks: Iterable[CachedChunk]) -> None:
        """Add the examples of these chunks after those that the store has."""
        indexes = [self.index]
        for chunk in chunks:
            indexes.append(chunk.index)
            self.files.append(chunk.path)
            self._offsets.append(self._offsets[-1] + len(chunk.index))
            self._places.append(chunk.places)
            if self._holds_chunks:
                self._tables.append(ExampleTable(chunk.batch, self._task))
        self.index = join_indexes(indexes)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> Example[Tokens]:
        file = self._file_of(number)
        return self._table(file).example(number - self._offsets[file], self._places[file])

    def places(self, numbers: Ints) -> list[Place]:
        """The file and line of each of these examples' rows."""
        found = {}
        for number in sorted(numbers.tolist()):  # In this order no chunk has to be read twice.
            file = self._file_of(number)
            row = self._table(file).rows.item(number - self._offsets[file])
            found[number] = Origin(self._places[file], row).place()
        return [found[number] for number in numbers.tolist()]

    def _file_of(self, number: int) -> int:
        return bisect.bisect_right(self._offsets, number) - 1

    def _table(self, file: int) -> ExampleTable:
        if self._holds_chunks:
            return self._tables[file]
        return _open(self.files[file], self._task, self._owner)


# This is well below the number of mappings that Linux allows a process.
@lru_cache(maxsize=16384)
def _open(path: Path, task: Task, owner: object) -> ExampleTable:
    with file_errors(f"read {path}", "If the cache was cleared, start again."):
        return ExampleTable(read_batch(path), task)
