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

_PLAIN = "Keep it to tensors and plain values"


class PluginFeed:
    """At its end the loader is iterated again or, if it is an iterator without state, built again."""

    def __init__(
        self, name: str, build: Callable[[], Iterable[Any]], accelerator: Accelerator, batch_size: int
    ) -> None:
        self._name, self._build, self._accelerator = f"the loader {name!r}", build, accelerator
        self._batches = build()
        self._length: int | None = None
        self._taken = self._passes = 0
        self._end = math.inf
        self._topology = f"{accelerator.num_processes} rank(s) with batches of {batch_size}"

    @property
    def loader(self) -> "PluginFeed":
        return self

    @property
    def progress(self) -> float:
        return self._taken / self._length if self._length else float(self._passes)

    def __iter__(self) -> Iterator[Any]:
        # One that was restored at its very end gives nothing the first time.
        empty_passes = 0
        while self._taken < self._end:
            before = self._taken
            for batch in self._batches:
                self._taken += 1
                yield batch
                if self._taken >= self._end:
                    return
            self._passes, empty_passes = self._passes + 1, empty_passes + 1 if self._taken == before else 0
            if empty_passes == 2:
                raise TuningError(f"{self._name} gives no more batches, after {self._taken:,}. Make it start over.")
            if isinstance(self._batches, Iterator) and not isinstance(self._batches, BaseDataLoader):
                self._batches = self._build()

    def steps_left(self, args: SFTConfig, step_size: int, asked: int | None) -> int:
        if not isinstance(self._batches, BaseDataLoader):
            log.warning(f"{self._name} has no state_dict and load_state_dict, so this run can't resume its data")
        with suppress(TypeError):
            # Ranks must agree on the steps, or they would wait for each other forever.
            lengths = self._accelerator.gather(torch.tensor([len(self._batches)], device=args.device))  # type: ignore[arg-type]
            self._length = int(lengths.max())
        if asked is not None:
            self._end = self._taken + asked * args.gradient_accumulation_steps
        elif self._length is None:
            raise needs_max_steps(self._name)
        else:
            self._end = max(self._taken, args.num_train_epochs * self._length)
        return math.ceil((self._end - self._taken) / int(args.gradient_accumulation_steps))

    def save(self, checkpoint: Path) -> dict[str, Any]:
        if not isinstance(self._batches, BaseDataLoader):
            return {}
        checkpoint.mkdir(parents=True, exist_ok=True)
        state = self._batches.state_dict()
        try:
            torch.save(state, self._file(checkpoint))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise TuningError(f"the state of {self._name} can't be saved. {_PLAIN}. {described(error)}") from error
        try:
            self._load(checkpoint)
        except TuningError as error:  # Said while there is time to mend it.
            log.warning(str(error))
        return {"plugin": [self._name, self._topology], "taken": self._taken, "passes": self._passes}

    def restore(self, checkpoint: Path, saved: dict[str, Any]) -> str:
        remedy = "Set --ignore-data-skip to start the data over."
        if not isinstance(self._batches, BaseDataLoader):
            raise TuningError(f"{self._name} has no state_dict and load_state_dict, so it can't resume. {remedy}")
        name, topology = saved.get("plugin", (None, None))
        if name != self._name:
            raise TuningError(f"it holds no state of {self._name}. {remedy}")
        if topology != self._topology:
            raise TuningError(f"the state of {name} is that of {topology}, not of {self._topology}. {remedy}")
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
                f"the state of {self._name} can't be loaded. {_PLAIN}, or name its classes "
                f"to torch.serialization.add_safe_globals. {described(error)}"
            ) from error
