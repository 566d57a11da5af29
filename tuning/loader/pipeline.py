"""All stages up to the batches, joined together. The report, the export and the trainer work with this."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from tuning import experimental
from tuning.catalog.catalog import Catalog
from tuning.catalog.dataset import TRAIN, VALIDATION, Dataset, Member
from tuning.catalog.summaries import nothing_left
from tuning.errors import TuningError, listed, located, unknown
from tuning.loader.mixing import make_fingerprint, make_mix
from tuning.loader.sequence import ExampleSequence
from tuning.log import log
from tuning.order.deal import Topology
from tuning.transform.examples import IMAGES, PROCESSOR_TEXT

if TYPE_CHECKING:
    from tuning.loader.stateful import Collate


class Pipeline:
    """A catalog's datasets in their order, and the loaders that hand them out."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._sequences: dict[str, ExampleSequence] = {}

    @property
    def datasets(self) -> list[Dataset]:
        """The datasets that the batches are made of."""
        return self.catalog.datasets()

    @property
    def splits(self) -> list[str]:
        """`train`, and `validation` if any dataset has that."""
        if any(dataset.has(VALIDATION) for dataset in self.datasets):
            return [TRAIN, VALIDATION]
        return [TRAIN]

    @property
    def packed(self) -> bool:
        """Whether an example may hold several documents, because we pack them or because rows come packed."""
        return self.catalog.settings.packing or any(dataset.tally.has_packs for dataset in self.datasets)

    @property
    def has_images(self) -> bool:
        """Whether a batch may hold images."""
        if self.catalog.processor is None:
            return False
        if not self.datasets:  # A plug-in gets its collator before anything is read, and may yet come upon images.
            return not self.packed
        return any(dataset.tally.shape == "vision" for dataset in self.datasets)

    @property
    def stop_tokens(self) -> list[str]:
        """The tokens at which the examples teach a model to stop. A stream may show more as it is read."""
        tokens = set(self.catalog.inherited.stop_tokens)
        for dataset in self.datasets:
            tokens |= dataset.tally.counts.stops
        return sorted(tokens)

    @cached_property
    def with_rows(self) -> "Pipeline":
        """The same pipeline, in which each example comes with its whole row. That doubles the cache, so few do."""
        return Pipeline(self.catalog.keeping_rows())

    def sequence(self, split: str) -> ExampleSequence:
        """The examples of `train` or `validation`, in order."""
        if split not in (TRAIN, VALIDATION):
            raise TuningError(unknown("split", split, (TRAIN, VALIDATION)))
        if split not in self._sequences:
            self._sequences[split] = self._make_sequence(split, self.datasets)
        return self._sequences[split]

    def collator(self, **options: Any) -> "Collate":
        """The collator for this data. `options` are those of TRL's."""
        from tuning.loader.collator import choose_collator

        processor = self.catalog.processor if self.has_images else None
        collator: Collate = choose_collator(self.catalog.task, self.catalog.pad_token_id, processor, **options)
        return collator

    def dataloader(
        self,
        split: str,
        topology: Topology,
        get_collate: "Callable[[], Collate]",
        options: dict[str, Any],
        *,
        epochs: int | None,
        num_workers: int,
    ) -> Iterable[Any]:
        """One rank's batches. `options` go to the loader."""
        from tuning.loader.stateful import Loader

        sequence, pad_token_id = self.sequence(split), self.catalog.pad_token_id
        loader: Iterable[Any] = Loader(
            sequence, topology, get_collate, pad_token_id, epochs=epochs, num_workers=num_workers, **options
        )
        return loader

    def _make_sequence(self, split: str, datasets: list[Dataset]) -> ExampleSequence:
        members = [member for dataset in datasets if dataset.has(split) for member in dataset.members(split)]
        if not members:
            raise self._no_examples(split)
        return self._sequence_of(split, members)

    def _sequence_of(self, split: str, members: list[Member]) -> ExampleSequence:
        catalog = self.catalog
        may_be_recut = any(member.as_cut_in_0_1 for member in members)
        mix = make_mix(catalog, split, members)
        drops_copies = split == TRAIN and catalog.settings.deduplicate
        return ExampleSequence(
            mix=mix,
            fingerprint=make_fingerprint(catalog, split, members, mix, self.has_images),
            task=catalog.task,
            columns=self._columns(),
            is_validation=split == VALIDATION,
            is_streamed=split == TRAIN and catalog.settings.streaming,
            deduplicated_against=self._deduplicated_against if drops_copies else None,
            cut_to_match=partial(self._cut_to_match, members) if may_be_recut else None,
        )

    def _cut_to_match(self, members: list[Member], known_digests: list[dict[str, str]]) -> ExampleSequence:
        """The training sequence in which each stream from the Hub is cut as a cursor with these digests knows it."""
        chosen = []
        for member in members:
            if member.digests not in known_digests and member.as_cut_in_0_1:
                earlier = member.as_cut_in_0_1()
                if earlier.digests in known_digests:
                    member = earlier
            chosen.append(member)
        return self._sequence_of(TRAIN, chosen)

    def _deduplicated_against(self, resting: list[str]) -> ExampleSequence:
        """The training sequence without the copies of examples in these datasets, which have lost their weight."""
        key = f"{TRAIN} against {listed(resting)}"
        if key not in self._sequences:
            log.info(
                f"reading {listed(resting)} too, so that `deduplicate` drops the same examples as before the resume"
            )
            with located(f"with `deduplicate`, this resume needs the data of {listed(resting)}"):
                datasets = self.catalog.datasets_deduplicated_against(resting)
            self._sequences[key] = self._make_sequence(TRAIN, datasets)
        return self._sequences[key]

    def _columns(self) -> list[str]:
        columns = self.catalog.task.columns(packed=self.packed)
        if not self.has_images:
            return columns
        if self.packed:
            raise TuningError(
                "examples with images can't be packed: vision models may build their own attention mask and positions, "
                "and the documents of a pack would see each other. Turn `packing` off, and mix in no packed rows."
            )
        return [*columns, IMAGES, PROCESSOR_TEXT]

    def _no_examples(self, split: str) -> TuningError:
        if split == VALIDATION:
            return TuningError(
                "there is no validation data. Give a dataset a `split` with `validation`, or `validation_paths`."
            )
        if emptied := [dataset for dataset in self.datasets if dataset.config.trains]:
            return nothing_left(emptied[0].tally)
        return TuningError(
            "no dataset trains: each has `sampling: 0`, or a `split` with no `train` share. Give one a share."
        )


