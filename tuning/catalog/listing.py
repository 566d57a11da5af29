"""Lists of dropped rows, for reports and exports: the bad rows, and the rows that match another."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import IO, Any, Generic, NamedTuple, TypeVar

from tuning.cache.chunk_file import Reject
from tuning.errors import file_errors
from tuning.sources.places import LineCounter, Place

_BYTES_IN_MEMORY = 1 << 20


class Match(NamedTuple):
    """A row that was dropped because it matches another row."""

    place: Place
    reason: str
    matches: Place
    """The place of the other row."""
    words: str
    """The words that the row shares with a benchmark, if that is why it was dropped."""
    similarity: float | None = None
    """How similar the two rows are, if that is why it was dropped."""


Entry = TypeVar("Entry", Reject, Match)


class Listing(Generic[Entry]):
    """The dropped rows of one dataset. They are kept in a temporary file, since a stream may have any number."""

    def __init__(self) -> None:
        self.first: Entry | None = None
        """The first entry that was added, if there is any."""

    def extend(self, entries: Iterable[Entry]) -> None:
        """Add entries to the end of the list."""
        with file_errors("list a dropped row in a temporary file", "Make room, or set TMPDIR."):
            self._file.seek(0, os.SEEK_END)
            for entry in entries:
                if self.first is None:
                    self.first = entry
                given = {name: value for name, value in entry._asdict().items() if value is not None}
                self._file.write(json.dumps(given) + "\n")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yield each entry as an export lists it, with its places as files and line or row numbers."""
        counter = LineCounter()
        self._file.seek(0)
        while line := self._file.readline():
            entry = json.loads(line)
            place = counter.as_json(Place(*entry.pop("place")))
            if "matches" in entry:
                entry["matches"] = counter.as_json(Place(*entry["matches"]))
            yield place | entry

    @cached_property
    def _file(self) -> IO[str]:
        return tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY, "w+")
