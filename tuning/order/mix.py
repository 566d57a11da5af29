"""Mix the datasets into one endless sequence of draws, which can be taken up at any position."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from tuning.arrays import Ints
from tuning.catalog.windows import Window
from tuning.order.draws import DatasetDraws, WindowDraws
from tuning.order.policies import MixPolicy
from tuning.order.position import DatasetPosition, Position


class Draw(NamedTuple):
    """One example, or the examples of one pack."""

    dataset: int
    """The index of its dataset in the mix."""
    window: Window
    numbers: Ints
    """The numbers of its examples in the window's store."""


class Run(NamedTuple):
    """Consecutive draws of the mix that are also consecutive in one window."""

    dataset: int
    draws: WindowDraws
    start: int
    stop: int
    """It has the draws of `draws` from the number `start` up to this one."""


class Mix:
    """Takes draws from the datasets in the turns that a policy decides.

    It keeps no position of its own. `draw` moves the position that it is given, and the other methods work on copies.
    """

    def __init__(self, datasets: Sequence[DatasetDraws], policy: MixPolicy) -> None:
        self.datasets = datasets
        self.policy = policy

    def start(self) -> Position:
        return Position([DatasetPosition(key) for key in range(len(self.datasets))])

    def draw(self, position: Position) -> Draw:
        """The draw at `position`, which is moved past it."""
        index, draws = self._whose_turn(position)
        own = position.datasets[index]
        draw = Draw(index, draws.window, draws[own.offset])
        self.datasets[index].prefetch_after(own, draws.window)
        self._advance(position, index, draws, 1)
        return draw

    def draws(self, position: Position, epoch: int) -> Iterator[Draw]:
        """The draws from `position`, which moves with them, up to the start of `epoch`."""
        while position.epoch < epoch:
            yield self.draw(position)

    def run(self, position: Position, tokens: int) -> Run:
        """The draws at `position`, which is moved past them: at least one, and no more than it takes to reach `tokens`.

        They are those that `draw` would give. Only a mix of one dataset gives several at once.
        """
        index, draws = self._whose_turn(position)
        own = position.datasets[index]
        start, count = own.offset, 1
        if len(self.datasets) == 1:
            enough = int(draws.tokens_before.searchsorted(draws.tokens_before[start] + tokens)) - start
            count = min(enough, self._skippable(position, index, draws))
        self.datasets[index].prefetch_after(own, draws.window)
        self._advance(position, index, draws, count)
        return Run(index, draws, start, start + count)

    def position_after_draws(self, count: int) -> Position:
        """The position after so many draws from the start."""
        position = self.start()
        while position.drawn < count:
            index, draws = self._whose_turn(position)
            step = 1
            if len(self.datasets) == 1:
                step = min(self._skippable(position, index, draws), count - position.drawn)
            self._advance(position, index, draws, step)
        return position

    def position_after_epochs(self, count: int) -> Position:
        """The position after so many epochs from the start."""
        position = self.start()
        self._skip_to_epoch(position, count)
        return position

    def draw_count_at_epoch(self, epochs: float, position: Position) -> int:
        """The number of draws after `epochs` in all, going on from `position`. It is never less than at `position`."""
        ahead = position.copy()
        self._skip_to_epoch(ahead, math.floor(epochs))
        if ahead.epoch >= epochs:
            return ahead.drawn
        start_of_last = ahead.epoch_start
        self._skip_to_epoch(ahead, math.ceil(epochs))
        share_of_last = Fraction(str(epochs)) % 1
        return max(position.drawn, start_of_last + math.ceil(share_of_last * (ahead.drawn - start_of_last)))

    def progress(self, position: Position) -> float:
        """The number of epochs so far, with an estimate for the fraction."""
        return self.policy.progress(position, self.datasets)

    def end_epoch_if_due(self, position: Position) -> None:
        if self.policy.epochs.is_over(position, self.policy.active(position)):
            self.policy.start_next_epoch(position)

    def _whose_turn(self, position: Position) -> tuple[int, WindowDraws]:
        """The index of the dataset that gives the next draw, and the draws of its current window."""
        index = self.policy.choose(position, self.datasets) if len(self.datasets) > 1 else 0
        return index, self.datasets[index].window_at(position.datasets[index])

    def _advance(self, position: Position, index: int, draws: WindowDraws, count: int) -> None:
        stage = self.policy.stage_at(position)
        position.drawn += count
        self.datasets[index].advance(position.datasets[index], draws, count)
        if self.policy.stage_at(position) != stage:
            position.reset_clocks()
            self.end_epoch_if_due(position)
        elif self.policy.epochs.has_met_quota(index, position.datasets[index]):
            self.end_epoch_if_due(position)

    def _skip_to_epoch(self, position: Position, epoch: int) -> None:
        """Move a position to the start of an epoch, by whole windows where the policy allows that.

        It does where the turns don't matter: with one dataset, or where each gives a fixed number of passes in an
        epoch and the clocks are reset at its end.
        """
        while position.epoch < epoch:
            index, draws = self._whose_turn(position)
            self._advance(position, index, draws, self._skippable(position, index, draws))

    def _skippable(self, position: Position, index: int, draws: WindowDraws) -> int:
        """How many of a dataset's draws can be skipped at once without passing the point where the epoch ends."""
        if self.policy.may_end_mid_window(index):
            return 1
        return len(draws) - position.datasets[index].offset
