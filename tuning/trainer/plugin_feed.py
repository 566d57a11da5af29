"""A plug-in loader as the trainer's feed. Its state is a file for each rank."""

import math
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from transformers.trainer_pt_utils import safe_globals
from trl import SFTConfig

from tuning.errors import TuningError, described, file_errors
from tuning.experimental import BaseDataLoader
from tuning.log import log
from tuning.trainer.feed import needs_max_steps


class PluginFeed:
    """At its end the loader is iterated again or, if it is an iterator without state, built again."""

    def __init__(self, name: str, build: Callable[[], Iterable[Any]], accelerator: Accelerator) -> None:
        self._name, self._build, self._accelerator = f"the loader {name!r}", build, accelerator
        self._batches = build()
        self._length: int | None = None
        self._taken = self._passes = 0
        self._finished = False

    @property
    def loader(self) -> "PluginFeed":
        return self

    @property
    def progress(self) -> float:
        return self._taken / self._length if self._length else float(self._passes)

    def __iter__(self) -> Iterator[Any]:
        # One that was restored at its very end gives nothing the first time.
        empty_passes = 0
        while empty_passes < 2 and not self._finished:
            before = self._taken
            for batch in self._batches:
                self._taken += 1
                yield batch
            self._passes, empty_passes = self._passes + 1, empty_passes + 1 if self._taken == before else 0
            if isinstance(self._batches, Iterator) and not isinstance(self._batches, BaseDataLoader):
                self._batches = self._build()
        if not self._finished:
            raise TuningError(
                f"{self._name} gives no more batches, after {self._taken:,}. Make it start over at its end."
            )

    def steps_left(self, args: SFTConfig, step_size: int, asked: int | None) -> int:
        if not isinstance(self._batches, BaseDataLoader):
            log.warning(f"{self._name} has no state_dict and load_state_dict, so this run can't resume its data")
        with suppress(TypeError):
            # Ranks must agree on the steps, or they would wait for each other forever.
            lengths = self._accelerator.gather(torch.tensor([len(self._batches)], device=args.device))  # type: ignore[arg-type]
            self._length = int(lengths.max())
        if asked is None:
            if self._length is None:
                raise needs_max_steps(self._name)
            batches = args.num_train_epochs * self._length - self._taken
            asked = max(0, math.ceil(batches / args.gradient_accumulation_steps))
        self._finished = not asked
        return asked

    def save(self, checkpoint: Path) -> dict[str, Any]:
        if not isinstance(self._batches, BaseDataLoader):
            return {}
        checkpoint.mkdir(parents=True, exist_ok=True)
        torch.save(self._batches.state_dict(), self._file(checkpoint))
        try:
            self._load(checkpoint)
        except TuningError as error:  # Said while there is time to mend it.
            log.warning(str(error))
        return {"plugin": [self._name, self._accelerator.num_processes], "taken": self._taken, "passes": self._passes}

    def restore(self, checkpoint: Path, saved: dict[str, Any]) -> str:
        remedy = "Set --ignore-data-skip to start the data over."
        if not isinstance(self._batches, BaseDataLoader):
            raise TuningError(f"{self._name} has no state_dict and load_state_dict, so it can't resume. {remedy}")
        name, ranks = saved.get("plugin", (None, None))
        if name != self._name:
            raise TuningError(f"it holds no state of {self._name}. {remedy}")
        if ranks != self._accelerator.num_processes:
            raise TuningError(f"the state of {name} is per rank, and was saved on {ranks}. Use as many. Or: {remedy}")
        self._batches.load_state_dict(self._load(checkpoint))
        self._taken, self._passes = saved["taken"], saved["passes"]
        return f"{self._taken:,} batches"

    def consumed(self) -> dict[str, float]:
        return {}

    def _file(self, checkpoint: Path) -> Path:
        return checkpoint / f"loader_state_{self._accelerator.process_index}.pt"

    def _load(self, checkpoint: Path) -> Any:
        """A checkpoint may be a stranger's, so loading it runs no code."""
        try:
            with file_errors(f"read {self._file(checkpoint)}"), safe_globals():
                return torch.load(self._file(checkpoint), weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise TuningError(
                f"the state of {self._name} can't be loaded. Keep it to tensors and plain values, or name its classes "
                f"to torch.serialization.add_safe_globals. {described(error)}"
            ) from error
