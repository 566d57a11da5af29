"""Wires the stages together."""

import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tuning.cache import Cache
from tuning.errors import TuningError, located, unknown
from tuning.export.manifest import EXPORTED_SETTINGS, Export
from tuning.handlers.binding import bind_steps
from tuning.handlers.context import Options
from tuning.handlers.encoder import Encoder
from tuning.handlers.pipeline import Recipe
from tuning.log import log
from tuning.order.cursor import Fingerprint
from tuning.order.deal import Topology
from tuning.order.mix import Mix
from tuning.order.windows import ExportedWindows, PreparedWindows, Windows
from tuning.prepared import Prepared, prepare
from tuning.sequence import ExampleSequence, Gatherer
from tuning.sources.dataset import Source, find_sources
from tuning.spec.config import DataConfig, ProcessorConfig

if TYPE_CHECKING:
    from datasets import Dataset
    from transformers import PreTrainedTokenizerFast

    from tuning.collator import Collator
    from tuning.loader import Collate, Loader

DEFAULT_MAX_SEQ_LENGTH = 4096

_NO_DATA = {
    "train": "no dataset trains: each has `sampling: 0`, or a `split` with no `train` share. Give one a share.",
    "validation": "there is no validation data. Give a dataset a `split` with `validation`, or `validation_paths`.",
}


