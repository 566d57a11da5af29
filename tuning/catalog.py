"""A config's datasets, opened when they are first asked for."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tuning.benchmark import Benchmark
from tuning.cache import Cache
from tuning.cautions import find_cautions
from tuning.engines.checked import wants_fast_engine
from tuning.errors import located
from tuning.executors.choose import choose_executor
from tuning.export.manifest import Export
from tuning.export.swap import FOLDERS
from tuning.handlers.context import Options
from tuning.handlers.encoder import Encoder
from tuning.handlers.pipeline import group_of
from tuning.handlers.recipe import Recipe
from tuning.handlers.steps import Step
from tuning.log import log
from tuning.opened import Opened
from tuning.prepared import Prepared, prepare
from tuning.repeats import RepeatCheck
from tuning.selection import select
from tuning.sources.dataset import Source
from tuning.sources.finding import find_sources
from tuning.spec.config import DataConfig
from tuning.spec.settings import ProcessorConfig
from tuning.store import Storer
from tuning.streaming.bounded import BoundedCache
from tuning.streaming.streamed import Streamed
from tuning.summary import announce_counts

# The column in which an export's examples name their dataset.
_ORIGIN = "dataset"


@dataclass
class Catalog:
    config: DataConfig
    settings: ProcessorConfig
    max_seq_length: int
    encoder: Encoder
    cache: Cache
    steps: list[list[Step]]
    exports: dict[int, Export]
    """By their place in the config."""

    @cached_property
    def opened(self) -> list[Opened]:
        """The datasets in use."""
        if self.max_seq_length > (limit := self.encoder.tokenizer.model_max_length):
            log.warning(f"max_seq_length is above the tokenizer's limit of {limit}")
        # A wrong path in the last dataset shouldn't wait for the first to be tokenized.
        sources = {index: self._sources(index) for index in range(len(self.config.datasets)) if self._is_used(index)}
        repeats = RepeatCheck(self.settings)
        repeats.before(main for main, _ in sources.values())
        bounded = BoundedCache(self.cache, len(sources))
        size = sum(source.size for found in sources.values() for source in found)
        executor, fast = choose_executor(self.settings, size), wants_fast_engine(size)
        with ExitStack() as cleanup:
            cleanup.callback(executor.close)
            storers = {index: Storer(self._recipe(index), self.cache, executor, fast) for index in sources}
            opened = [self._open(index, found, storers[index], bounded) for index, found in sources.items()]
            if self.settings.streaming:  # Its work has only begun.
                cleanup.pop_all()
        if prepared := [dataset for dataset in opened if isinstance(dataset, Prepared)]:
            opened = list(map(_announced, select(prepared, self.settings, self._benchmark)))
        repeats.after(opened)
        return opened

    @cached_property
    def _benchmark(self) -> Benchmark | None:
        with located(self.config.origin.place(["dataprocessor", "decontaminate"])):
            return Benchmark.read(self.settings.decontaminate) if self.settings.decontaminate else None

    @property
    def is_open(self) -> bool:
        return "opened" in vars(self)

    def members(self, split: str) -> list[Opened]:
        """An export on its own is validated as the datasets that went into it, as its config was."""
        members = [dataset for dataset in self.opened if dataset.has(split)]
        match members, len(self.config.datasets), split:
            case [Prepared(exported_epochs=list()) as export], 1, "validation":
                return list(_by_origin(export, list(self.exports[0].manifest.datasets)))
        return members

    def _is_used(self, index: int) -> bool:
        dataset = self.config.datasets[index]
        used = dataset.trains or dataset.holds_out or index in self.exports
        if not used:
            log.info(f"{dataset.name}: left out, since its `sampling` is 0")
        return used

    def _sources(self, index: int) -> tuple[Source, Source]:
        dataset = self.config.datasets[index]
        if export := self.exports.get(index):
            train, validation = (Source(dataset, None, [], export.checked_files(split)) for split in FOLDERS)
            return train, validation
        with located(self.config.origin.path and self.config.origin.place(["datasets", index])):
            return find_sources(dataset, self.settings.streaming)

    def _recipe(self, index: int) -> Recipe:
        dataset, settings = self.config.datasets[index], self.settings
        options = Options(
            system_prompt=dataset.system_prompt,
            train_on=dataset.train_on,
            chat_template_kwargs=settings.chat_template_kwargs | dataset.chat_template_kwargs,
            response_template=dataset.response_template or settings.response_template,
            instruction_template=dataset.instruction_template or settings.instruction_template,
            reads_images=dataset.shape in (None, "vision"),
            allow_image_urls=settings.allow_image_urls,
        )
        return Recipe(
            encoder=self.encoder,
            steps=self.steps[index],
            shape=dataset.shape,
            columns=dataset.columns.names,
            filter=dataset.filter,
            text_field=None if index in self.exports else settings.dataset_text_field,
            shares_markers=not dataset.response_template,
            group_by=_ORIGIN if index in self.exports else dataset.split.group_by if dataset.split else None,
            options=options,
            max_seq_length=self.max_seq_length,
            on_long_row=dataset.on_long_row or settings.on_long_row,
            on_bad_row=dataset.on_bad_row or settings.on_bad_row,
            benchmark=self._benchmark.runs if self._benchmark else None,
        )

    def _open(self, index: int, sources: tuple[Source, Source], storer: Storer, bounded: BoundedCache) -> Opened:
        export = self.exports.get(index)
        if self.settings.streaming:
            return Streamed(sources, storer, bounded, self.settings, self._benchmark)
        prepared = prepare(sources, storer, self.settings.seed)
        return replace(prepared, exported_epochs=export.manifest.epochs) if export else prepared


def _announced(dataset: Prepared) -> Opened:
    announce_counts(dataset.config.name, dataset.tally)
    for caution in find_cautions(dataset.config, dataset.tally):
        log.warning(f"{dataset.config.name}: {caution}")
    return dataset


def _by_origin(export: Prepared, names: list[str]) -> Iterator[Prepared]:
    numbers = export.examples["validation"]
    name_of = {group_of({_ORIGIN: name}, _ORIGIN): name for name in names}
    origins = np.array([name_of.get(group, export.config.name) for group in export.index["group"][numbers].tolist()])
    for name in dict.fromkeys(origins.tolist()):
        config = export.config.model_copy(update={"name": name})
        yield replace(export, config=config, examples={"validation": numbers[origins == name]})
