"""A stored chunk's bad rows."""

import json
from typing import NamedTuple

from tuning.sources.chunk import BadRow, Chunk
from tuning.sources.places import Place

_TEXT_LENGTH = 2000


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
