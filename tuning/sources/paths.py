"""What a path's spelling tells: a format, or a dataset repository."""

import re
from pathlib import Path

from tuning.errors import file_errors
from tuning.files import as_path, is_remote, is_url
from tuning.spec.dataset import COMPRESSED, DataSetConfig

FORMATS = {
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".xls": "xlsx",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".markdown": "text",
    ".rst": "text",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def extension(file: Path) -> str:
    """The one that names the format: `.csv` for `a.CSV.gz`."""
    return decompressed_name(_name(file)).suffix.lower()


def _name(file: Path) -> Path:
    """Without a URL's query."""
    return Path(file.name.partition("?")[0] if is_remote(file) else file.name)


def decompressed_name(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() in COMPRESSED else file


def is_repository(path: str, dataset: DataSetConfig) -> bool:
    """Whether `load_dataset` knows the layout: of a Hub id, or of a folder whose README declares its files."""
    if is_url(path):
        return False
    local = as_path(path)
    with file_errors(f"read {path}"):
        if local.exists():
            card = local / "README.md"
            declared = card.is_file() and re.match(rb"---(?:(?!\n---).)*\nconfigs:", card.read_bytes(), re.DOTALL)
            has_subsets = dataset.subset and not any(FORMATS.get(extension(one)) == "xlsx" for one in local.glob("*"))
            return local.is_dir() and not dataset.builder and bool(declared or has_subsets)
    # `data/typo` beside a folder `data` is a wrong path, not a stranger's dataset.
    meant_locally = dataset.builder or extension(local) in FORMATS or local.parent.is_dir()
    return bool(_HUB_ID.fullmatch(path)) and not meant_locally
