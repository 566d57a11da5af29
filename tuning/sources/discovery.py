"""From a dataset's config to the source of its rows, and to the source of its own validation data."""

from dataclasses import replace
from pathlib import Path

from tuning.errors import TuningError, file_errors
from tuning.files import as_path, identity, is_url, kind_of, matching
from tuning.findings import Finding, announce
from tuning.sources.dataset import Source
from tuning.sources.folders import data_files_in, has_test_split, is_lock
from tuning.sources.paths import is_repository
from tuning.sources.split_names import others_than_train
from tuning.spec.dataset import DataSetConfig


def find_sources(dataset: DataSetConfig, streaming: bool = False) -> tuple[Source, Source]:
    """Find a dataset's main source and its validation source, which may be empty. No file is in both."""
    matched = _source(dataset, dataset.data_paths, dataset.dataset_split_name)
    validation = _validation_source(dataset)
    if dataset.revision and not (matched.repositories or validation.repositories or dataset.builder):
        raise TuningError("`revision` is for dataset repositories, and these are plain files. Remove it.")
    main = _without_validation(matched, validation)
    if dataset.trains:
        _warn_of_other_splits(dataset, main.files)
    return replace(main, streaming=streaming), replace(validation, streaming=streaming)


def all_files(dataset: DataSetConfig) -> Source:
    """Find all files of a benchmark, whatever split their names give. Of a repository, the test split is taken."""
    repositories = [path for path in dataset.data_paths if is_repository(path, dataset)]
    other_paths = [path for path in dataset.data_paths if path not in repositories]
    return Source(dataset, "test", repositories, _source(dataset, other_paths, None).files)


def _without_validation(matched: Source, validation: Source) -> Source:
    """Take the validation data out of what `data_paths` matched."""
    held_files = {identity(file) for file in validation.files}
    files = [file for file in matched.files if identity(file) not in held_files]
    repositories = matched.repositories
    if (validation.split or "train") == matched.split:
        repositories = [path for path in repositories if path not in validation.repositories]
    if not files and not repositories:
        raise TuningError("its validation data is all of its data. Name other data, or hold out a part with `split`.")
    if files != matched.files or repositories != matched.repositories:
        message = "`data_paths` matches its validation data too, which is left out of training"
        announce(Finding("validation_in_paths", matched.dataset.name, message, is_warning=False))
    return replace(matched, repositories=repositories, files=files)


def _warn_of_other_splits(dataset: DataSetConfig, files: list[Path]) -> None:
    others = others_than_train(_without_shared_folders(files))
    if others:
        file, split = next(iter(others.items()))
        message = f"its paths match {file}, named as a {split} split, which is trained with the others"
        remedy = "If that isn't meant, narrow `data_paths`, or move the file to `validation_paths`"
        announce(Finding("other_split_trained", dataset.name, message, remedy, subject=str(file)))


def _without_shared_folders(files: list[Path]) -> list[Path]:
    """Remove the leading folders that all files have in common, whose names say nothing of any one file."""
    shared = 0
    for names in zip(*(file.parent.parts for file in files), strict=False):
        if len(set(names)) > 1:
            break
        shared += 1
    return [Path(*file.parts[shared:]) for file in files]


def _validation_source(dataset: DataSetConfig) -> Source:
    """Find the validation data that the config names, or else the test split of its folders and repositories."""
    names_a_split = dataset.dataset_split_name == "test" or "split" in dataset.load_kwargs
    if not (dataset.holds_out or dataset.split or names_a_split):
        paths = [path for path in dataset.data_paths if is_repository(path, dataset) or _has_test_files(path, dataset)]
        return replace(_source(dataset, paths, "test"), is_optional=True)
    if dataset.validation_paths:
        paths = dataset.validation_paths
    elif dataset.validation_split_name:
        paths = dataset.data_paths
    else:
        paths = []
    return _source(dataset, paths, dataset.validation_split_name)


def _has_test_files(path: str, dataset: DataSetConfig) -> bool:
    with file_errors(f"list {path}"):
        folder = _to_path(path)
        return kind_of(folder) == "directory" and has_test_split(folder, dataset)


def _source(dataset: DataSetConfig, paths: list[str], split: str | None) -> Source:
    """Sort paths into repositories and files, each of which is taken once."""
    repositories = [path for path in dict.fromkeys(paths) if is_repository(path, dataset)]
    files = []
    for path in paths:
        if path not in repositories:
            files += _files_at(path, dataset, split)
    distinct = list({identity(file): file for file in files}.values())
    if len(distinct) < len(files):
        message = f"its paths match {len(files) - len(distinct)} file(s) again. Each is read once"
        announce(Finding("repeated_files", dataset.name, message))
    return Source(dataset, split, repositories, distinct)


def _files_at(path: str, dataset: DataSetConfig, split: str | None) -> list[Path]:
    """List the files that a path stands for, be it a file, a folder or a glob."""
    with file_errors(f"list {path}"):
        matches = _matches(path)
        folders = {match for match in matches if kind_of(match) == "directory"}
        plain_files = [match for match in matches if match not in folders]
        if "**" in path and plain_files:  # Such a pattern also matches the folders on its way to the files.
            return plain_files
        files = []
        for match in matches:
            if match in folders:
                files += data_files_in(match, dataset, split)
            else:
                files.append(match)
        return files


def _matches(path: str) -> list[Path]:
    """List the files and folders that a path names. It is taken as a glob only if nothing has that very name."""
    named = _to_path(path)
    if kind_of(named):
        return [named]
    matches = [match for match in matching(named) if not is_lock(match)]
    if not matches:
        raise TuningError(
            f"no file or folder matches {path}. Check the path: a relative one is tried from the config's folder, "
            "if there is one, then from the working folder."
        )
    return matches


def _to_path(path: str) -> Path:
    if is_url(path):
        path = path.rstrip("/")
    return as_path(path)
