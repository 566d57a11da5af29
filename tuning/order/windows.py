"""One dataset's order: pass after pass, each made of windows that can be rebuilt on their own."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tuning.examples import Ints
from tuning.log import log
from tuning.order.packing import pack
from tuning.order.shuffle import permutation


@dataclass(frozen=True)
class Window:
    """A run of draws. A draw is one example, or the examples of one pack."""

    examples: Ints
    bounds: Ints
    """Draw `i` is `examples[bounds[i]:bounds[i + 1]]`."""
    costs: Ints
    """What each draw counts for in the mix."""

    def __len__(self) -> int:
        return len(self.costs)

    def __getitem__(self, offset: int) -> Ints:
        return self.examples[self.bounds[offset] : self.bounds[offset + 1]]


class Windows(Protocol):
    @property
    def per_pass(self) -> int: ...

    @property
    def cost(self) -> int:
        """Of one pass."""

    def window(self, pass_: int, index: int) -> Window:
        """Never empty."""


@dataclass(frozen=True)
class PreparedWindows:
    """A dataset whose examples are all known: each pass is one window."""

    examples: Ints
    lengths: Ints
    costs: Ints
    pack_length: int | None
    shuffle_key: tuple[int, ...] | None
    per_pass = 1

    @property
    def cost(self) -> int:
        return int(self.costs.sum())

    def window(self, pass_: int, index: int) -> Window:
        order = self._shuffled(len(self.examples), "examples", pass_, index)
        draws: Ints = np.arange(len(order))
        if self.pack_length:
            packs = pack(self.lengths[order], self.pack_length)
            draws = self._shuffled(packs.max() + 1, "packs", pass_, index)[packs]
        order = order[np.argsort(draws, kind="stable")]
        bounds = np.concatenate([[0], np.cumsum(np.bincount(draws))])
        return Window(self.examples[order], bounds, np.add.reduceat(self.costs[order], bounds[:-1], dtype=np.int64))

    def _shuffled(self, size: int, *key: int | str) -> Ints:
        return np.arange(size) if self.shuffle_key is None else permutation(size, *self.shuffle_key, *key)


@dataclass
class ExportedWindows:
    """An export: each of its epochs is a pass, as it was written. Further passes shuffle those epochs."""

    name: str
    sizes: list[int]
    shuffle_key: tuple[int, ...] | None
    per_pass = 1
    _warned: bool = False

    @property
    def cost(self) -> int:
        return self.sizes[0]

    def window(self, pass_: int, index: int) -> Window:
        laps, epoch = divmod(pass_, len(self.sizes))
        size = self.sizes[epoch]
        order = permutation(size, *self.shuffle_key, pass_) if laps and self.shuffle_key else np.arange(size)
        if laps and not self._warned:
            self._warned = True
            log.warning(
                f"{self.name}: the export holds {len(self.sizes)} epoch(s). Later ones repeat its examples, and may "
                "differ from those of its config. To reproduce more, export with a higher --epochs."
            )
        return Window(sum(self.sizes[:epoch]) + order, np.arange(size + 1), np.ones(size, np.int64))
