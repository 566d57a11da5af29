"""The two ways to mix datasets: by weights, or by passes. A policy says whose turn it is, and where an epoch ends."""

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from tuning.order.draws import DatasetDraws
from tuning.order.epochs import EpochRule
from tuning.order.fair_queue import choose_fairly, whole_numbers
from tuning.order.position import Position


class MixPolicy(ABC):
    """Decides which dataset gives each draw, and where an epoch ends."""

    epochs: EpochRule

    @abstractmethod
    def shares_at(self, position: Position) -> Sequence[float]:
        """Each dataset's part in the mix, as a cursor records it."""

    @abstractmethod
    def choose(self, position: Position, datasets: Sequence[DatasetDraws]) -> int:
        """The index of the dataset that gives the next draw."""

    @abstractmethod
    def may_end_mid_window(self, index: int) -> bool:
        """Whether this dataset's part in an epoch may end before the end of one of its windows."""

    @abstractmethod
    def _share_of_epoch(self, position: Position, datasets: Sequence[DatasetDraws]) -> float:
        """About how much of the current epoch has been drawn."""

    def active(self, position: Position) -> list[int]:
        """The indexes of the datasets that have a part in the mix at this position."""
        return [index for index, share in enumerate(self.shares_at(position)) if share]

    def stage_at(self, position: Position) -> int:
        """The number of times that the weights have changed before this position."""
        return 0

    def start_next_epoch(self, position: Position) -> None:
        self.epochs.start_next(position)

    def progress(self, position: Position, datasets: Sequence[DatasetDraws]) -> float:
        """The number of epochs so far. The fraction is an estimate: only a walk through an epoch tells its length."""
        if position.drawn == position.epoch_start:
            return float(position.epoch)
        return position.epoch + self._share_of_epoch(position, datasets)


class ByWeights(MixPolicy):
    """Each dataset has its weight's share at every draw, and starts another pass whenever it ends one."""

    def __init__(
        self,
        weights: Sequence[float],
        *,
        first_exhausted: bool = False,
        schedule: Mapping[int, Sequence[float]] | None = None,
    ) -> None:
        """`schedule` has later weights, in order, by the number of tokens after which they hold."""
        later = schedule or {}
        self.stage_starts = list(later)
        self._weights = [whole_numbers(stage) for stage in (weights, *later.values())]
        self.stage_shares = [[weight / sum(stage) for weight in stage] for stage in self._weights]
        self.epochs = EpochRule([1] * len(weights), ends_with_first=first_exhausted)

    def choose(self, position: Position, datasets: Sequence[DatasetDraws]) -> int:
        weights = self._weights[self.stage_at(position)]
        next_costs = {
            index: dataset.next_cost(position.datasets[index])
            for index, dataset in enumerate(datasets)
            if weights[index]
        }
        return choose_fairly(position.datasets, weights, next_costs)

    def stage_at(self, position: Position) -> int:
        if not self.stage_starts:
            return 0
        return bisect.bisect_right(self.stage_starts, position.tokens)

    def shares_at(self, position: Position) -> Sequence[float]:
        return self.stage_shares[self.stage_at(position)]

    def may_end_mid_window(self, index: int) -> bool:
        """With several datasets, another may end the epoch while this one is in the middle of a window."""
        return len(self.epochs.quotas) > 1 or bool(self.stage_starts)

    def _share_of_epoch(self, position: Position, datasets: Sequence[DatasetDraws]) -> float:
        fractions, shares = self.epochs.quota_fractions(position), self.shares_at(position)
        active = self.active(position)
        if self.epochs.ends_with_first:
            return max(fractions[index] for index in active)
        for index in active:
            if not fractions[index]:  # It hasn't had a turn yet. It gets a growing part of its first draw.
                turns_due = (position.drawn - position.epoch_start) * shares[index]
                fractions[index] = datasets[index].share_of_draw(position.datasets[index]) * turns_due / (turns_due + 1)
        return min(fractions[index] for index in active)


class ByPasses(MixPolicy):
    """An epoch goes through each dataset as often as its `repeat` says, and no further.

    The datasets are spread evenly through the epoch, by weighting each with the cost of its passes. With `in_turn`
    they follow one another instead.
    """

    def __init__(self, repeats: Sequence[float], pass_costs: Sequence[int], *, in_turn: bool = False) -> None:
        self._weights = [math.ceil(repeat * cost) for repeat, cost in zip(repeats, pass_costs, strict=True)]
        self._in_turn = in_turn
        self.epochs = EpochRule(repeats)

    def choose(self, position: Position, datasets: Sequence[DatasetDraws]) -> int:
        positions = position.datasets
        unfinished = [index for index, own in enumerate(positions) if not self.epochs.has_met_quota(index, own)]
        if self._in_turn:
            return min(unfinished, key=lambda index: positions[index].key)
        next_costs = {index: datasets[index].next_cost(positions[index]) for index in unfinished}
        return choose_fairly(positions, self._weights, next_costs)

    def shares_at(self, position: Position) -> Sequence[float]:
        return self.epochs.quotas

    def may_end_mid_window(self, index: int) -> bool:
        return self.epochs.may_meet_quota_mid_pass(index)

    def start_next_epoch(self, position: Position) -> None:
        super().start_next_epoch(position)
        position.reset_clocks()

    def _share_of_epoch(self, position: Position, datasets: Sequence[DatasetDraws]) -> float:
        shares = zip(self.epochs.quota_fractions(position), self._weights, strict=True)
        return sum(share * weight for share, weight in shares) / sum(self._weights)
