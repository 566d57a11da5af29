"""One immutable Arrow file for each result, named by all that went into it, and memory-mapped."""

import json
import os
import re
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Self

import pyarrow as pa
import xxhash

from tuning.errors import file_errors
from tuning.handlers.code import package_digest

_OURS = re.compile(r"[0-9a-f]{32}\.(arrow|[0-9a-f]{32}\.partial)")
_END_OF_STREAM = b"\xff\xff\xff\xff\x00\x00\x00\x00"


@dataclass(frozen=True)
class Cache:
    folder: Path

    @classmethod
    def at(cls, folder: str | None) -> Self:
        users = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "tuning"
        return cls(Path(folder or os.environ.get("TUNING_CACHE") or users).expanduser().absolute())

    def file(self, key: object, make: Callable[[], Iterable[pa.RecordBatch]]) -> Path:
        """The file for `key`, which is written from `make()` if it is missing or was cut short."""
        name = xxhash.xxh3_128_hexdigest(json.dumps([_code(), key]).encode())
        path = self.folder / name[:2] / f"{name}.arrow"
        with file_errors(f"use the cache in {self.folder}", "Make room, or set `cache_dir` or TUNING_CACHE."):
            if not _is_whole(path):
                _write(path, make())
        return path

    def files(self) -> list[Path]:
        """Only those that the cache wrote, in case the folder holds others."""
        return [path for path in self.folder.glob("??/*") if _OURS.fullmatch(path.name)]


def read_batch(path: Path) -> pa.RecordBatch:
    """The first batch of a cached file. It stays mapped, but holds no file descriptor."""
    with file_errors(f"read {path}", "If the cache was cleared, start again."), pa.memory_map(str(path)) as file:
        return pa.ipc.open_stream(file).read_next_batch()


@cache
def _code() -> list[str]:
    return [package_digest(), *map(version, ("transformers", "tokenizers", "jinja2"))]


def _is_whole(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(_END_OF_STREAM)))
        return file.read() == _END_OF_STREAM


def _write(path: Path, batches: Iterable[pa.RecordBatch]) -> None:
    """By rename, so that processes that share the cache see a whole file or none."""
    rest = iter(batches)
    first = next(rest)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file, pa.ipc.new_stream(file, first.schema) as writer:
            writer.write_batch(first)
            for batch in rest:
                writer.write_batch(batch)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
