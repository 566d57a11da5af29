"""The checksum at the end of each cached file, by which damage is found before the file is used.

It follows the end of the Arrow stream, where no reader of Arrow looks.
"""

import io
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import xxhash

from tuning.cache.chunk_file import VERSION

_CHECKSUM_BYTES = 16
_BLOCK_BYTES = 1 << 18
# Every complete Arrow stream ends with these bytes.
_END_OF_STREAM = b"\xff\xff\xff\xff\x00\x00\x00\x00"


def append_checksum(path: Path) -> None:
    """Add to a finished file the hash of all its bytes."""
    with path.open("r+b") as file:
        file.write(_hash_of_start(file, path.stat().st_size))


def stored_checksum(path: Path) -> str:
    """Return the checksum at a file's end without verifying it, or "" if the file is missing or too short for one."""
    try:
        with path.open("rb", buffering=0) as file:
            file.seek(-_CHECKSUM_BYTES, io.SEEK_END)
            return file.read(_CHECKSUM_BYTES).hex()
    except OSError:
        return ""


def is_intact(path: Path) -> bool:
    """Return whether a file holds exactly what was written to it. This reads all of it."""
    with path.open("rb") as file:
        content_size = file.seek(0, io.SEEK_END) - _CHECKSUM_BYTES
        if content_size < 0:
            return False
        if _hash_of_start(file, content_size) == file.read():
            return True
        return _is_whole_chunk_of_another_version(file)


def is_as_written(path: Path, checksum: str) -> bool:
    """Return whether a file is there, is the one that had this checksum, and is intact."""
    try:
        return stored_checksum(path) == checksum and is_intact(path)
    except FileNotFoundError:
        return False


def _hash_of_start(file: BinaryIO, size: int) -> bytes:
    """Hash the first `size` bytes of a file, and leave it positioned after them."""
    file.seek(0)
    digest = xxhash.xxh3_128()
    for start in range(0, size, _BLOCK_BYTES):
        digest.update(file.read(min(_BLOCK_BYTES, size - start)))
    return digest.digest()


def _is_whole_chunk_of_another_version(file: BinaryIO) -> bool:
    """Return whether a file has no checksum because of its format's version, and not because it was cut short."""
    file.seek(-len(_END_OF_STREAM), io.SEEK_END)
    if file.read() != _END_OF_STREAM:
        return False
    file.seek(0)
    try:
        metadata = pa.ipc.open_stream(file).schema.metadata or {}
    except (OSError, pa.ArrowException):
        return False
    version = metadata.get(b"version", b"")
    return version.isdigit() and int(version) != VERSION