class DataProcessor:
    """A config's data, for one tokenizer. It reads no data until some is asked for."""

    def __init__(self, config: DataConfig, tokenizer: "PreTrainedTokenizerFast") -> None:
        self.config = config
        self._steps = [bind_steps(config, index) for index in range(len(config.datasets))]
        self._exports = {i: export for i, entry in enumerate(config.datasets) if (export := Export.named_by(entry))}
        self.settings = self._settings()
        self.tokenizer = _adjusted(tokenizer, self._chat_template(), self.settings.eos_token)
        """The tokenizer to save with the model: the given one, with the chat template and the EOS in use."""
        self.encoder = Encoder(self.tokenizer, self.settings.chat_template_date, self._template_origin())
        for export in self._exports.values():
            export.check_settings(self.settings, self.encoder.vocabulary_digest)
        if self.settings.eos_token not in (None, self.tokenizer.eos_token):
            raise TuningError(f"eos_token {self.settings.eos_token!r} is no token of the tokenizer. Name one that is.")
        self.max_seq_length = self.settings.max_seq_length or min(DEFAULT_MAX_SEQ_LENGTH, tokenizer.model_max_length)
        self._cache = Cache.at(self.settings.cache_dir)
        self._sequences: dict[str, ExampleSequence] = {}

    def dataset(self, split: str = "train") -> "Dataset":
        """The first epoch, in order."""
        from datasets import Dataset

        sequence = self.sequence(split)
        key = [sequence.fingerprint.model_dump(), self.packed]
        return Dataset.from_file(str(self._cache.file(key, lambda: sequence.next_epoch(sequence.mix.start()))))

    @cached_property
    def collator(self) -> "Collator":
        from tuning.collator import Collator

        return Collator(self._pad_token_id)

    def dataloader(
        self,
        batch_size: int,
        split: str = "train",
        rank: int | None = None,
        world_size: int | None = None,
        num_workers: int = 0,
        epochs: int | None = 1,
        *,
        collate_fn: "Collate | None" = None,
        **options: Any,
    ) -> "Loader":
        """This rank's batches. With `epochs=None` they never end. `options` go to the StatefulDataLoader."""
        from tuning.loader import Loader

        topology = Topology(batch_size, *_rank_and_world_size(rank, world_size))
        options |= {"epochs": epochs, "rewinds": split != "train", "num_workers": num_workers}
        return Loader(self.sequence(split), topology, collate_fn or self.collator, self._pad_token_id, **options)

    @property
    def splits(self) -> list[str]:
        """`train`, and `validation` if there is any."""
        return ["train", *["validation"] * bool(self._members("validation"))]

    @cached_property
    def prepared(self) -> dict[int, Prepared]:
        """The datasets in use, by their place in the config."""
        if self.max_seq_length > self.tokenizer.model_max_length:
            log.warning(f"max_seq_length is above the tokenizer's limit of {self.tokenizer.model_max_length}")
        # A wrong path in the last dataset shouldn't wait for the first to be tokenized.
        sources = {index: self._sources(index) for index in range(len(self.config.datasets)) if self._is_used(index)}
        return {
            index: prepare(self.config.datasets[index], found, self._recipe(index), self._cache, self.settings.seed)
            for index, found in sources.items()
        }

    def sequence(self, split: str) -> ExampleSequence:
        if split not in _NO_DATA:
            raise TuningError(unknown("split", split, _NO_DATA))
        if split not in self._sequences:
            self._sequences[split] = self._sequence(split)
        return self._sequences[split]

    @property
    def packed(self) -> bool:
        return self.settings.packing or any(dataset.has_packs for dataset in self.prepared.values())

    @property
    def stop_tokens(self) -> list[str]:
        """Those at which the examples teach a model to stop."""
        exported = [export.manifest.stop_tokens for export in self._exports.values()]
        return sorted(set().union(*exported, *(dataset.summary["stop_tokens"] for dataset in self.prepared.values())))

    def _settings(self) -> ProcessorConfig:
        """Those of the config, over those that an export brings."""
        manifests = [export.manifest for export in self._exports.values()]
        exported = manifests[0].model_dump(include=EXPORTED_SETTINGS) if manifests else {}
        given = self.config.dataprocessor.model_dump(exclude_unset=True, exclude_none=True)
        return ProcessorConfig.model_validate(exported | given)

    def _chat_template(self) -> str | dict[str, str] | None:
        exported = (export.manifest.chat_template for export in self._exports.values())
        return self.settings.read_chat_template() or next(exported, None)

    def _template_origin(self) -> str:
        own = "`chat_template`" if self.settings.chat_template else self.settings.chat_template_path
        return own or getattr(self.tokenizer, "name_or_path", "")

    @property
    def _pad_token_id(self) -> int:
        """Padding is masked by position, so any id will do."""
        ids = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
        return int(next(id_ for id_ in ids if id_ is not None))

    def _is_used(self, index: int) -> bool:
        dataset = self.config.datasets[index]
        own_validation = dataset.validation_paths or dataset.validation_split_name or index in self._exports
        used = bool(dataset.trains or own_validation or (dataset.split and dataset.split.validation))
        if not used:
            log.info(f"{dataset.name}: left out, since its `sampling` is 0")
        return used

    def _sources(self, index: int) -> tuple[Source, Source]:
        dataset = self.config.datasets[index]
        if export := self._exports.get(index):
            train, validation = (Source(dataset, None, [], export.checked_files(split)) for split in _NO_DATA)
            return train, validation
        with located(self.config.origin.path and self.config.origin.place(["datasets", index])):
            return find_sources(dataset)

    def _recipe(self, index: int) -> Recipe:
        dataset = self.config.datasets[index]
        options = Options(
            **dataset.model_dump(include={"system_prompt", "train_on", "response_template", "instruction_template"}),
            chat_template_kwargs=self.settings.chat_template_kwargs | dataset.chat_template_kwargs,
        )
        return Recipe(
            self.encoder,
            self._steps[index],
            dataset.shape,
            dataset.columns.model_dump(exclude_none=True),
            dataset.split.group_by if dataset.split else None,
            options,
            self.max_seq_length,
            dataset.on_long_row or self.settings.on_long_row,
        )

    def _members(self, split: str) -> dict[int, Prepared]:
        return {index: dataset for index, dataset in self.prepared.items() if len(dataset.examples[split])}

    def _sequence(self, split: str) -> ExampleSequence:
        members, settings = self._members(split), self.settings
        if not members:
            raise TuningError(_NO_DATA[split])
        weights = [weight for dataset in members.values() if split == "train" and (weight := dataset.config.sampling)]
        mix = Mix(
            [self._windows(index, split, place) for place, index in enumerate(members)],
            weights or None,
            first_exhausted=settings.sampling_stopping_strategy == "first_exhausted",
            in_turn=split != "train" or not settings.shuffle,
        )
        ordering = settings.model_dump(include={"seed", "shuffle", "packing", "sampling_stopping_strategy"})
        fingerprint = Fingerprint(
            settings={
                "split": split,
                **ordering,
                "max_seq_length": self.max_seq_length,
                "sampling": weights and mix.weights,
            },
            datasets=[(dataset.config.name, self._digest(index, split)) for index, dataset in members.items()],
        )
        gatherer = Gatherer([dataset.store for dataset in members.values()], self.packed)
        return ExampleSequence([dataset.config.name for dataset in members.values()], mix, gatherer, fingerprint)

    def _digest(self, index: int, split: str) -> str:
        """An export's examples come in another order than the same files would, read as rows."""
        export = self._exports.get(index)
        return self.prepared[index].digest(split, export.manifest.epochs if export else [])

    def _windows(self, index: int, split: str, place: int) -> Windows:
        """The shuffle is seeded by the dataset's `place` in the mix, so that renaming a file changes no order."""
        dataset, export = self.prepared[index], self._exports.get(index)
        key = (self.settings.seed, place) if self.settings.shuffle and split == "train" else None
        if export and split == "train":
            return ExportedWindows(dataset.config.name, export.manifest.epochs, key)
        numbers = dataset.examples[split]
        lengths, rows = dataset.index["length"][numbers], dataset.index["rows"][numbers]
        pack_length = self.max_seq_length if self.settings.packing and not export else None
        return PreparedWindows(numbers, lengths, rows, pack_length, key)


def _adjusted(tokenizer: "PreTrainedTokenizerFast", template: Any, eos_token: str | None) -> "PreTrainedTokenizerFast":
    """A copy, so that the caller's tokenizer stays as it is."""
    if template is None and eos_token is None:
        return tokenizer
    changed = copy.deepcopy(tokenizer)
    changed.chat_template = template or tokenizer.chat_template
    if eos_token in tokenizer.get_vocab():
        changed.eos_token = eos_token
    return changed


def _rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    import torch.distributed as dist

    in_group = dist.is_available() and dist.is_initialized()
    own_rank, own_size = (dist.get_rank(), dist.get_world_size()) if in_group else (0, 1)
    return own_rank if rank is None else rank, own_size if world_size is None else world_size
