"""One dataset's own order. Each of its windows is shuffled and packed into *draws*: single examples, or packs."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from tuning.arrays import Ints, offsets_of, sum_per_list
from tuning.catalog.windows import Address, Window, Windows
from tuning.order.packing import pack
from tuning.order.position import DatasetPosition
from tuning.shuffle import shuffled


@dataclass(frozen=True)
class WindowDraws:
    """A window's draws, in order."""

    window: Window
    numbers: Ints
    """The numbers of the window's examples, in the order of the draws."""
    offsets: Ints
    """Draw `i` has the examples `numbers[offsets[i]:offsets[i + 1]]`."""
    tokens: Ints
    """The number of tokens in each draw."""
    costs: Ints
    """What each draw counts for in the mix."""

    @cached_property
    def sizes(self) -> Ints:
        """The number of examples in each draw."""
        return np.diff(self.offsets)

    @cached_property
    def tokens_before(self) -> Ints:
        """Entry `i` is the number of tokens in the first `i` draws."""
        return offsets_of(self.tokens)

    def __len__(self) -> int:
        return len(self.costs)

    def __getitem__(self, draw: int) -> Ints:
        return self.numbers[self.offsets[draw] : self.offsets[draw + 1]]


@dataclass(frozen=True)
class Arrangement:
    """How a window's examples become draws."""

    seed: int | None
    """None keeps the order of the files."""
    pack_length: int | None
    """None makes a draw of each example."""

    def draws(self, window: Window) -> WindowDraws:
        order, offsets = self._order_and_offsets(window)
        tokens = sum_per_list(window.lengths[order], offsets)
        costs = sum_per_list(window.costs[order], offsets)
        return WindowDraws(window, window.numbers[order], offsets, tokens, costs)

    def _order_and_offsets(self, window: Window) -> tuple[Ints, Ints]:
        size, key = len(window.numbers), window.shuffle_key
        if key is None:
            return np.arange(size), np.arange(size + 1)
        order = shuffled(size, self.seed, "examples", *key)
        if not self.pack_length:
            return order, np.arange(size + 1)
        pack_of_example = pack(window.lengths[order], self.pack_length)
        draw_of_pack = shuffled(pack_of_example.max() + 1, self.seed, "packs", *key)
        draw_of_example = draw_of_pack[pack_of_example]
        by_draw = np.argsort(draw_of_example, kind="stable")
        examples_per_draw = np.bincount(draw_of_example)
        return order[by_draw], offsets_of(examples_per_draw)


class DatasetDraws:
    """The endless run of one dataset's draws, window after window and pass after pass.

    It keeps no position of its own. Each method is given one, and `advance` moves that.
    """

    def __init__(self, windows: Windows, arrangement: Arrangement) -> None:
        self.windows = windows
        self._arrangement = arrangement
        self._draws_at = lru_cache(maxsize=2)(self._arrange)
        self._first_pass: dict[Address, tuple[int, int]] = {}
        """The numbers of draws and of examples in each window of the first pass that has been arranged."""

    def window_at(self, position: DatasetPosition) -> WindowDraws:
        """The draws of the window that this position is in."""
        draws = self._find(position)
        assert draws, "a position never rests past the last window"
        return draws

    def next_cost(self, position: DatasetPosition) -> int:
        """The cost of the draw at this position."""
        cost: int = self.window_at(position).costs.item(position.offset)
        return cost

    def advance(self, position: DatasetPosition, draws: WindowDraws, count: int) -> None:
        """Move a position past `count` draws of its window, which are `draws`."""
        taken = slice(position.offset, position.offset + count)
        position.clock += sum(draws.costs[taken].tolist())
        position.tokens += sum(draws.tokens[taken].tolist())
        position.offset = taken.stop
        position.digest = draws.window.digest
        start, end = draws.window.range_in_pass
        position.share = start + (end - start) * position.offset / len(draws)
        if position.offset == len(draws):
            self._leave(position, draws.window)

    def has_changed_at(self, position: DatasetPosition) -> bool:
        """Whether the window at a saved position has other examples now than it had then."""
        if not position.digest:
            return False
        draws = self._find(position)
        return draws is None or draws.window.digest != position.digest

    def prefetch_at(self, position: DatasetPosition) -> None:
        """Start to build the window that this position is in."""
        self.windows.prefetch(position.key, position.passes, position.window)

    def prefetch_after(self, position: DatasetPosition, window: Window) -> None:
        """Start to build the window that follows the position's own, which may be the first of the next pass."""
        if window.following:
            self.windows.prefetch(position.key, position.passes, window.following)
        else:
            self.windows.prefetch(position.key, position.passes + 1, ())

    def draws_per_example(self) -> float:
        """How much packing has shrunk the first pass, as far as that has been seen. Without packing this is 1."""
        draws, examples = map(sum, zip(*self._first_pass.values(), strict=True))
        return float(draws / examples)

    def _leave(self, position: DatasetPosition, window: Window) -> None:
        """Move a position from the end of its window to the start of the next, or of the next pass."""
        position.offset = 0
        position.window = window.following or ()
        following = self._find(position) if window.following else None
        if following:
            position.digest = following.window.digest
            return
        position.passes += 1
        position.epoch_passes += 1
        position.window = ()
        position.digest = ""
        position.share = 0.0

    def _find(self, position: DatasetPosition) -> WindowDraws | None:
        return self._draws_at(position.key, position.passes, position.window)

    def _arrange(self, key: int, pass_: int, start: Address) -> WindowDraws | None:
        window = self.windows.window(key, pass_, start)
        if window is None:
            return None
        draws = self._arrangement.draws(window)
        if pass_ == 0:
            self._first_pass[start] = (len(draws), len(window.numbers))
        return draws
