"""Wires the stages together."""

import copy
import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tuning import experimental
from tuning.adjusting import adjusted
from tuning.cache import Cache
from tuning.catalog import Catalog
from tuning.errors import TuningError, located, unknown
from tuning.examples import IMAGES, PROCESSOR_TEXT
from tuning.export.manifest import EXPORTED_SETTINGS, Export
from tuning.handlers.binding import bind_steps
from tuning.handlers.encoder import Encoder
from tuning.opened import Opened
from tuning.order.deal import Topology
from tuning.report.plan import make_report, with_steps
from tuning.sequence import ExampleSequence, Mixer
from tuning.spec.config import DataConfig
from tuning.spec.settings import ProcessorConfig
from tuning.summary import nothing_left

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset
    from transformers import PreTrainedTokenizerFast, ProcessorMixin

    from tuning.loader import Collate

DEFAULT_MAX_SEQ_LENGTH = 4096

_NO_DATA = {
    "train": "no dataset trains: each has `sampling: 0`, or a `split` with no `train` share. Give one a share.",
    "validation": "there is no validation data. Give a dataset a `split` with `validation`, or `validation_paths`.",
}


class DataProcessor:
    """A config's data, for one tokenizer or vision processor. It reads no data until some is asked for."""

    def __init__(self, config: DataConfig, tokenizer: "PreTrainedTokenizerFast | ProcessorMixin") -> None:
        self.config = config
        experimental.check_type(config.dataprocessor.type)
        steps = [bind_steps(config, index) for index in range(len(config.datasets))]
        self._exports = {i: export for i, entry in enumerate(config.datasets) if (export := Export.named_by(entry))}
        self.settings = self._settings()
        self.tokenizer, self._processor = adjusted(tokenizer, self._chat_template(), self.settings)
        # A stream tokenizes during training, when others may be using the tokenizer or changing its settings.
        given = self.tokenizer, self._processor
        own = copy.deepcopy(given) if self.settings.streaming else given
        self.encoder = Encoder(*own, self.settings.chat_template_date, self._template_origin())
        for export in self._exports.values():
            export.check_settings(self.settings, self.encoder.vocabulary_digest)
        if self.settings.eos_token not in (None, self.tokenizer.eos_token):
            raise TuningError(f"eos_token {self.settings.eos_token!r} is no token of the tokenizer. Name one that is.")
        self.max_seq_length = self.settings.max_seq_length or min(
            DEFAULT_MAX_SEQ_LENGTH, self.tokenizer.model_max_length
        )
        self._cache = Cache.at(self.settings.cache_dir)
        self._catalog = Catalog(
            config, self.settings, self.max_seq_length, self.encoder, self._cache, steps, self._exports
        )
        self._sequences: dict[str, ExampleSequence] = {}

    def dataset(self, split: str = "train") -> "Dataset | IterableDataset":
        """The first epoch, in order."""
        from datasets import Dataset, Features, IterableDataset

        sequence = self.sequence(split)
        if self.settings.streaming:
            features = Features.from_arrow_schema(sequence.schema)
            again = {
                "config": self.config.overridden({"type": self.settings.type}, {}),
                "tokenizer": self.encoder.expander.processor if self.encoder.expander else self.encoder.tokenizer,
                "split": split,
            }
            return IterableDataset.from_generator(_first_epoch, features, again)
        path = self._cache.path([sequence.fingerprint.model_dump(), sequence.columns])
        self._cache.fetch(path, lambda: sequence.next_epoch(sequence.mix.start()))
        return Dataset.from_file(str(path))

    def report(self, batch_size: int | None = None) -> dict[str, Any]:
        """What training would see, as `inspect --json` prints it. With a global `batch_size`, also in steps."""
        return with_steps(make_report(self), batch_size)

    @cached_property
    def collator(self) -> "Collate":
        from tuning.collator import Collator, VisionCollator

        text = Collator(self.pad_token_id)
        return VisionCollator(text, self._processor) if self.has_images else text

    @property
    def processing_class(self) -> "PreTrainedTokenizerFast | ProcessorMixin":
        """What to save with the model: the given one, with the chat template, special tokens and settings in use."""
        return self._processor or self.tokenizer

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
    ) -> Iterable[Any]:
        """This rank's batches. With `epochs=None` they never end. `options` go to the StatefulDataLoader."""
        from tuning.loader import Loader

        topology = Topology(batch_size, *_rank_and_world_size(rank, world_size))
        shared = {"epochs": epochs, "num_workers": num_workers}

        def get_collate() -> "Collate":
            return collate_fn or self.collator

        if not self.is_plugged:
            return Loader(self.sequence(split), topology, get_collate, self.pad_token_id, **shared, **options)
        own = {
            "data": self._unplugged(),
            "config": self.config,
            "tokenizer": self.tokenizer,
            "collate_fn": get_collate(),
        }
        return experimental.build(self.settings.type, {**own, "split": split, **vars(topology), **shared}, options)

    @property
    def is_plugged(self) -> bool:
        """Whether its batches come from a plug-in loader."""
        return self.settings.type != experimental.DEFAULT

    @property
    def splits(self) -> list[str]:
        """`train`, and `validation` if there is any."""
        if self.is_plugged:
            held = experimental.takes(self.settings.type, "split") and any(
                one.holds_out for one in self.config.datasets
            )
        else:
            held = bool(self._catalog.members("validation"))
        return ["train", *["validation"] * held]

    @property
    def opened(self) -> list[Opened]:
        """The datasets in use. A plug-in loader may never read them."""
        return [] if self.is_plugged and not self._catalog.is_open else self._catalog.opened

    def sequence(self, split: str) -> ExampleSequence:
        if self.is_plugged:
            raise TuningError(f"the loader {self.settings.type!r} gives only batches, not examples. Remove `type`.")
        if split not in _NO_DATA:
            raise TuningError(unknown("split", split, _NO_DATA))
        if split not in self._sequences:
            if not (members := self._catalog.members(split)):
                for emptied in (one for one in self.opened if split == "train" and one.config.trains):
                    with located(f"dataset {emptied.config.name!r}"):
                        raise nothing_left(emptied.tally)
                raise TuningError(_NO_DATA[split])
            self._sequences[split] = self._mixer.sequence(split, members)
        return self._sequences[split]

    @property
    def packed(self) -> bool:
        return self.settings.packing or any(dataset.tally.has_packs for dataset in self.opened)

    @property
    def has_images(self) -> bool:
        return bool(self._processor) and any(dataset.tally.shape == "vision" for dataset in self.opened)

    @property
    def stop_tokens(self) -> list[str]:
        """Those at which the examples teach a model to stop."""
        exported = [export.manifest.stop_tokens for export in self._exports.values()]
        return sorted(set().union(*exported, *(dataset.tally.stops for dataset in self.opened)))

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
    def pad_token_id(self) -> int:
        """Padding is masked by position, so any id will do."""
        ids = (self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
        return int(next(id_ for id_ in ids if id_ is not None))

    @cached_property
    def _mixer(self) -> Mixer:
        settings = self.settings.model_copy(update={"max_seq_length": self.max_seq_length})
        encoding = {
            "tokenizer": self.encoder.vocabulary_digest,
            "chat template": self.encoder.template_digest,
            "eos_token": str(self.encoder.special_tokens.get("eos_token")),
        }
        if self.has_images and self.settings.image_processor_kwargs:
            encoding["image processor"] = json.dumps(self.settings.image_processor_kwargs, sort_keys=True)
        if self.packed and self.has_images:
            raise TuningError(
                "examples with images can't be packed: vision models may build their own attention mask and positions, "
                "and the documents of a pack would see each other. Turn `packing` off, and mix in no packed rows."
            )
        columns = ["input_ids", "labels", *["seq_lengths"] * self.packed, *[IMAGES, PROCESSOR_TEXT] * self.has_images]
        return Mixer(settings, encoding, [dataset.name for dataset in self.config.datasets], columns)

    def _unplugged(self) -> "DataProcessor":
        """For a plug-in loader that builds on ours."""
        twin = copy.copy(self)
        twin.settings = self.settings.model_copy(update={"type": experimental.DEFAULT})
        return twin


def _first_epoch(config: DataConfig, tokenizer: "PreTrainedTokenizerFast", split: str) -> Iterator[dict[str, Any]]:
    """From a processor of its own, since it may run in another process, which a stream's threads can't follow to."""
    sequence = DataProcessor(config, tokenizer).sequence(split)
    for batch in sequence.next_epoch(sequence.mix.start()):
        yield from batch.to_pylist()


def _rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    import torch.distributed as dist

    in_group = dist.is_available() and dist.is_initialized()
    own_rank, own_size = (dist.get_rank(), dist.get_world_size()) if in_group else (0, 1)
    return own_rank if rank is None else rank, own_size if world_size is None else world_size
