"""Where an epoch ends.

Each dataset has a *quota*: the number of passes that it is to give in an epoch. That is 1, unless it has a `repeat`.
An epoch ends once all datasets have met their quota or, with `first_exhausted`, once any has.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tuning.order.position import DatasetPosition, Position

_ROUNDING = 1e-12


@dataclass(frozen=True)
class EpochRule:
    """The quota of each dataset, and whether the first to meet its quota ends the epoch."""

    quotas: Sequence[float]
    ends_with_first: bool = False

    def has_met_quota(self, index: int, position: DatasetPosition) -> bool:
        return self._passes_given(index, position) >= self.quotas[index] - _ROUNDING

    def may_meet_quota_mid_pass(self, index: int) -> bool:
        return self.quotas[index] % 1 > 0

    def is_over(self, position: Position, active: Sequence[int]) -> bool:
        """Whether the current epoch has ended. Only the datasets whose indexes are in `active` count."""
        met = (self.has_met_quota(index, position.datasets[index]) for index in active)
        return any(met) if self.ends_with_first else all(met)

    def start_next(self, position: Position) -> None:
        """Move a position into the next epoch. A dataset that is in the middle of a pass goes on with it."""
        position.epoch += 1
        position.epoch_start = position.drawn
        for dataset in position.datasets:
            dataset.epoch_passes = 0
            dataset.epoch_share = dataset.share

    def quota_fractions(self, position: Position) -> list[float]:
        """The share of its quota that each dataset has given in this epoch."""
        passes = [self._passes_given(index, dataset) for index, dataset in enumerate(position.datasets)]
        return [min(given / quota, 1) for given, quota in zip(passes, self.quotas, strict=True)]

    def _passes_given(self, index: int, position: DatasetPosition) -> float:
        """The passes that a dataset has given in this epoch.

        With a fractional quota they count from where the epoch began. With a whole one they count from the start of
        that pass, so that the quota is met when a pass ends.
        """
        passes = position.epoch_passes + position.share
        if self.may_meet_quota_mid_pass(index):
            return passes - position.epoch_share
        return passes
