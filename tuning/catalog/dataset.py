"""What the three kinds of dataset have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tuning.cache.store import ExampleStore
from tuning.catalog.split import Cuts
from tuning.catalog.tally import Tally
from tuning.catalog.windows import Windows
from tuning.sources.dataset import Source
from tuning.spec.dataset import DataSetConfig
from tuning.transform.recipe import Recipe

TRAIN = "train"
VALIDATION = "validation"


@dataclass(frozen=True)
class FoundDataset:
    """A dataset whose files have been found, but not yet read."""

    config: DataSetConfig
    recipe: Recipe
    source: Source
    validation_source: Source
    """The validation data that it has in files of their own. There may be none."""


@dataclass(frozen=True)
class Member:
    """A dataset's part in the mix of one side of the split."""

    config: DataSetConfig
    digests: dict[str, str]
    """Hashes of its content, by which a cursor knows it again."""
    windows: Windows
    as_cut_in_0_1: "Callable[[], Member] | None" = None
    """For a stream from the Hub, this gives the member in whose parts and windows the cursors of release 0.1 count."""
    store: ExampleStore | None = None
    """All of the dataset's examples, before the split and the cleaning. A stream never has them."""
    cuts: Cuts | None = None
    has_origins: bool = True
    """Whether the places of its examples are those of their rows. An export's aren't."""


class Dataset(Protocol):
    """A dataset that is open."""

    @property
    def config(self) -> DataSetConfig: ...

    @property
    def tally(self) -> Tally:
        """What came of its rows. For a stream, that covers the rows that have been read so far."""

    def has(self, split: str) -> bool:
        """Whether it has examples on this side of the split."""

    def members(self, split: str) -> list[Member]:
        """What it adds to the mix of a side that it has. Only an export can add more than one member."""
