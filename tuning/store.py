"""A dataset's examples: its chunks, run through the handlers into the cache, and read back by number."""

import bisect
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Self

from tuning.cache import Cache, read_batch
from tuning.engines.checked import fast_engine_version
from tuning.errors import file_errors
from tuning.examples import Example, ExampleTable, Ints
from tuning.executors.job import Executor, Job, Pending
from tuning.handlers.recipe import Recipe
from tuning.handlers.shapes import Layout
from tuning.images.files import current_digest, location
from tuning.log import log
from tuning.sources.chunk import Chunk
from tuning.sources.places import Place, Places
from tuning.stored import Stored

# How far a process works ahead of a chunk that another has claimed, beyond the chunks that its own workers hold.
_LOOKAHEAD = 32
# A chunk that a long row has made this large is not held beside others.
_LARGE_BYTES = 16 << 20
_READERS = 8


@dataclass
class Storer:
    """Takes a dataset's chunks. The first that gives a row chooses the layout for the rest."""

    recipe: Recipe
    cache: Cache
    executor: Executor
    wants_fast: bool
    layout: Layout | None = None
    mismatches: list[str] = field(default_factory=list)
    """Texts on which the fast engine was wrong. A copy of a storer shares the list."""

    @property
    def fast(self) -> bool:
        """Whether the fast engine may be used. After a mismatch it is off, and its files go unused."""
        return self.wants_fast and not self.mismatches

    def store(self, chunk: Chunk) -> Stored:
        return next(self.store_all([chunk]))

    def store_all(self, chunks: Iterable[Chunk]) -> Iterator[Stored]:
        """In order. A chunk that another process has claimed is passed over at first, so that ranks share the work."""
        waiting: deque[tuple[Job, Pending | None]] = deque()
        for job in map(self._job, chunks):
            waiting.append((job, None if job.path.exists() else self.executor.submit(self.recipe, job)))
            limit = _LOOKAHEAD + self.executor.in_flight if self.layout and job.chunk.size < _LARGE_BYTES else 0
            while waiting and (len(waiting) > limit or waiting[0][0].path.exists()):
                yield self._fetch(*waiting.popleft())
        while waiting:
            yield self._fetch(*waiting.popleft())

    @cached_property
    def _description(self) -> object:
        return self.recipe.describe()

    def _job(self, chunk: Chunk) -> Job:
        key = [
            chunk.digest(),
            self._description,
            self.layout and asdict(self.layout),
            self.fast and fast_engine_version(),
        ]
        return Job(chunk, self.layout, self.fast, self.cache, self.cache.path(key))

    def _fetch(self, job: Job, pending: Pending | None) -> Stored:
        """Whatever the executor failed at is done here, where an error in a row is raised as it is."""
        outcome = pending() if pending else None
        batch, written = self.cache.fetch(job.path, partial(job.batches, self.recipe))
        if written and outcome:
            self.executor.note_redone(outcome)
        stored = Stored.of(job.chunk, job.path, batch, written or bool(outcome and outcome.written))
        if not stored.is_new and (changed := _changed_images(stored)):
            return self._fetch(replace(job, path=self.cache.path([job.path.name, changed])), None)
        self.layout = self.layout or stored.layout
        if self.fast and (text := stored.usage.mismatch):
            self.mismatches.append(text)
            log.warning(f"fastokens differs from the tokenizer on {text}, so the Hugging Face tokenizer takes over")
        return stored


def _changed_images(stored: Stored) -> list[str]:
    """The places, or else the digests, of the image files that its rows name, unless all are as they were.

    Only the handlers can tell which files those are, so they are no part of a chunk's first key.
    """
    if not (named := stored.notes["image_files"]):
        return []
    places = stored.places()
    paths = [location(name, places[row].file) for row, name, _, _ in named]
    if paths != [path for _, _, path, _ in named]:
        return paths
    with ThreadPoolExecutor(_READERS) as threads:
        digests = list(threads.map(current_digest, paths))
    return digests if digests != [digest for *_, digest in named] else []


@dataclass(frozen=True)
class Store:
    files: list[Path]
    starts: list[int]
    """The number of each file's first example."""
    open: Callable[[Path], ExampleTable]
    origins: list[Places]
    """Of each file's rows."""

    @classmethod
    def on_demand(cls, files: list[Path], sizes: Sequence[int], origins: list[Places]) -> Self:
        """For more files than a process may map."""
        return cls(files, [0, *itertools.accumulate(sizes[:-1])], _open, origins)

    @classmethod
    def holding(cls, chunks: Sequence[Stored]) -> Self:
        """Its files may be deleted while it is in use, and their memory is given back with it."""
        tables = {chunk.path: ExampleTable(chunk.batch) for chunk in chunks}
        starts = [0, *itertools.accumulate(len(chunk.index) for chunk in chunks[:-1])]
        return cls([chunk.path for chunk in chunks], starts, tables.__getitem__, [chunk.places for chunk in chunks])

    def places(self, numbers: Ints) -> list[Place]:
        """Those of the examples' rows. A chunk may have to be read again for it, but only once."""
        found = {}
        for file, within in itertools.groupby(sorted(numbers.tolist()), self._file_of):
            places, rows = self.origins[file](), self.open(self.files[file]).rows
            found.update({number: places[rows[number - self.starts[file]]] for number in within})
        return [found[number] for number in numbers.tolist()]

    def _file_of(self, number: int) -> int:
        return bisect.bisect_right(self.starts, number) - 1

    def __getitem__(self, number: int) -> Example:
        file = self._file_of(number)
        return self.open(self.files[file])[number - self.starts[file]]


# Well below the number of mappings that Linux allows a process.
@lru_cache(maxsize=16384)
def _open(path: Path) -> ExampleTable:
    with file_errors(f"read {path}", "If the cache was cleared, start again."):
        return ExampleTable(read_batch(path))
