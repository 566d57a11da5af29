"""Prepare one dataset: run its chunks into the cache, and split its examples."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeElapsedColumn

from tuning.cache import Cache
from tuning.errors import TuningError, located
from tuning.examples import Ints
from tuning.handlers.pipeline import Recipe
from tuning.log import SPEAKS
from tuning.order.split import split_examples
from tuning.sources.chunk import Chunk
from tuning.sources.dataset import Source
from tuning.spec.dataset import DataSetConfig
from tuning.store import Store, StoreBuilder
from tuning.summary import announce, describe_losses, summarize


@dataclass(frozen=True)
class Prepared:
    config: DataSetConfig
    store: Store
    index: np.ndarray
    examples: dict[str, Ints]
    """The numbers of the examples in `train` and in `validation`."""
    summary: dict[str, Any]

    @property
    def has_packs(self) -> bool:
        return "seq_lengths" in self.summary["columns"]

    def digest(self, split: str, epochs: list[int]) -> str:
        entries = self.index[self.examples[split]]
        parts = entries["digest"].astype("<u8").tobytes(), entries["rows"].tobytes(), str(epochs).encode()
        return xxhash.xxh3_64_hexdigest(b"".join(parts))


def prepare(config: DataSetConfig, sources: tuple[Source, Source], recipe: Recipe, cache: Cache, seed: int) -> Prepared:
    builder = StoreBuilder(recipe, cache)
    ends = []
    for source in sources:
        for chunk in _with_progress(config.name, source):
            builder.add(chunk)
        ends.append(len(builder))
    store, index = builder.build()
    with located(f"dataset {config.name!r}"):
        if not builder.layout or not ends[0]:
            raise TuningError(f"no row is left to use: {describe_losses(builder) or 'it has none.'}")
        if (sources[1].files or sources[1].repositories) and ends[0] == ends[1]:
            raise TuningError(
                f"no row of its validation data is left to use: {describe_losses(builder) or 'it has none.'}"
            )
        train, held = _split(config, index[: ends[0]], seed)
    examples = {"train": train, "validation": np.concatenate([held, np.arange(*ends)])}
    summary = summarize(builder, builder.layout, index, examples)
    announce(config.name, builder, builder.layout, summary)
    return Prepared(config, store, index, examples, summary)


def _with_progress(name: str, source: Source) -> Iterator[Chunk]:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not (SPEAKS and console.is_terminal)) as progress:
        task = progress.add_task(f"Preparing {name}", total=source.size)
        for chunk in source.chunks():
            yield chunk
            progress.advance(task, chunk.size)


def _split(config: DataSetConfig, index: np.ndarray, seed: int) -> tuple[Ints, Ints]:
    everything = np.arange(len(index))
    if not config.split:
        return everything[: len(index) * config.trains], everything[:0]
    train, held = split_examples(index["group"], index["rows"], config.split, seed)
    if config.split.validation and not len(held):
        raise TuningError(
            f"the split leaves validation empty, given {_sizes(index)}. Raise `validation`, or remove it."
        )
    if config.trains and not len(train):
        raise TuningError(
            f"the split leaves training empty, given {_sizes(index)}. Raise `train`, or lower `validation`."
        )
    return train[: len(train) * config.trains], held


def _sizes(index: np.ndarray) -> str:
    return f"its {index['rows'].sum():,} rows, in {len(np.unique(index['group'])):,} distinct groups"
