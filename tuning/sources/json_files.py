"""JSON Lines, and JSON files that hold an array of rows."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from tuning.sources.chunk import Place, Record, broken_json
from tuning.sources.text_files import lines

_SPACE = re.compile(r"[ \t\r\n]*")


def read_json(path: Path) -> Iterator[Record]:
    """The content, not the extension, tells which of the two a file is."""
    first = next(filter(None, map(str.strip, lines(path))), "")
    if first.startswith("[") or first == "{":
        return _read_document(path)
    numbered = enumerate(lines(path), 1)
    return (Record(Place(str(path), "line", number), line.rstrip()) for number, line in numbered if line.strip())


def _read_document(path: Path) -> Iterator[Record]:
    text = "".join(lines(path))
    line, counted = 1, 0
    try:
        for start, end in _row_spans(text):
            line, counted = line + text.count("\n", counted, start), start
            yield Record(Place(str(path), "line", line), text[start:end])
    except (ValueError, RecursionError) as error:
        raise broken_json(Place(str(path), "line", getattr(error, "lineno", line)), error) from error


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
