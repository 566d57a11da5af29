"""Compressed files. The content decides, whatever the extension."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from tuning.errors import TuningError, file_errors
from tuning.files import open_binary

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError)
_MAGIC_BYTES = 10
_SAMPLE_BYTES = 1 << 20


@contextmanager
def decompressed(path: Path) -> Iterator[tuple[BinaryIO, bool]]:
    """The file's content, and whether it is compressed."""
    with file_errors(f"read {path}"), open_binary(path) as raw:
        decompress = _decompressor(raw.read(_MAGIC_BYTES))
        raw.seek(0)
        if not decompress:
            yield raw, False
            return
        try:
            yield decompress(raw), True
        except _DAMAGE as error:
            raise TuningError(f"can't decompress {path}: {error}. Copy or compress it again.") from error


def compression_ratio(path: Path) -> float:
    """That of the file's first mebibyte."""
    with file_errors(f"read {path}"), open_binary(path) as raw:
        head, size = raw.read(_SAMPLE_BYTES), 0
    if decompress := _decompressor(head):
        with suppress(*_DAMAGE), decompress(io.BytesIO(head)) as file:
            while size < 100 * _SAMPLE_BYTES and (block := file.read(1 << 16)):
                size += len(block)
    return size / len(head) if size else 1


def _decompressor(head: bytes) -> Callable[[Any], Any] | None:
    return next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, head)), None)
