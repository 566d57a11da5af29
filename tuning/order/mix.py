"""Mix the datasets into one endless sequence of draws, which can be taken up at any position."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from tuning.examples import Ints
from tuning.order.windows import Window, Windows


class Draw(NamedTuple):
    dataset: int
    examples: Ints


@dataclass
class Standing:
    """Where one dataset stands."""

    passes: int = 0
    window: int = 0
    offset: int = 0
    clock: int = 0
    """The cost of all its draws so far."""
    exhausted: bool = False
    """Whether it has ended a pass in this epoch."""


@dataclass
class Position:
    """A point in the sequence. Nothing else is needed to go on from it."""

    datasets: list[Standing]
    drawn: int = 0
    epoch: int = 0
    epoch_start: int = 0
    """What `drawn` was when the epoch began."""

    def copy(self) -> "Position":
        return replace(self, datasets=[replace(standing) for standing in self.datasets])


class Mix:
    """With `weights`, shares hold at every draw. Without, an epoch has each example once: spread evenly or in turn."""

    def __init__(
        self,
        datasets: Sequence[Windows],
        weights: Sequence[float] | None = None,
        *,
        first_exhausted: bool = False,
        in_turn: bool = False,
    ) -> None:
        self.datasets = datasets
        self.weights = _whole_numbers(weights or [dataset.cost for dataset in datasets])
        self._weighted = weights is not None
        self._first_exhausted = first_exhausted and self._weighted
        self._in_turn = in_turn and not self._weighted
        self._windows = [lru_cache(maxsize=2)(dataset.window) for dataset in datasets]

    def start(self) -> Position:
        return Position([Standing() for _ in self.datasets])

    def draw(self, position: Position) -> Draw:
        """The next draw. It advances `position`."""
        index = self._choose(position) if len(self.datasets) > 1 else 0
        standing = position.datasets[index]
        window = self._window(index, standing)
        examples = window[standing.offset]
        self._advance(position, index, window)
        return Draw(index, examples)

    def draws(self, position: Position, epoch: int) -> Iterator[Draw]:
        """Those up to the start of `epoch`. They advance `position`."""
        while position.epoch < epoch:
            yield self.draw(position)

    def end_of(self, epochs: float, position: Position) -> int:
        """What `drawn` will be after `epochs` in all, going on from `position`. At least what it is now."""
        walker = position.copy()
        self._skip(walker, math.floor(epochs))
        if walker.epoch >= epochs:
            return walker.drawn
        start = walker.epoch_start
        self._skip(walker, math.ceil(epochs))
        return max(position.drawn, start + math.ceil(Fraction(str(epochs)) % 1 * (walker.drawn - start)))

    def progress(self, position: Position) -> float:
        """In epochs. The fraction is an estimate, since the length of a mixed epoch takes a walk through it."""
        shares = [self._share_of_pass(index, standing) for index, standing in enumerate(position.datasets)]
        if position.drawn == position.epoch_start:
            return float(position.epoch)
        if self._weighted:
            return position.epoch + (max(shares) if self._first_exhausted else min(shares))
        return position.epoch + sum(map(math.prod, zip(shares, self.weights, strict=True))) / sum(self.weights)

    def _choose(self, position: Position) -> int:
        """Of the datasets that aren't ahead of their share, the one whose clock will be lowest after its draw.

        The lowest clock alone would let many small datasets together put a large one several draws behind.
        """
        open_ = [index for index, standing in enumerate(position.datasets) if self._weighted or not standing.exhausted]
        if self._in_turn:
            return open_[0]
        elapsed, total = sum(standing.clock for standing in position.datasets), sum(self.weights)

        def urgency(index: int) -> tuple[bool, float]:
            standing, weight = position.datasets[index], self.weights[index]
            cost = self._window(index, standing).costs.item(standing.offset)
            return standing.clock * total > elapsed * weight, (standing.clock + cost) / weight

        return min(open_, key=urgency)

    def _advance(self, position: Position, index: int, window: Window, count: int = 1) -> None:
        standing = position.datasets[index]
        standing.clock += sum(window.costs[standing.offset : standing.offset + count].tolist())
        standing.offset += count
        position.drawn += count
        if standing.offset == len(window):
            standing.window, standing.offset = standing.window + 1, 0
        if standing.window == self.datasets[index].per_pass:
            standing.passes, standing.window, standing.exhausted = standing.passes + 1, 0, True
            self._maybe_end_epoch(position)

    def _maybe_end_epoch(self, position: Position) -> None:
        if self._first_exhausted or all(standing.exhausted for standing in position.datasets):
            position.epoch, position.epoch_start = position.epoch + 1, position.drawn
            for standing in position.datasets:
                standing.exhausted = False

    def _skip(self, position: Position, epoch: int) -> None:
        """Advance to the start of `epoch`. Where no dataset repeats within an epoch, whole windows can go at once."""
        repeats = self._weighted and len(self.datasets) > 1
        while position.epoch < epoch:
            index = self._choose(position)
            window = self._window(index, position.datasets[index])
            self._advance(position, index, window, 1 if repeats else len(window) - position.datasets[index].offset)

    def _window(self, index: int, standing: Standing) -> Window:
        return self._windows[index](standing.passes, standing.window)

    def _share_of_pass(self, index: int, standing: Standing) -> float:
        if standing.exhausted:
            return 1.0
        in_window = standing.offset and standing.offset / len(self._window(index, standing))
        return (standing.window + in_window) / self.datasets[index].per_pass


def _whole_numbers(weights: Sequence[float]) -> list[int]:
    """The smallest in the same ratio, so that 0.6 to 0.3 is exactly 6 to 3."""
    fractions = [Fraction(str(weight)) for weight in weights]
    scale = math.lcm(*(fraction.denominator for fraction in fractions))
    whole = [int(fraction * scale) for fraction in fractions]
    return [weight // math.gcd(*whole) for weight in whole]
