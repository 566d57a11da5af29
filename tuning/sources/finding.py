"""From a dataset's keys to the source of its rows, and to that of its own validation data."""

import itertools
from dataclasses import replace
from pathlib import Path

from tuning.errors import TuningError, file_errors
from tuning.files import as_path, identity, is_url, kind_of, matching
from tuning.log import log
from tuning.sources.dataset import Source
from tuning.sources.folders import has_test_split, in_folder, is_lock
from tuning.sources.paths import is_repository
from tuning.sources.split_names import others_than_train
from tuning.spec.dataset import DataSetConfig


def find_sources(dataset: DataSetConfig, streaming: bool = False) -> tuple[Source, Source]:
    """The second may be empty. No file is in both."""
    main, held = _source(dataset, dataset.data_paths, dataset.dataset_split_name), _validation(dataset)
    if dataset.revision and not main.repositories + held.repositories and not dataset.builder:
        raise TuningError("`revision` is for dataset repositories, and these are plain files. Remove it.")
    held_files = {identity(file) for file in held.files}
    files = [file for file in main.files if identity(file) not in held_files]
    repositories = [
        path for path in main.repositories if path not in held.repositories or (held.split or "train") != main.split
    ]
    if not files and not repositories:
        raise TuningError("its validation data is all of its data. Name other data, or hold out a part with `split`.")
    if len(files) + len(repositories) < len(main.files) + len(main.repositories):
        log.info(f"{dataset.name}: `data_paths` matches its validation data too, which is left out of training")
    if dataset.trains and (others := others_than_train(_relative(files))):
        first, split = next(iter(others.items()))
        log.warning(
            f"{dataset.name}: its paths match {first}, named as a {split} split, which is trained with the others"
        )
    return Source(dataset, main.split, repositories, files, streaming), replace(held, streaming=streaming)


def all_files(dataset: DataSetConfig) -> Source:
    """Whatever split their names give. Of a repository it is the test split, which is what a benchmark scores."""
    repositories = [path for path in dataset.data_paths if is_repository(path, dataset)]
    files = _source(dataset, [path for path in dataset.data_paths if path not in repositories], None).files
    return Source(dataset, "test", repositories, files)


def _relative(files: list[Path]) -> list[Path]:
    """Without the folders that they all share."""
    levels = zip(*(file.parent.parts for file in files), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return [Path(*file.parts[shared:]) for file in files]


def _validation(dataset: DataSetConfig) -> Source:
    """Where the config says nothing of validation, it is the test split of the folders and repositories."""
    name = dataset.validation_split_name
    if dataset.holds_out or dataset.split or dataset.dataset_split_name == "test" or "split" in dataset.load_kwargs:
        return _source(dataset, dataset.validation_paths or (dataset.data_paths if name else []), name)
    paths = [path for path in dataset.data_paths if is_repository(path, dataset) or _has_test_folder(path, dataset)]
    return replace(_source(dataset, paths, "test"), is_optional=True)


def _has_test_folder(path: str, dataset: DataSetConfig) -> bool:
    with file_errors(f"list {path}"):
        return kind_of(folder := _named(path)) == "directory" and has_test_split(folder, dataset)


def _source(dataset: DataSetConfig, paths: list[str], split: str | None) -> Source:
    repositories = [path for path in dict.fromkeys(paths) if is_repository(path, dataset)]
    files = [file for path in paths if path not in repositories for file in _files(path, dataset, split)]
    distinct = list({identity(file): file for file in files}.values())
    if len(distinct) < len(files):
        log.warning(f"{dataset.name}: its paths match {len(files) - len(distinct)} file(s) again. Each is read once")
    return Source(dataset, split, repositories, distinct)


def _files(path: str, dataset: DataSetConfig, split: str | None) -> list[Path]:
    with file_errors(f"list {path}"):
        found = [(match, kind_of(match) == "directory") for match in _matches(path)]
        if "**" in path:  # Such a pattern matches the folders on its way too.
            found = [(match, False) for match, is_folder in found if not is_folder] or found
        return [
            file for match, is_folder in found for file in (in_folder(match, dataset, split) if is_folder else [match])
        ]


def _named(path: str) -> Path:
    return as_path(path.rstrip("/") if is_url(path) else path)


def _matches(path: str) -> list[Path]:
    """The files and folders that a path or a glob names."""
    named = _named(path)
    found = [named] if kind_of(named) else [match for match in matching(named) if not is_lock(match)]
    if not found:
        raise TuningError(
            f"no file or folder matches {path}. Check the path: a relative one is tried from the config's folder, "
            "if there is one, then from the working folder."
        )
    return found
