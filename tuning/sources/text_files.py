"""Plain text files."""

import itertools
from collections.abc import Iterator

from tuning.sources.chunk import Record
from tuning.sources.excerpts import Excerpt
from tuning.spec.dataset import TextUnit


def read_text(excerpt: Excerpt, unit: TextUnit) -> Iterator[Record]:
    numbered = enumerate((line.rstrip("\r\n") for line in excerpt.lines()), 1)
    if unit == "file":
        yield Record.of(excerpt.place(1), {"text": "\n".join(line for _, line in numbered)})
        return
    for filled, run in itertools.groupby(numbered, lambda entry: bool(entry[1].strip())):
        for number, text in _rows(run, unit) if filled else ():
            yield Record.of(excerpt.place(number), {"text": text})


def _rows(run: Iterator[tuple[int, str]], unit: TextUnit) -> Iterator[tuple[int, str]]:
    """From a run of lines with no blank one among them."""
    for number, line in run:
        yield number, line if unit == "line" else "\n".join([line, *(more for _, more in run)])
