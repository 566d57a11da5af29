"""Copy the examples of some draws out of the cache's files, straight into the Arrow batch that is handed out.

Choosing the draws takes only the index, so one process does that. Copying their tokens is work for any.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tuning.arrays import Ints, offsets_of
from tuning.cache.columns import ExampleTable, sequence_columns, string_array, value_column
from tuning.cache.store import FileAddress
from tuning.transform.examples import IMAGES, PROCESSOR_TEXT
from tuning.transform.tasks import TASKS
from tuning.transform.tokens.flat import Tokens


class BatchFormat(NamedTuple):
    """What all batches of a sequence have in common."""

    task: str
    columns: list[str]
    """The columns that each example is handed out with."""
    dataset_column: str
    """The name of the last column, which says what dataset a row is from."""
    dataset_names: list[str]


@dataclass(frozen=True)
class BatchPlan:
    """The draws of one batch, which has a row for each. Only integers say where their examples are."""

    format: BatchFormat
    files: list[FileAddress | ExampleTable]
    """The files that hold the examples. One that is given by its address must have been checked."""
    file_of_example: Ints
    """The position in `files` of each example's file."""
    number_in_file: Ints
    examples_per_draw: Ints
    dataset_of_draw: Ints
    images: list[dict[str, Any]]
    """The two columns for each draw's images, if the batch has those columns."""

    def __len__(self) -> int:
        return len(self.examples_per_draw)

    def __getitem__(self, draws: slice) -> "BatchPlan":
        """Return the plan for a range of the draws."""
        start, stop, _ = draws.indices(len(self))
        examples = slice(self.examples_per_draw[:start].sum(), self.examples_per_draw[:stop].sum())
        return BatchPlan(
            self.format,
            self.files,
            self.file_of_example[examples],
            self.number_in_file[examples],
            self.examples_per_draw[draws],
            self.dataset_of_draw[draws],
            self.images[draws],
        )

    def gather(self) -> pa.RecordBatch:
        """Make the batch."""
        task = TASKS[self.format.task]
        tables = [file.table(task) if isinstance(file, FileAddress) else file for file in self.files]
        own_tables = [tables[file] for file in self.file_of_example.tolist()]
        numbers = self.number_in_file.tolist()

        columns: dict[str, pa.Array] = {}
        for name in task.sequences:
            tokens = _picked([table.sequences[name] for table in own_tables], numbers)
            columns |= sequence_columns(name, tokens.packed(self.examples_per_draw.tolist()))
        for name in task.values:  # Examples with values or images are never packed.
            values = [table.values[name][number].as_py() for table, number in zip(own_tables, numbers, strict=True)]
            columns[name] = value_column(name, values)
        if IMAGES in self.format.columns:
            columns[IMAGES] = pa.array([images[IMAGES] for images in self.images], pa.list_(pa.binary()))
            columns[PROCESSOR_TEXT] = pa.array([images[PROCESSOR_TEXT] for images in self.images], pa.string())
        handed_out = {name: columns[name] for name in self.format.columns}
        datasets = [self.format.dataset_names[dataset] for dataset in self.dataset_of_draw.tolist()]
        return pa.record_batch({**handed_out, self.format.dataset_column: string_array(datasets)})


def _picked(sources: Sequence[Tokens], numbers: Sequence[int]) -> Tokens:
    """Return sequence `numbers[i]` of `sources[i]` for each `i`, end to end. No object is made for a single one."""
    ids: list[Ints] = [np.empty(0, np.int32)]
    labels: list[Ints] = [np.empty(0, np.int32)]
    seams: list[Ints] = [np.empty(0, np.int64)]
    lengths = []
    tokens_before = 0
    for source, number in zip(sources, numbers, strict=True):
        start, end = source.offsets.item(number), source.offsets.item(number + 1)
        ids.append(source.ids[start:end])
        labels.append(source.labels[start:end])
        if len(source.seams):
            seams.append(source[number].seams + tokens_before)
        lengths.append(end - start)
        tokens_before += end - start
    return Tokens(np.concatenate(ids), np.concatenate(labels), offsets_of(lengths), np.concatenate(seams))
