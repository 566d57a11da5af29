"""Everything that `datasets.load_dataset` reads for us: repositories, Arrow files and other builders."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import datasets

from tuning.errors import TuningError, described
from tuning.sources.arrow_tables import ROWS_PER_READ, table_chunks
from tuning.sources.chunk import Chunk, Part

# What a file of a Hub dataset counts for, when it is streamed and its card gives no sizes.
_USUAL_SHARD_BYTES = 256 << 20


@dataclass(frozen=True)
class Load:
    """`load_dataset(path, **keywords)`, which messages call `source`."""

    source: str
    path: str
    keywords: dict[str, Any]
    local: bool

    def parts(self) -> list[Part]:
        """One for each of its files, unless it was downloaded."""
        dataset = self._dataset
        if isinstance(dataset, datasets.Dataset):
            return [Part(dataset.data.nbytes, self.chunks)]
        count = dataset.num_shards
        size = self._size() // count or _USUAL_SHARD_BYTES
        return [Part(size, partial(self._shard_chunks, number, count)) for number in range(count)]

    def has_split(self) -> bool:
        keywords = {name: value for name, value in self.keywords.items() if name not in ("split", "streaming")}
        with self._explained(), _unreported(True):
            return self.keywords["split"] in (
                datasets.load_dataset_builder(self.path, **keywords).config.data_files or ()
            )

    def chunks(self) -> Iterator[Chunk]:
        return self._chunks(self.source, self._dataset)

    def _shard_chunks(self, number: int, count: int) -> Iterator[Chunk]:
        source = f"{self.source}, file {number + 1} of {count}" if count > 1 else self.source
        return self._chunks(source, self._dataset.shard(count, number))

    def _chunks(self, source: str, dataset: Any) -> Iterator[Chunk]:
        with self._explained():
            yield from table_chunks(source, dataset.with_format("arrow").iter(ROWS_PER_READ))

    def _size(self) -> int:
        split = (self._dataset.info.splits or {}).get(str(self._dataset.split))
        files = Path(self.path).rglob("*") if self.local else ()
        return int((split and split.num_bytes) or sum(file.stat().st_size for file in files if file.is_file()))

    @cached_property
    def _dataset(self) -> Any:
        with self._explained(), _unreported(self.local):
            return datasets.load_dataset(self.path, **self.keywords)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            hub = f"{self.source} is no local path, and can't be loaded from the Hub"
            what = f"can't read {self.source}" if self.local else hub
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
