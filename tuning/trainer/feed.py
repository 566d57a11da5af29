"""The trainer's training batches: how many steps they make, and how their position is saved and restored."""

import math
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from transformers import TrainingArguments

from tuning.catalog.dataset import TRAIN
from tuning.errors import TuningError
from tuning.loader.pipeline import Pipeline
from tuning.loader.stateful import Loader
from tuning.loader.tracing import TracedDocument
from tuning.order.cursor import Cursor
from tuning.order.deal import Stop

RECORDS_FILE = "data_digests.npz"


class Feed(Protocol):
    """A loader of training batches, with all that the trainer must know of its position."""

    @property
    def loader(self) -> Iterable[Any]:
        """The batches. They have no length, or the trainer would skip or repeat some when the batch size changes."""

    @property
    def progress(self) -> float:
        """How much of the data has been taken, in epochs."""

    def plan_steps(self, args: TrainingArguments, draws_per_step: int, steps_asked: int | None) -> int:
        """Make the loader end where the run does, and return the number of steps until then.

        `draws_per_step` is the number of examples or packs in one step of the optimizer, over all ranks.
        `steps_asked` is what remains of `max_steps`. If that is None, the run ends after `args.num_train_epochs`.
        """

    def save(self, checkpoint: Path) -> dict[str, Any]:
        """Return the position, to be kept in trainer_state.json. What doesn't fit there is written to `checkpoint`."""

    def restore(self, checkpoint: Path, saved: dict[str, Any]) -> None:
        """Go back to the position at which `save` returned `saved`."""

    def describe_position(self) -> str:
        """Say how much has been taken, as in "1,200 examples"."""

    def metrics(self) -> dict[str, float]:
        """Return the numbers that the feed adds to each entry of the training log."""

    def trace(self) -> deque[list[TracedDocument]] | None:
        """Return a queue that gets the documents of each batch, or None if the loader can't tell what they are."""


class CursorFeed:
    """The feed of our own loader, whose whole state is a cursor."""

    def __init__(self, loader: Loader, *, writes_files: bool) -> None:
        """`writes_files` says whether this rank is one that saves what all ranks have in common."""
        self.loader = loader
        self._writes_files = writes_files

    @property
    def progress(self) -> float:
        return self.loader.progress

    def plan_steps(self, args: TrainingArguments, draws_per_step: int, steps_asked: int | None) -> int:
        # Count from the position in the data, and not from the step number: the batch size may have changed.
        sequence = self.loader.sequence
        position = self.loader.position
        if steps_asked is not None:
            end = position.drawn + steps_asked * draws_per_step
        elif sequence.is_streamed:
            raise needs_max_steps()
        else:
            end = sequence.mix.draw_count_at_epoch(args.num_train_epochs, position)
        self.loader.stop = Stop(drawn=end)
        return math.ceil((end - position.drawn) / draws_per_step)

    def save(self, checkpoint: Path) -> dict[str, Any]:
        if self._writes_files:
            checkpoint.mkdir(parents=True, exist_ok=True)
            self.loader.save_records(checkpoint / RECORDS_FILE)
        return self.loader.state_dict()

    def restore(self, checkpoint: Path, saved: dict[str, Any]) -> None:
        _check_has_cursor(saved)
        self.loader.resume(saved, checkpoint / RECORDS_FILE)

    def describe_position(self) -> str:
        unit = "packs" if self.loader.sequence.fingerprint.settings["packing"] else "examples"
        return f"{self.loader.position.drawn:,} {unit}"

    def metrics(self) -> dict[str, float]:
        tokens: dict[str, float] = {}
        passes: dict[str, float] = {}
        for name, dataset in zip(self.loader.sequence.names, self.loader.position.datasets, strict=True):
            tokens[f"tokens/{name}"] = dataset.tokens
            passes[f"passes/{name}"] = dataset.passes + dataset.share
        return tokens | passes

    def trace(self) -> deque[list[TracedDocument]] | None:
        return self.loader.trace()


def check_cursor(pipeline: Pipeline, checkpoint: Path, saved: dict[str, Any]) -> None:
    """Raise the error that `CursorFeed.restore` would, without a trainer or a model."""
    _check_has_cursor(saved)
    pipeline.resume(TRAIN, Cursor.from_state(saved), checkpoint / RECORDS_FILE)


def _check_has_cursor(saved: dict[str, Any]) -> None:
    if "cursor" not in saved:
        raise TuningError("it has no cursor, so it is no checkpoint of this loader. Set --ignore-data-skip.")


def needs_max_steps(what: str = "a stream") -> TuningError:
    """Return the error for a run that is given in epochs, though its data has no known length."""
    return TuningError(
        f"{what} has no known length, and the learning rate's schedule needs one, so epochs can't be turned into "
        "steps. Set max_steps (--max-steps)."
    )
