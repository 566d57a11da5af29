"""A quick guess at how much data a config has, by which workers can be started before any file is opened."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from glob import iglob
from pathlib import Path
from typing import TYPE_CHECKING

from tuning.files import as_path, is_url

if TYPE_CHECKING:
    from tuning.spec.dataset import DataSetConfig

# The guess must take no time worth speaking of, however many files there are.
_MOST_FILES = 1000


def apparent_size(datasets: Iterable["DataSetConfig"]) -> int:
    """Add up the bytes of the first local files that these datasets name. What can't be seen at once counts for 0."""
    paths = [path for dataset in datasets for path in dataset.data_paths if not is_url(path)]
    size = 0
    with suppress(OSError, ValueError):  # Finding the sources will explain.
        for file in itertools.islice(_entries(paths), _MOST_FILES):
            size += file.stat().st_size
    return size


def _entries(paths: list[str]) -> Iterator[Path]:
    for path in map(as_path, paths):
        if path.is_dir():
            yield from path.rglob("*")
        elif path.exists():
            yield path
        else:
            yield from map(Path, iglob(str(path), recursive=True))  # noqa: PTH207
