"""The split of a stream, whose rows aren't all known, and the rows that it is evaluated on."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import xxhash
from numpy.typing import NDArray

from tuning.errors import located
from tuning.examples import Ints
from tuning.handlers.pipeline import group_of
from tuning.order.split import split_points
from tuning.sources.chunk import Chunk, Place, Row
from tuning.sources.dataset import Source
from tuning.spec.dataset import Split
from tuning.store import Storer
from tuning.stored import Stored, joined_index
from tuning.summary import empty_side

EVALUATED_ROWS = 1000

Mask = NDArray[np.bool]


@dataclass(frozen=True)
class Holdout:
    """A group is held out if it falls below the share, or is among those that were counted off the start."""

    seed: int
    held_share: float = 0
    train_share: float = 1
    counted: Ints = field(default_factory=lambda: np.empty(0, np.uint64))

    def holds(self, groups: Ints) -> Mask:
        return (split_points(groups, self.seed) < self.held_share) | np.isin(groups, self.counted)

    def trains(self, groups: Ints) -> Mask:
        # Rounded, so that shares such as 0.7 and 0.3 leave no gap.
        return ~self.holds(groups) & (split_points(groups, self.seed) < round(self.held_share + self.train_share, 9))


def find_holdout(source: Source, storer: Storer, seed: int) -> Holdout:
    config = source.dataset
    split = config.split or Split(train=1)
    train_share = (split.train or 1) if config.trains else 0
    if split.validation <= 1:
        return Holdout(seed, split.validation, train_share)
    chunks, count = first_rows(map(storer.store, source.chunks()), int(split.validation))
    return Holdout(seed, 0, train_share, np.unique(joined_index(chunks)["group"][:count]))


def first_rows(chunks: Iterable[Stored], limit: int) -> tuple[list[Stored], int]:
    """As many chunks as give `limit` rows, and the number of those rows' examples."""
    taken, rows = [], 0
    for chunk in chunks:
        taken.append(chunk)
        rows += int(chunk.index["rows"].sum())
        if rows >= limit:
            break
    return taken, int((joined_index(taken)["rows"].cumsum() <= limit).sum())


def held_chunks(source: Source, holdout: Holdout) -> Iterator[Chunk]:
    """Only the held-out rows, in the order of the files. The others are parsed, but not tokenized."""
    config, rows_read, found = source.dataset, 0, False
    group_by = config.split.group_by if config.split else None
    for chunk in source.chunks():
        rows = list(chunk.rows())
        held = holdout.holds(np.array([_group(place, row, group_by) for place, row in rows], np.uint64))
        rows_read += len(rows)
        if held.any():
            found, digest = True, xxhash.xxh3_128_hexdigest(chunk.digest().encode() + held.tobytes())
            yield _Selection(list(itertools.compress(rows, held)), digest)
    if not found:
        with located(f"dataset {config.name!r}"):
            raise empty_side("validation", f"its {rows_read:,} rows")


def _group(place: Place, row: Row, group_by: str | None) -> int:
    with located(place):
        return group_of(row, group_by)


@dataclass(frozen=True)
class _Selection:
    selected: list[tuple[Place, Row]]
    content: str
    size = 0

    def digest(self) -> str:
        return self.content

    def rows(self) -> Iterator[tuple[Place, Row]]:
        return iter(self.selected)
