"""From what the user typed to files, or to a dataset repository."""

import re
from collections.abc import Iterator
from pathlib import Path

from tuning.errors import TuningError, file_errors, listed, unknown
from tuning.files import as_path, children, identity, is_remote, is_url, kind_of, matching
from tuning.log import log
from tuning.spec.dataset import COMPRESSED, DataSetConfig

FORMATS = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".rst": "text",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_(info|infos|dict)\.json|state\.json", re.IGNORECASE)
_SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}


def is_compressed(file: Path) -> bool:
    """By its name."""
    return _name(file).suffix.lower() in COMPRESSED


def extension(file: Path) -> str:
    """The one that names the format: `.csv` for `a.CSV.gz`."""
    return _decompressed(_name(file)).suffix.lower()


def _name(file: Path) -> Path:
    """Without a URL's query."""
    return Path(file.name.partition("?")[0] if is_remote(file) else file.name)


def _decompressed(file: Path) -> Path:
    return file.with_suffix("") if is_compressed(file) else file


def file_format(file: Path, dataset: DataSetConfig) -> str:
    if dataset.builder:
        return FORMATS.get(f".{dataset.builder}", dataset.builder)
    if name := FORMATS.get(extension(file)):
        return name
    raise TuningError(
        f"can't tell the format of {file}: the known extensions are {', '.join(FORMATS)}. "
        "Rename the file, or name its format with `builder`, as in `builder: json`."
    )


def is_repository(path: str, dataset: DataSetConfig) -> bool:
    """Whether `load_dataset` knows the layout: of a Hub id, or of a folder whose README declares its files."""
    if is_url(path):
        return False
    local = Path(path).expanduser()
    if local.exists():
        card = local / "README.md"
        declared = card.is_file() and re.match(rb"---(?:(?!\n---).)*\nconfigs:", card.read_bytes(), re.DOTALL)
        return local.is_dir() and not dataset.builder and bool(declared or dataset.subset)
    # `data/typo` beside a folder `data` is a wrong path, not a stranger's dataset.
    meant_locally = dataset.builder or extension(local) in FORMATS or local.parent.is_dir()
    return bool(_HUB_ID.fullmatch(path)) and not meant_locally


def matches(path: str) -> list[Path]:
    """The files and folders that a path or a glob names."""
    named = as_path(path.rstrip("/") if is_url(path) else path)
    found = [named] if kind_of(named) else matching(named)
    if not found:
        raise TuningError(
            f"no file or folder matches {path}. Check the path: a relative one is tried from the config's folder, "
            "if there is one, then from the working folder."
        )
    return found


def find_files(path: str, dataset: DataSetConfig, split: str | None) -> list[Path]:
    """The data files at `path`. From a folder that is laid out in splits, only those of `split`, if given."""
    with file_errors(f"list {path}"):
        found = [(match, kind_of(match) == "directory") for match in matches(path)]
        if "**" in path:  # Such a pattern matches the folders on its way too.
            found = [(match, False) for match, is_folder in found if not is_folder] or found
        return [
            file for match, is_folder in found for file in (_in_folder(match, dataset, split) if is_folder else [match])
        ]


def _in_folder(folder: Path, dataset: DataSetConfig, split: str | None) -> list[Path]:
    visible = [Path(*path.parts[len(folder.parts) :]) for path in visible_files(folder, set())]
    data = [file for file in visible if _is_data(file, dataset)]
    if not data:
        raise TuningError(f"{folder} holds no data file ({', '.join(FORMATS)}). For other files, set `builder`.")
    chosen = _of_split(folder, data, split) if split else data
    if skipped := sorted(set(visible) - set(chosen)):
        more = f" and {len(skipped) - 5} more" * (len(skipped) > 5)
        log.info(
            f"{dataset.name}: reading {len(chosen)} of the files in {folder}, not {listed(map(str, skipped[:5]))}{more}"
        )
    return [folder.joinpath(*file.parts) for file in chosen]


def visible_files(folder: Path, visited: set[str]) -> Iterator[Path]:
    """Links are followed, each to a folder once."""
    visited.add(identity(folder))
    for path, is_folder in children(folder):
        if not path.name.startswith(".") and identity(path) not in visited:
            yield from visible_files(path, visited) if is_folder else [path]


def _is_data(file: Path, dataset: DataSetConfig) -> bool:
    return not _NOT_DATA.fullmatch(file.name) and bool(dataset.builder or extension(file) in FORMATS)


def _of_split(folder: Path, files: list[Path], split: str) -> list[Path]:
    """Names mean splits only beside a file or folder that is named `train`: `test-plan.md` is just a document."""
    if split == "train":
        others = {file for file in files if not _named(file, "train") and any(_named(file, name) for name in _SPLITS)}
        return [file for file in files if file not in others] if any(_named(file, "train") for file in files) else files
    if chosen := [file for file in files if _named(file, split)]:
        return chosen
    present = [name for name in _SPLITS if any(_named(file, name) for file in files)]
    raise TuningError(f"{folder}: {unknown('split', split, present)}")


def _named(file: Path, split: str) -> bool:
    """Whether `split` names the file or a folder above it, alone or with shard numbers."""
    name = _SPLITS.get(split, re.escape(split))
    # The title of a document, such as `train-tickets.md`, says nothing of splits. In a data file's name any word may.
    is_document = FORMATS.get(extension(file)) == "text"
    pattern = rf"({name})([\W_]*\d.*)?" if is_document else rf"(.*[\W_])?({name})([\W_\d].*)?"
    return any(re.fullmatch(pattern, part, re.IGNORECASE) for part in _decompressed(file).with_suffix("").parts)
