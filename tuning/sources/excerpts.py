"""The text of a file, or of some of its lines."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TextIO

from tuning.limits import ROW_BYTES, row_too_large
from tuning.sources.compression import decompressed
from tuning.sources.encoding import KEEP_DAMAGE, Encoding
from tuning.sources.places import Place
from tuning.sources.records import byte_length

BOM = "\ufeff"


@dataclass(frozen=True)
class Excerpt:
    file: str
    encoding: Encoding
    data: bytes | None = None
    """Whole lines. None stands for all of the file, which is then read as it is needed."""
    offset: int = 0

    def place(self, line: int) -> Place:
        return Place(self.file, "line", line, self.offset)

    def lines(self) -> Iterator[str]:
        """Each with its own line end. Any may start with a BOM, where files were joined."""
        with self.open() as text:
            for number, line in enumerate(iter(partial(text.readline, ROW_BYTES + 3), ""), 1):
                if 4 * len(line) > ROW_BYTES and byte_length(line.rstrip("\r\n")) > ROW_BYTES:
                    raise row_too_large(self.place(number))
                yield self.encoding.mended(line.removeprefix(BOM) or "\n")

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """What is read from it is yet to be `mended`."""
        content = decompressed(self.encoding.path) if self.data is None else nullcontext((io.BytesIO(self.data), False))
        with content as (file, _):
            yield io.TextIOWrapper(file, self.encoding.name, KEEP_DAMAGE, newline="")
