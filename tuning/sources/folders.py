"""Which files of a folder are data, and which belong to a split."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from tuning.errors import TuningError, listed, unknown
from tuning.files import children, identity, kind_of, retried
from tuning.log import log
from tuning.sources.paths import FORMATS, extension
from tuning.sources.split_names import others_than_train, splits_of
from tuning.spec.dataset import DataSetConfig

_LOCK = re.compile(r"~\$.*|.*\.lock")
_NOT_DATA = re.compile(
    r"readme([._-][a-z]{2}([_-][a-z]+)?)?(\.\w+)?|licen[cs]e(\.\w+)?|dataset_(info|infos|dict)\.json|state\.json|_SUCCESS",
    re.IGNORECASE,
)
_BOOKKEEPING = ("__MACOSX", "_temporary", "_delta_log", "_spark_metadata")
_LISTED = 5


def in_folder(folder: Path, dataset: DataSetConfig, split: str | None) -> list[Path]:
    """From one that is laid out in splits, only the files of `split`, if given."""
    if saved := _saved_files(folder, split):
        return saved
    entries, data = _listing(folder, dataset)
    if not data:
        raise TuningError(f"{folder} holds no data file ({', '.join(FORMATS)}). For other files, set `builder`.")
    chosen = _of_split(folder, data, split) if split else data
    skipped = sorted(set(entries) - set(chosen), key=lambda file: (file.name.startswith("."), file))
    if skipped and split in (None, dataset.dataset_split_name):
        names = listed(map(str, skipped[:_LISTED])) + f" and {len(skipped) - _LISTED} more" * (len(skipped) > _LISTED)
        log.info(f"{dataset.name}: reading {len(chosen)} of the files in {folder}, not {names}")
    return [folder.joinpath(*file.parts) for file in chosen]


def has_test_split(folder: Path, dataset: DataSetConfig) -> bool:
    if splits := _read_saved(folder / "dataset_dict.json", "splits"):
        return "test" in splits
    _, data = _listing(folder, dataset)
    return "test" in others_than_train(data).values()


def is_lock(file: Path) -> bool:
    """Excel leaves one beside an open workbook, with the same extension."""
    return bool(_LOCK.fullmatch(file.name))


def visible_files(folder: Path) -> list[Path]:
    return [path for path in _entries(folder, set()) if not _is_hidden(path)]


def _entries(folder: Path, visited: set[str]) -> Iterator[Path]:
    """Its files, and its hidden folders. Links are followed, each to a folder once."""
    visited.add(identity(folder))
    for path, is_folder in children(folder):
        if not is_folder or _is_hidden(path):
            yield path
        elif identity(path) not in visited:
            yield from _entries(path, visited)


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(".") or path.name in _BOOKKEEPING


def _listing(folder: Path, dataset: DataSetConfig) -> tuple[list[Path], list[Path]]:
    """All that it holds, and the data among that, relative to it."""
    entries = [Path(*path.parts[len(folder.parts) :]) for path in _entries(folder, set())]
    return entries, [name for name in entries if _is_data(name, dataset)]


def _is_data(file: Path, dataset: DataSetConfig) -> bool:
    is_other = _is_hidden(file) or is_lock(file) or _NOT_DATA.fullmatch(file.name)
    return not is_other and bool(dataset.builder or extension(file) in FORMATS)


def _saved_files(folder: Path, split: str | None) -> list[Path]:
    """Those that `save_to_disk` lists. Beside them there may be the caches of `map`, which hold the rows again."""
    if not (splits := _read_saved(folder / "dataset_dict.json", "splits")):
        return [folder / name for name in _read_saved(folder / "state.json", "_data_files")]
    if split and split not in splits and (split != "train" or len(splits) > 1):
        raise TuningError(f"{folder}: {unknown('split', split, splits)} Name one as `dataset_split_name`.")
    return [
        file for name in ([split] if split in splits else splits) for file in _saved_files(folder / str(name), None)
    ]


def _read_saved(path: Path, key: str) -> list[str]:
    if kind_of(path) != "file":
        return []
    try:
        names = json.loads(retried(path, path.read_bytes))[key]
        return [Path(name["filename"] if isinstance(name, dict) else name).name for name in names]
    except (ValueError, LookupError, TypeError):  # It is someone else's file of that name.
        return []


def _of_split(folder: Path, files: list[Path], split: str) -> list[Path]:
    if split == "train":
        others = others_than_train(files)
        return [file for file in files if file not in others]
    splits = splits_of(files, split)
    if chosen := [file for file in files if splits.get(file) == split]:
        return chosen
    raise TuningError(f"{folder}: {unknown('split', split, dict.fromkeys(splits.values()))}")
