"""Choose the reader for each of a dataset's files."""

import glob
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tuning.errors import TuningError
from tuning.log import log
from tuning.sources.chunk import Chunk, Record, chunked
from tuning.sources.json_files import read_json
from tuning.sources.paths import file_format, find_files, is_repository
from tuning.sources.tables import read_table
from tuning.sources.text_files import read_text
from tuning.spec.dataset import DataSetConfig, TextUnit

_PARSED_HERE = {"json", "csv", "text"}


@dataclass(frozen=True)
class Source:
    """The files or repositories behind a dataset's `data_paths`, or behind its own validation data."""

    dataset: DataSetConfig
    split: str | None
    repositories: list[str]
    files: list[Path]

    @property
    def size(self) -> int | None:
        """In bytes of chunks, where that is known before reading."""
        known = not self.repositories and all(self._is_parsed_here(file) for file in self.files)
        return sum(file.stat().st_size for file in self.files) if known else None

    def chunks(self) -> Iterator[Chunk]:
        for path in self.repositories:
            local = Path(path).expanduser()
            yield from self._load(path, str(local) if local.exists() else path, local=local.exists(), split=self.split)
        unit = self._text_unit()
        for parsed_here, files in itertools.groupby(self.files, self._is_parsed_here):
            if parsed_here:
                yield from chunked(record for file in files for record in self._parse(file, unit))
            else:
                yield from (chunk for file in files for chunk in self._load_file(file))

    def _is_parsed_here(self, file: Path) -> bool:
        return file_format(file, self.dataset) in _PARSED_HERE and not self.dataset.load_kwargs

    def _text_unit(self) -> TextUnit:
        texts = [file for file in self.files if file_format(file, self.dataset) == "text"]
        unit: TextUnit = "line" if len(texts) == 1 and texts[0].suffix.lower() == ".txt" else "file"
        if texts and not self.dataset.text_unit and not self.dataset.load_kwargs:
            log.info(f"{self.dataset.name}: each {unit} of text is a row. `text_unit` may be file, paragraph or line")
        return self.dataset.text_unit or unit

    def _parse(self, file: Path, unit: TextUnit) -> Iterator[Record]:
        name = file_format(file, self.dataset)
        records = read_json(file) if name == "json" else read_table(file) if name == "csv" else read_text(file, unit)
        first = next(records, None)
        if first is None:
            raise _empty(file)
        return itertools.chain([first], records)

    def _load_file(self, file: Path) -> Iterator[Chunk]:
        from tuning.sources.loaded import is_empty

        if is_empty(file):
            raise _empty(file)
        pattern = glob.escape(str(file.absolute()))
        return self._load(str(file), file_format(file, self.dataset), local=True, split=None, data_files=pattern)

    def _load(self, source: str, path: str, *, local: bool, split: str | None, **keywords: str) -> Iterator[Chunk]:
        from tuning.sources.loaded import load  # Importing datasets takes a second.

        own = {"name": self.dataset.subset, "revision": self.dataset.revision, "split": split or "train"}
        return load(source, path, local=local, **{**own, **keywords, **self.dataset.load_kwargs})


def find_sources(dataset: DataSetConfig) -> tuple[Source, Source]:
    """The dataset's main source, and that of its own validation data, which may be empty. No file is in both."""
    name = dataset.validation_split_name
    main = _source(dataset, dataset.data_paths, dataset.dataset_split_name)
    held = _source(dataset, dataset.validation_paths or (dataset.data_paths if name else []), name)
    if (dataset.subset or dataset.revision) and not main.repositories + held.repositories and not dataset.builder:
        raise TuningError(
            "`subset` and `revision` are for dataset repositories, and these are plain files. Remove them."
        )
    held_files = {file.resolve() for file in held.files}
    files = [file for file in main.files if file.resolve() not in held_files]
    repositories = [
        path for path in main.repositories if path not in held.repositories or (name or "train") != main.split
    ]
    if not files and not repositories:
        raise TuningError("its validation data is all of its data. Name other data, or hold out a part with `split`.")
    if len(files) + len(repositories) < len(main.files) + len(main.repositories):
        log.info(f"{dataset.name}: `data_paths` matches its validation data too, which is left out of training")
    return Source(dataset, main.split, repositories, files), held


def _source(dataset: DataSetConfig, paths: list[str], split: str | None) -> Source:
    repositories = [path for path in dict.fromkeys(paths) if is_repository(path, dataset)]
    files = [file for path in paths if path not in repositories for file in find_files(path, dataset, split)]
    distinct = list({file.resolve(): file for file in files}.values())
    if len(distinct) < len(files):
        log.warning(f"{dataset.name}: its paths match {len(files) - len(distinct)} file(s) again. Each is read once")
    return Source(dataset, split, repositories, distinct)


def _empty(file: Path) -> TuningError:
    return TuningError(f"{file} is empty: it holds no rows. Remove it, or leave it out of the paths.")
