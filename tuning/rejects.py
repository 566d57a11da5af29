"""The bad rows that `on_bad_row: skip` left out."""

import json
import tempfile
from collections.abc import Iterator
from functools import cached_property
from typing import IO, Any, NamedTuple

from tuning.errors import file_errors
from tuning.sources.chunk import BadRow, Chunk
from tuning.sources.places import LineCounter, Place

_TEXT_LENGTH = 2000
_BYTES_IN_MEMORY = 1 << 20


class Reject(NamedTuple):
    place: Place
    reason: str
    text: str
    """The start of the row."""


def find_rejects(chunk: Chunk, noted: list[tuple[int, str]]) -> list[Reject]:
    """The cache knows no paths, so it notes a reject by its number in its chunk."""
    reasons = dict(noted)
    rows = ((at, place, row) for at, (place, row) in enumerate(chunk.rows() if reasons else ()) if at in reasons)
    return [Reject(place, reasons[at], _text(row)[:_TEXT_LENGTH]) for at, place, row in rows]


def _text(row: object) -> str:
    return row.text if isinstance(row, BadRow) else json.dumps(row, ensure_ascii=False, default=str)


class Rejects:
    """Those of one dataset. They wait in a temporary file, since a stream may have any number."""

    def __init__(self) -> None:
        self.first: Reject | None = None

    def extend(self, rejects: list[Reject]) -> None:
        for reject in rejects:
            self.first = self.first or reject
            with file_errors("note a bad row in a temporary file", "Make room, or set TMPDIR."):
                self._file.seek(0, 2)
                self._file.write(json.dumps(reject) + "\n")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """As `rejects.jsonl` lists them."""
        counter = LineCounter()
        self._file.seek(0)
        for where, reason, text in map(json.loads, self._file):
            place = Place(*where)
            yield {"file": place.file, place.unit: counter.number(place), "reason": reason, "text": text}

    @cached_property
    def _file(self) -> IO[str]:
        return tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY, "w+")
