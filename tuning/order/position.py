"""A point in the sequence. Nothing else is needed to go on from it."""

from dataclasses import dataclass

from tuning.order.windows import Address


@dataclass
class Standing:
    """Where one dataset stands."""

    key: int
    """Seeds its shuffles: its place in the mix when it joined."""
    passes: int = 0
    window: Address = ()
    offset: int = 0
    digest: str = ""
    """That of the window, unless the pass has yet to begin."""
    clock: int = 0
    """The cost of its draws since the clocks were level."""
    epoch_passes: int = 0
    """The passes that it has ended in this epoch."""
    epoch_share: float = 0.0
    """What `share` was when the epoch began."""
    tokens: int = 0
    """All that it has given."""
    share: float = 0.0
    """How much of this pass it has given."""


@dataclass
class Position:
    datasets: list[Standing]
    drawn: int = 0
    epoch: int = 0
    epoch_start: int = 0
    """What `drawn` was when the epoch began."""

    def copy(self) -> "Position":
        datasets = [Standing(**vars(standing)) for standing in self.datasets]
        return Position(datasets, self.drawn, self.epoch, self.epoch_start)

    def level_clocks(self) -> None:
        for standing in self.datasets:
            standing.clock = 0
