"""The trainer's training batches: how many steps they make, and how their place is saved and restored."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from trl import SFTConfig

from tuning.errors import TuningError
from tuning.loader.stateful import Loader
from tuning.order.deal import Stop


class Feed(Protocol):
    @property
    def loader(self) -> Iterable[Any]:
        """It has no length: with one, the trainer would skip or repeat examples when the batch size changes."""

    @property
    def progress(self) -> float:
        """In epochs."""

    def steps_left(self, args: SFTConfig, step_size: int, asked: int | None) -> int:
        """`asked` is what remains of `max_steps`, if that is given. The loader need go no further."""

    def save(self, checkpoint: Path) -> dict[str, Any]:
        """What it returns is kept in trainer_state.json."""

    def restore(self, checkpoint: Path, saved: dict[str, Any]) -> str:
        """Returns how far the data has come, in words."""

    def consumed(self) -> dict[str, float]:
        """For the log."""


class CursorFeed:
    """Our own loader."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader

    @property
    def progress(self) -> float:
        return self.loader.progress

    def steps_left(self, args: SFTConfig, step_size: int, asked: int | None) -> int:
        """Counted from where the data stands: the batch size may have changed since it was saved."""
        sequence, position = self.loader.sequence, self.loader.position
        if asked is not None:
            end = position.drawn + asked * step_size
        elif sequence.is_streamed:
            raise needs_max_steps()
        else:
            end = sequence.mix.end_of(args.num_train_epochs, position)
        self.loader.stop = Stop(drawn=end)
        return math.ceil((end - position.drawn) / step_size)

    def save(self, checkpoint: Path) -> dict[str, Any]:
        return self.loader.state_dict()

    def restore(self, checkpoint: Path, saved: dict[str, Any]) -> str:
        if "cursor" not in saved:
            raise TuningError("it has no cursor, so it is no checkpoint of this loader. Set --ignore-data-skip.")
        self.loader.load_state_dict(saved)
        return f"{self.loader.position.drawn:,} examples"

    def consumed(self) -> dict[str, float]:
        standings = dict(zip(self.loader.sequence.names, self.loader.position.datasets, strict=True))
        tokens = {f"tokens/{name}": standing.tokens for name, standing in standings.items()}
        return tokens | {f"passes/{name}": standing.passes + standing.share for name, standing in standings.items()}


def needs_max_steps(what: str = "a stream") -> TuningError:
    return TuningError(
        f"{what} has no known length, and the learning rate's schedule needs one, so epochs can't be turned into "
        "steps. Set max_steps (--max-steps)."
    )
