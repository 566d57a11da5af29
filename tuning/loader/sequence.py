"""One side of the split as the loader, the export and `dataset()` all see it: an order, and the examples behind it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from tuning.cache.gathering import BatchFormat, BatchPlan
from tuning.catalog.manifest import DATASET_COLUMN
from tuning.loader.planning import BatchPlanner
from tuning.order.cursor import Cursor
from tuning.order.fingerprint import Fingerprint
from tuning.order.mix import Draw, Mix
from tuning.order.policies import ByPasses
from tuning.order.position import Position
from tuning.order.resume import Resume
from tuning.transform.examples import Example
from tuning.transform.tasks import Task
from tuning.transform.tokens.flat import Tokens

# An Arrow batch ends with the draw that takes it past this many tokens. Images count by their bytes.
_TOKENS_PER_BATCH = 1 << 20


def examples_of(draw: Draw) -> list[Example[Tokens]]:
    """Read a draw's examples from the cache. There are several if it is a pack."""
    return [draw.window.store[number] for number in draw.numbers.tolist()]


class SequenceOwner(Protocol):
    """The pipeline, as its loaders see it."""

    def sequence(self, split: str) -> "ExampleSequence": ...

    def resume(self, split: str, saved: Cursor, records_file: Path | None) -> "tuple[ExampleSequence, Resume]": ...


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
    has_origins: list[bool]
    """For each dataset, whether the places of its examples are those of their rows."""
    owner: "SequenceOwner | None"
    """What made the sequence, and can make it again as a resumed run needs it."""

    @property
    def names(self) -> list[str]:
        """The name of each dataset in the mix."""
        return [dataset.name for dataset in self.fingerprint.datasets]

    @property
    def schema(self) -> pa.Schema:
        """The schema of the batches that `next_epoch` gives."""
        return BatchPlanner(self._batch_format).plan().gather().schema

    def by_dataset(self) -> dict[str, "ExampleSequence"]:
        """A sequence for each dataset on its own, by name."""
        sequences = {}
        for dataset, draws in zip(self.fingerprint.datasets, self.mix.datasets, strict=True):
            mix = Mix([draws], ByPasses([1], [draws.windows.cost]))
            fingerprint = self.fingerprint.model_copy(update={"datasets": [dataset]})
            sequences[dataset.name] = replace(self, mix=mix, fingerprint=fingerprint, owner=None)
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
