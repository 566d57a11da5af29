"""Plain text files."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tuning.limits import ROW_BYTES, row_too_large
from tuning.sources.excerpts import Excerpt
from tuning.sources.places import Place
from tuning.sources.records import Record, byte_length
from tuning.spec.choices import TextUnit

_LINE_END = re.compile(r"\r{1,2}\n|\r")


@dataclass(frozen=True)
class PlainText:
    unit: TextUnit

    @property
    def by_line(self) -> bool:
        return self.unit == "line"

    def records(self, excerpt: Excerpt) -> Iterator[Record]:
        if self.unit == "file":
            yield from _joined(excerpt.place(1), _blocks(excerpt))
            return
        for filled, run in itertools.groupby(enumerate(excerpt.lines(), 1), lambda entry: not entry[1].isspace()):
            for number, line in run if filled else ():
                rest = () if self.by_line else (more for _, more in run)
                yield from _joined(excerpt.place(number), itertools.chain([line], rest))


def _blocks(excerpt: Excerpt) -> Iterator[str]:
    lines = excerpt.lines()
    return iter(lambda: "".join(_up_to(lines, 1 << 16)), "")


def _up_to(lines: Iterator[str], size: int) -> Iterator[str]:
    for line in lines:
        yield line
        if (size := size - len(line)) <= 0:
            return


def _joined(place: Place, pieces: Iterable[str]) -> Iterator[Record]:
    """One row, unless it is blank. Its line ends become line feeds, and the last one goes."""
    kept, size = [], 0
    for piece in pieces:
        kept.append(_LINE_END.sub("\n", piece) if "\r" in piece else piece)
        if (size := size + byte_length(kept[-1])) > ROW_BYTES + 1:
            raise row_too_large(place, "Split it, or choose a smaller `text_unit`.")
    if (text := "".join(kept).removesuffix("\n")).strip():
        yield Record.of(place, {"text": text})
