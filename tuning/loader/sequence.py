"""One side of the split as the loader, the export and `dataset()` all see it: an order, and the examples behind it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import pyarrow as pa

from tuning.cache.gathering import BatchFormat, BatchPlan
from tuning.catalog.manifest import DATASET_COLUMN
from tuning.loader.planning import BatchPlanner
from tuning.order.cursor import Cursor
from tuning.order.fingerprint import Fingerprint
from tuning.order.mix import Draw, Mix
from tuning.order.policies import ByPasses
from tuning.order.position import Position
from tuning.transform.examples import Example
from tuning.transform.tasks import Task
from tuning.transform.tokens.flat import Tokens

# An Arrow batch ends with the draw that takes it past this many tokens. Images count by their bytes.
_TOKENS_PER_BATCH = 1 << 20


def examples_of(draw: Draw) -> list[Example[Tokens]]:
    """Read a draw's examples from the cache. There are several if it is a pack."""
    return [draw.window.store[number] for number in draw.numbers.tolist()]


@dataclass(frozen=True)
class ExampleSequence:
    """The endless run of one side's examples, with what it takes to hand them out and to resume among them."""

    mix: Mix
    fingerprint: Fingerprint
    task: Task
    columns: list[str]
    """The columns that each example is handed out with."""
    is_validation: bool
    is_streamed: bool
    deduplicated_against: "Callable[[list[str]], ExampleSequence] | None" = None
    """Makes the sequence again, without the copies of examples in these idle datasets. It needs `deduplicate`."""
    cut_to_match: "Callable[[list[dict[str, str]]], ExampleSequence] | None" = None
    """Makes the sequence again, with its streams from the Hub cut as they were for datasets with these digests."""

    @property
    def names(self) -> list[str]:
        """The name of each dataset in the mix."""
        return [dataset.name for dataset in self.fingerprint.datasets]

    @property
    def schema(self) -> pa.Schema:
        """The schema of the batches that `next_epoch` gives."""
        return BatchPlanner(self._batch_format).plan().gather().schema

    def continuing(self, cursor: Cursor) -> "ExampleSequence":
        """The sequence in which a cursor's run goes on, which is nearly always this one.

        A dataset with `sampling: 0` isn't read, so `deduplicate` keeps the copies of its examples in other datasets.
        If the run began while it had a weight, those copies were dropped, and they must stay so.

        A stream from the Hub goes on in the parts that its run began with, which may be those of an earlier release.
        """
        known = cursor.known_datasets
        known_digests = [dataset.digests for dataset in known]
        if all(dataset.digests in known_digests for dataset in self.fingerprint.datasets):
            return self
        if self.cut_to_match:
            return self.cut_to_match(known_digests)
        resting = [dataset.name for dataset in known if dataset.name in self.fingerprint.idle]
        if self.deduplicated_against and resting:
            return self.deduplicated_against(resting)
        return self

    def by_dataset(self) -> dict[str, "ExampleSequence"]:
        """A sequence for each dataset on its own, by name."""
        sequences = {}
        for dataset, draws in zip(self.fingerprint.datasets, self.mix.datasets, strict=True):
            mix = Mix([draws], ByPasses([1], [draws.windows.cost]))
            fingerprint = self.fingerprint.model_copy(update={"datasets": [dataset]})
            sequences[dataset.name] = replace(self, mix=mix, fingerprint=fingerprint)
        return sequences

    def next_epoch(self, position: Position) -> Iterator[pa.RecordBatch]:
        """The draws from `position`, which moves with them, to the end of its epoch: one row for each."""
        return (plan.gather() for plan in self.plan_epoch(position))

    def plan_epoch(self, position: Position) -> Iterator[BatchPlan]:
        """The plans for the batches that `next_epoch` gives. Making them reads no token."""
        planner = BatchPlanner(self._batch_format)
        epoch = position.epoch
        while position.epoch == epoch:
            if planner.size >= _TOKENS_PER_BATCH:
                yield planner.plan()
                planner = BatchPlanner(self._batch_format)
            planner.add(self.mix.run(position, planner.tokens_wanted(_TOKENS_PER_BATCH)))
        yield planner.plan()

    @property
    def _batch_format(self) -> BatchFormat:
        return BatchFormat(self.task.name, self.columns, DATASET_COLUMN, self.names)
