"""Notice that a file has changed during a run. Its parts would no longer fit together, and rows would be lost."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from tuning.errors import TuningError, Unskippable, file_errors
from tuning.files import is_remote, size_and_version
from tuning.sources.signatures import signature


class Stamp(NamedTuple):
    """What a file's metadata said before the file was first read."""

    path: Path
    size: int
    version: str
    """A text that changes whenever the file is written."""
    change_time: int
    """The ctime of a local file, in nanoseconds. A copy of the file has another."""
    signature: str
    """A text by which a later run knows the file to be unchanged. It is empty if only reading the file can tell."""

    @classmethod
    def of(cls, path: Path) -> Self:
        """Return the stamp that a file has now."""
        with file_errors(f"read {path}"):
            return cls(path, *size_and_version(path), _change_time(path), signature(path, time.time_ns()))

    def check(self) -> None:
        """Raise an error if the file has been written since the stamp was taken."""
        with file_errors(f"read {self.path}"):
            is_unchanged = size_and_version(self.path) == (self.size, self.version)
        if not is_unchanged:
            raise Unskippable(f"{self.path} has changed while it was being read. Work on a copy that stays as it is.")

    def is_within_reach(self) -> bool:
        """Whether this process, which may be on another machine, finds the very file that was stamped."""
        try:
            self.check()
            return _change_time(self.path) == self.change_time
        except (OSError, TuningError):
            return False


def _change_time(path: Path) -> int:
    if is_remote(path):
        return 0
    return path.stat().st_ctime_ns


@contextmanager
def checked_afterwards(stamps: Sequence[Stamp]) -> Iterator[None]:
    """Check the stamps once a block has read their files, since a check before it would miss a change during it.

    They are checked if the block fails too: a file that was rewritten under its reader looks like a broken one.
    """
    try:
        yield
    except Exception:
        check_all(stamps)
        raise
    check_all(stamps)


def check_all(stamps: Sequence[Stamp]) -> None:
    """Raise an error if any of these files has been written since its stamp was taken."""
    for stamp in stamps:
        stamp.check()
