"""Compressed files. Their first bytes tell the compression, whatever their extension."""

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
from tuning.sources.binary import open_binary

_Decompressor = Callable[[Any], Any]

_DECOMPRESSORS: dict[bytes, _Decompressor] = {
    rb"\x1f\x8b": gzip.open,
    # A text could start with "BZh", so the marker of the first block, or of the end, must follow.
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    # The second form is a skippable frame, with which pzstd starts its files.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_MAGIC_BYTES = 10
_DECOMPRESSION_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)
_SAMPLE_BYTES = 1 << 20
_MOST_DECOMPRESSED_BYTES = 100 * _SAMPLE_BYTES
_BLOCK_BYTES = 1 << 16


@contextmanager
def decompressed(path: Path) -> Iterator[tuple[BinaryIO, bool]]:
    """Open a file that may be compressed. This gives its content, and whether it is compressed."""
    with file_errors(f"read {path}"), open_binary(path) as raw:
        decompress = _find_decompressor(raw.read(_MAGIC_BYTES))
        raw.seek(0)
        if decompress is None:
            yield raw, False
            return
        try:
            yield decompress(raw), True
        except _DECOMPRESSION_ERRORS as error:
            raise TuningError(f"can't decompress {path}: {error}. Copy or compress it again.") from error


def compression_ratio(path: Path) -> float:
    """Estimate how many times larger a file is once decompressed, from its first mebibyte."""
    with file_errors(f"read {path}"), open_binary(path) as raw:
        head = raw.read(_SAMPLE_BYTES)
    decompress = _find_decompressor(head)
    if decompress is None:
        return 1
    size = 0
    # The sample usually ends in the middle of the stream, which is an error to the decompressor.
    with suppress(*_DECOMPRESSION_ERRORS), decompress(io.BytesIO(head)) as file:
        while block := file.read(_BLOCK_BYTES):
            size += len(block)
            if size >= _MOST_DECOMPRESSED_BYTES:
                break
    return size / len(head) if size else 1


def _find_decompressor(head: bytes) -> _Decompressor | None:
    for magic, decompress in _DECOMPRESSORS.items():
        if re.match(magic, head):
            return decompress
    return None
