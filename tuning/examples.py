"""An example, and examples as an Arrow table: the form in which they are cached, exported and handed out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

UNTRAINED = -100

Ints = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class Example:
    input_ids: Ints
    labels: Ints
    seq_lengths: Ints
    """The length of each document in it: one, unless it is a pack."""

    @classmethod
    def single(cls, input_ids: Ints, labels: Ints) -> Self:
        return cls(input_ids, labels, np.array([len(input_ids)]))

    @classmethod
    def joined(cls, examples: Sequence["Example"]) -> Self:
        return cls(*(np.concatenate([getattr(example, name) for example in examples]) for name in COLUMNS))

    def __len__(self) -> int:
        return len(self.input_ids)

    def cut(self, start: int, end: int) -> "Example":
        lengths = np.diff(np.cumsum(self.seq_lengths).clip(start, end), prepend=start)
        return Example(self.input_ids[start:end], self.labels[start:end], lengths[lengths > 0])

    @property
    def trained_tokens(self) -> int:
        """Nothing predicts a document's first token, so its label doesn't count."""
        trained = self.labels != UNTRAINED
        starts = np.cumsum(self.seq_lengths) - self.seq_lengths
        return int(trained.sum() - trained[starts].sum()) if len(self) else 0

    def digest(self) -> int:
        values = np.concatenate([self.input_ids, self.labels, self.seq_lengths])
        return xxhash.xxh3_64_intdigest(values.astype("<i4").tobytes())


COLUMNS = ("input_ids", "labels", "seq_lengths")


def to_columns(examples: Sequence[Example]) -> dict[str, pa.Array]:
    return {name: _list_array([getattr(example, name) for example in examples]) for name in COLUMNS}


def _list_array(lists: list[Ints]) -> pa.Array:
    offsets = np.cumsum([0, *map(len, lists)])
    values = np.concatenate([np.empty(0, np.int32), *lists])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), pa.array(values, pa.int32()))


class ExampleTable:
    """Reads single examples from such columns without copying them."""

    def __init__(self, table: pa.RecordBatch) -> None:
        self._columns = [(table[name].offsets.to_numpy(), table[name].values.to_numpy()) for name in COLUMNS]

    def __getitem__(self, index: int) -> Example:
        return Example(*(values[offsets[index] : offsets[index + 1]] for offsets, values in self._columns))
