"""One side of the split as the loader, the export and `dataset()` all see it: an order, and the examples behind it."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from tuning.examples import Example, to_columns
from tuning.order.cursor import Fingerprint
from tuning.order.mix import Draw, Mix, Position
from tuning.store import Store

_TOKENS_PER_BATCH = 1 << 20


@dataclass(frozen=True)
class Gatherer:
    """From draws to examples. It holds no position, so a loader's workers can each have a copy."""

    stores: list[Store]
    packed: bool
    """Whether examples come with `seq_lengths`."""

    def example(self, draw: Draw) -> Example:
        store = self.stores[draw.dataset]
        return Example.joined([store[number] for number in draw.examples.tolist()])

    @property
    def columns(self) -> list[str]:
        return ["input_ids", "labels", *["seq_lengths"] * self.packed]


@dataclass(frozen=True)
class ExampleSequence:
    names: list[str]
    mix: Mix
    gatherer: Gatherer
    fingerprint: Fingerprint

    def next_epoch(self, position: Position) -> Iterator[pa.RecordBatch]:
        """The examples from `position` to the end of its epoch, each with its dataset's name. Advances `position`."""
        examples: list[Example] = []
        names: list[str] = []
        tokens = 0
        for draw in self.mix.draws(position, position.epoch + 1):
            if tokens >= _TOKENS_PER_BATCH:
                yield self._batch(examples, names)
                examples, names, tokens = [], [], 0
            examples.append(self.gatherer.example(draw))
            names.append(self.names[draw.dataset])
            tokens += len(examples[-1])
        yield self._batch(examples, names)

    def _batch(self, examples: list[Example], names: list[str]) -> pa.RecordBatch:
        columns = to_columns(examples)
        return pa.record_batch({**{name: columns[name] for name in self.gatherer.columns}, "dataset": names})
