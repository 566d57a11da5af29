"""The bytes of a text file, or of some of its lines, and the decoding that every text format shares."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from tuning.errors import TuningError, file_errors
from tuning.files import open_binary
from tuning.sources.chunk import Place

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError)
_SAMPLE_BYTES = 1 << 20


@dataclass(frozen=True)
class Excerpt:
    path: Path
    data: bytes | None = None
    """Whole lines. None stands for all of the file, which is then read as it is needed."""
    offset: int = 0

    def place(self, line: int) -> Place:
        return Place(str(self.path), "line", line, self.offset, self.path)

    def lines(self) -> Iterator[str]:
        """Each with its own line end."""
        with self._open() as file:
            text = io.TextIOWrapper(file, "utf-8" if self.offset else "utf-8-sig", "surrogateescape", newline="")
            for number, line in enumerate(text, 1):
                if not _is_text(line):
                    raise TuningError(f"{self.place(number)}: not UTF-8 text. Save the file as UTF-8.")
                yield line

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with (
            file_errors(f"read {self.path}"),
            open_binary(self.path) if self.data is None else io.BytesIO(self.data) as raw,
        ):
            decompress = decompressor(raw.read(10))
            raw.seek(0)
            if self.offset or not decompress:
                yield raw
                return
            try:
                yield decompress(raw)
            except _DAMAGE as error:
                raise TuningError(f"can't decompress {self.path}: {error}. Copy or compress it again.") from error


def decompressor(head: bytes) -> Callable[[Any], Any] | None:
    """For a file that starts with `head`. The content decides, whatever the extension."""
    return next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, head)), None)


def read_head(path: Path, size: int) -> bytes:
    with file_errors(f"read {path}"), open_binary(path) as file:
        return file.read(size)


def compression_ratio(path: Path) -> float:
    """That of the file's first mebibyte."""
    head, size = read_head(path, _SAMPLE_BYTES), 0
    if decompress := decompressor(head):
        with suppress(*_DAMAGE), decompress(io.BytesIO(head)) as file:
            while size < 100 * _SAMPLE_BYTES and (block := file.read(1 << 16)):
                size += len(block)
    return size / len(head) if size else 1


def _is_text(line: str) -> bool:
    """Undecodable bytes come as surrogates, which can't be encoded. UTF-16 without a BOM shows as NULs."""
    try:
        return b"\0" not in line.encode()
    except UnicodeEncodeError:
        return False