class PluginPipeline(Pipeline):
    """A pipeline whose batches come from a plug-in loader. It overrides all that differs for one."""

    def __init__(self, catalog: Catalog, default_data: object) -> None:
        """`default_data` is a DataProcessor with the default loader, for the plug-in to build on."""
        super().__init__(catalog)
        self.name = catalog.settings.type
        self._default_data = default_data

    @property
    def datasets(self) -> list[Dataset]:
        """The plug-in may never read the config's datasets, so they count only once it has."""
        return self.catalog.datasets() if self.catalog.is_open else []

    @property
    def splits(self) -> list[str]:
        holds_out = any(dataset.holds_out for dataset in self.catalog.config.datasets)
        if holds_out and experimental.takes(self.name, "split"):
            return [TRAIN, VALIDATION]
        return [TRAIN]

    @cached_property
    def with_rows(self) -> Pipeline:
        raise TuningError(f"the loader {self.name!r} gives only batches, not rows. Remove `type`.")

    def sequence(self, split: str) -> ExampleSequence:
        raise TuningError(f"the loader {self.name!r} gives only batches, not examples. Remove `type`.")

    def dataloader(
        self,
        split: str,
        topology: Topology,
        get_collate: "Callable[[], Collate]",
        options: dict[str, Any],
        *,
        epochs: int | None,
        num_workers: int,
    ) -> Iterable[Any]:
        supplies = {
            "data": self._default_data,
            "config": self.catalog.config,
            "tokenizer": self.catalog.tokenizer,
            "collate_fn": get_collate(),
            "split": split,
            "epochs": epochs,
            "num_workers": num_workers,
            **vars(topology),
        }
        return experimental.build(self.name, supplies, options)
