"""Paths that may be fsspec URLs, such as `s3://bucket/data`. What a network can make fail is tried again."""

import glob
import io
import os
import re
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from tuning.errors import TuningError, described

Result = TypeVar("Result")

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_LOCAL = "file://"
_PAUSES = (0.2, 0.5, 1, 2, 5, 10)
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, NotImplementedError, ValueError)
# A chunk, and the rest of its last line, in one request.
_REQUEST_BYTES = 5 << 18


def is_url(text: str) -> bool:
    return bool(_URL.match(text))


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def as_path(text: str) -> Path:
    """For a URL, a UPath, which has the methods of a Path."""
    if not is_url(text) or text.startswith(_LOCAL):
        return Path(os.path.expanduser(text.removeprefix(_LOCAL)))  # noqa: PTH111 (pathlib's raises on `~nobody`)
    from upath import UPath

    try:
        path = UPath(text)
        path.fs.invalidate_cache()  # fsspec remembers listings for as long as the process lives.
    except Exception as error:
        hint = " For S3, install this package with its extra `s3`." * text.startswith("s3")
        raise TuningError(f"can't open {text}: {described(error)}.{hint}") from error
    return cast(Path, path)


def retried(path: Path, action: Callable[[], Result]) -> Result:
    """Do something at `path`. If it is remote and the error lasts, that is raised as an OSError."""
    if not is_remote(path):
        return action()
    pauses = iter(_PAUSES)
    while True:
        try:
            return action()
        except TuningError:
            raise
        except Exception as error:
            if _is_lasting(_real(error)) or (pause := next(pauses, None)) is None:
                raise OSError(described(_real(error))) from error
            time.sleep(pause)


def _real(error: BaseException) -> BaseException:
    """Over HTTP, fsspec calls any failure a missing file."""
    cause = error.__cause__
    from_http = type(cause).__module__.startswith("aiohttp") and getattr(cause, "status", None) != 404
    return cause if cause and from_http and isinstance(error, FileNotFoundError) else error


def _is_lasting(error: BaseException) -> bool:
    status = getattr(error, "status", None)
    refused = isinstance(status, int) and 400 <= status < 500 and status not in (408, 429)
    return refused or isinstance(error, _LASTING) or "Credentials" in type(error).__name__


def kind_of(path: Any) -> str | None:
    """Whether it is a "file" or a "directory". None if there is nothing.

    fsspec's own `exists`, `isdir`, `glob` and `walk` take a failed request for an empty answer, and would lose files.
    """
    if not is_remote(path):
        return "directory" if path.is_dir() else "file" if path.exists() else None

    def ask() -> str | None:
        try:
            return "directory" if path.fs.info(path.path)["type"] == "directory" else "file"
        except FileNotFoundError as error:
            if _real(error) is not error:
                raise
            return None

    return retried(path, ask)


def children(folder: Any) -> list[tuple[Path, bool]]:
    """In name order, each with whether it is a folder."""
    if not is_remote(folder):
        return [(path, path.is_dir()) for path in sorted(folder.iterdir())]
    entries = retried(folder, lambda: folder.fs.ls(folder.path, detail=True))
    # An object store may list a folder's marker as an entry of that folder.
    named = [(entry["name"].rstrip("/"), entry["type"] == "directory") for entry in entries]
    own = folder.path.strip("/")
    return [
        (folder / name.rpartition("/")[2], is_folder) for name, is_folder in sorted(named) if name.strip("/") != own
    ]


def matching(pattern: Path) -> list[Path]:
    """What a glob matches, in order."""
    if not is_remote(pattern):
        return sorted(map(Path, glob.iglob(str(pattern), recursive=True)))  # noqa: PTH207
    start = next((at for at, part in enumerate(pattern.parts) if glob.has_magic(part)), None)
    if not start or kind_of(folder := pattern.parents[len(pattern.parts) - start - 1]) != "directory":
        return []
    return sorted(_matching(folder, *pattern.parts[start:]), key=lambda path: path.parts)


def _matching(folder: Path, first: str, *rest: str) -> Iterator[Path]:
    if first == "**":
        yield from _matching(folder, *rest or "*")
    for path, is_folder in children(folder):
        if fnmatchcase(path.name, first) and path.name.startswith(".") <= first.startswith("."):
            deeper = (first, *rest) if first == "**" else rest
            yield from [path] if not deeper else _matching(path, *deeper) if is_folder else []


def identity(path: Path) -> str:
    """The same for all names of a file."""
    return str(path).rstrip("/") if is_remote(path) else str(path.resolve())


def size_of(path: Path) -> int:
    remote: Any = path
    size = retried(path, lambda: remote.fs.info(remote.path)["size"]) if is_remote(path) else path.stat().st_size
    if size is None:
        raise TuningError(f"the server doesn't say how large {path} is, so it can't be read in parts. Download it.")
    return int(size)


def open_binary(path: Path) -> BinaryIO:
    return io.BufferedReader(_RemoteFile(path), _REQUEST_BYTES) if is_remote(path) else path.open("rb")


class _RemoteFile(io.RawIOBase):
    """Each read is a request of its own, so that one that fails loses no place in the file."""

    def __init__(self, path: Any) -> None:
        self._path, self._position = path, 0
        self._file = retried(path, lambda: path.fs.open(path.path, "rb", cache_type="none"))
        self._size = getattr(self._file, "size", None) or size_of(path)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._position)
        data = retried(self._path, lambda: self._fetch(count)) if count > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        if file := vars(self).get("_file"):
            file.close()
        super().close()

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""

    def _fetch(self, count: int) -> bytes:
        self._file.seek(self._position)
        if len(data := self._file.read(count)) < count:
            raise OSError(f"got {len(data):,} of {count:,} bytes")
        return bytes(data[:count])
