"""Cut the draws of an epoch into Arrow batches, by their lengths alone."""

from typing import Any

import numpy as np

from tuning.arrays import Ints
from tuning.cache.columns import ExampleTable
from tuning.cache.gathering import BatchFormat, BatchPlan
from tuning.cache.store import ExampleStore, FileAddress
from tuning.order.mix import Run
from tuning.transform.examples import IMAGES, read_images

# An image counts for one token for every so many of its bytes.
_BYTES_PER_TOKEN = 8


class BatchPlanner:
    """Collects runs of draws, and then finds the files of all their examples at once."""

    def __init__(self, batch_format: BatchFormat) -> None:
        self.size = 0
        """The number of tokens that have been added."""
        self._format = batch_format
        self._has_images = IMAGES in batch_format.columns
        self._stores: dict[ExampleStore, int] = {}
        """A number for each store that an example is from."""
        self._store_of_run: list[int] = []
        self._dataset_of_run: list[int] = []
        self._numbers: list[Ints] = []
        self._examples_per_draw: list[Ints] = []
        self._images: list[dict[str, Any]] = []

    def tokens_wanted(self, batch_tokens: int) -> int:
        """How many tokens the next run should reach. Only reading an image tells its size, so those come singly."""
        return 1 if self._has_images else batch_tokens - self.size

    def add(self, run: Run) -> None:
        draws, store = run.draws, run.draws.window.store
        self._store_of_run.append(self._stores.setdefault(store, len(self._stores)))
        self._dataset_of_run.append(run.dataset)
        self._numbers.append(draws.numbers[draws.offsets.item(run.start) : draws.offsets.item(run.stop)])
        self._examples_per_draw.append(draws.sizes[run.start : run.stop])
        self.size += draws.tokens_before.item(run.stop) - draws.tokens_before.item(run.start)
        if self._has_images:  # Then the run is one draw, and that is no pack.
            images = read_images(store[self._numbers[-1].item()])
            self._images.append(images)
            self.size += sum(map(len, images[IMAGES])) // _BYTES_PER_TOKEN

    def plan(self) -> BatchPlan:
        numbers = _joined(self._numbers)
        store_of_example = np.repeat(self._store_of_run, list(map(len, self._numbers)))
        files: list[FileAddress | ExampleTable] = []
        file_of_example, number_in_file = np.empty((2, len(numbers)), np.int32)
        for store, store_number in self._stores.items():
            is_own = store_of_example == store_number
            own_files, number_in_file[is_own] = store.locate(numbers[is_own])
            used_files, positions = np.unique(own_files, return_inverse=True)
            file_of_example[is_own] = len(files) + positions
            files += map(store.checked_file, used_files.tolist())
        dataset_of_draw = np.repeat(self._dataset_of_run, list(map(len, self._examples_per_draw)))
        examples_per_draw = _joined(self._examples_per_draw)
        return BatchPlan(
            self._format, files, file_of_example, number_in_file, examples_per_draw, dataset_of_draw, self._images
        )


def _joined(arrays: list[Ints]) -> Ints:
    return np.concatenate([np.empty(0, np.int64), *arrays])
