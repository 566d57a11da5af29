"""JSON Lines, and JSON files that hold an array of rows."""

import itertools
import json
import re
from collections.abc import Iterator

from tuning.sources.chunk import Record, broken_json, byte_length
from tuning.sources.excerpts import Excerpt

_SPACE = re.compile(r"[ \t\r\n]*")


def read_json(excerpt: Excerpt) -> Iterator[Record]:
    if not excerpt.offset and is_document(next(filter(str.strip, excerpt.lines()), "")):
        return _read_document(excerpt)
    numbered = enumerate(excerpt.lines(), 1)
    return (
        Record(excerpt.place(number), line.rstrip(), byte_length(line)) for number, line in numbered if line.strip()
    )


def is_document(start: str) -> bool:
    """Whether a file that starts so is other than JSON Lines. The content tells, not the extension."""
    return bool(re.match(r"\s*(\[|\{[ \t]*([\r\n]|$))", start))


def _read_document(excerpt: Excerpt) -> Iterator[Record]:
    text = "".join(excerpt.lines())
    line, counted = 1, 0
    try:
        for start, end in _row_spans(text):
            line, counted = line + text.count("\n", counted, start), start
            yield Record(excerpt.place(line), text[start:end], byte_length(text[start:end]))
    except (ValueError, RecursionError) as error:
        raise broken_json(excerpt.place(getattr(error, "lineno", line)), error) from error


def _row_spans(text: str) -> Iterator[tuple[int, int]]:
    """Where the rows stand in one array, or in a run of objects that each take several lines."""
    decoder = json.JSONDecoder()
    position = _after(text, 0)
    in_array = text.startswith("[", position)
    if in_array:
        position = _after(text, position, "[")
    for index in itertools.count():
        if text.startswith("]", position) if in_array else position == len(text):
            break
        start = _after(text, position, "," if in_array and index else "")
        _, end = decoder.raw_decode(text, start)
        yield start, end
        position = _after(text, end)
    if in_array and (rest := _after(text, position, "]")) < len(text):
        raise json.JSONDecodeError("More text follows the array", text, rest)


def _after(text: str, position: int, expected: str = "") -> int:
    """Step over the `expected` punctuation and any space after it."""
    if not text.startswith(expected, position):
        raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
    space = _SPACE.match(text, position + len(expected))
    return space.end() if space else position
