"""Choose the reader for each of a dataset's files."""

import glob
import itertools
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from tuning.errors import TuningError, file_errors
from tuning.files import identity, is_remote, open_binary, size_of
from tuning.log import log
from tuning.sources.chunk import Chunk, Part, empty_file
from tuning.sources.parquet import parquet_parts
from tuning.sources.parsed import PARSED, TextFile, parsed_parts
from tuning.sources.paths import extension, file_format, find_files, is_repository, visible_files
from tuning.spec.dataset import DataSetConfig, TextUnit

if TYPE_CHECKING:
    from tuning.sources.loaded import Load

_END_BYTES = 1 << 20
_SAMPLED_FILES = 64
_REQUESTS = 8


@dataclass(frozen=True)
class Source:
    """The files or repositories behind a dataset's `data_paths`, or behind its own validation data."""

    dataset: DataSetConfig
    split: str | None
    repositories: list[str]
    files: list[Path]
    streaming: bool = False
    """Whether a Hub dataset is read as it is needed, instead of downloaded."""

    def __bool__(self) -> bool:
        return bool(self.repositories or self.files)

    @cached_property
    def parts(self) -> list[Part]:
        parts = [part for path in self.repositories for part in self._load_repository(path).parts()]
        unit = self._text_unit()
        for is_parsed, files in itertools.groupby(self.files, self._is_parsed):
            if is_parsed:
                parts += parsed_parts([TextFile(file, self._format(file), unit, _size(file)) for file in files])
            else:
                parts += (part for file in files for part in self._typed_parts(file))
        return parts

    @cached_property
    def size(self) -> int:
        return max(1, sum(part.size for part in self.parts))

    def chunks(self) -> Iterator[Chunk]:
        if any(map(is_remote, self.files)):
            return _read_ahead(self.parts)
        return (chunk for part in self.parts for chunk in part.chunks())

    def quick_digest(self) -> str:
        """Of the number of parts, the size of each file, and of both ends of some dozens of files."""
        folders = [folder for path in self.repositories if (folder := Path(path).expanduser()).is_dir()]
        files = self.files + [file for folder in folders for file in visible_files(folder, set())]
        sizes = [len(self.parts), *map(_size, files)]
        digest = xxhash.xxh3_64(str(sizes).encode())
        for path in files[:: math.ceil(len(files) / _SAMPLED_FILES) or 1]:
            with file_errors(f"read {path}"), open_binary(path) as file:
                digest.update(file.read(_END_BYTES))
                file.seek(max(file.tell(), _size(path) - _END_BYTES))
                digest.update(file.read())
        return digest.hexdigest()

    def _format(self, file: Path) -> str:
        return file_format(file, self.dataset)

    def _is_parsed(self, file: Path) -> bool:
        return self._format(file) in PARSED and not self.dataset.load_kwargs

    def _text_unit(self) -> TextUnit:
        texts = [file for file in self.files if self._format(file) == "text"]
        unit: TextUnit = "line" if len(texts) == 1 and extension(texts[0]) == ".txt" else "file"
        if texts and not self.dataset.text_unit and not self.dataset.load_kwargs:
            log.info(f"{self.dataset.name}: each {unit} of text is a row. `text_unit` may be file, paragraph or line")
        return self.dataset.text_unit or unit

    def _typed_parts(self, file: Path) -> list[Part]:
        if self._format(file) == "parquet" and not self.dataset.load_kwargs:
            return list(parquet_parts(file))
        if not _size(file):  # datasets would fail obscurely.
            raise empty_file(file)
        pattern = glob.escape(str(file.absolute()))
        return [Part(_size(file), self._load(str(file), self._format(file), True, None, data_files=pattern).chunks)]

    def _load_repository(self, path: str) -> "Load":
        local = Path(path).expanduser()
        return self._load(path, str(local) if local.exists() else path, local.exists(), self.split)

    def _load(self, source: str, path: str, local: bool, split: str | None, **keywords: str) -> "Load":
        from tuning.sources.loaded import Load  # Importing datasets takes a second.

        own = {"name": self.dataset.subset, "revision": self.dataset.revision, "split": split or "train"}
        # Local files are always streamed: the copy that datasets keeps is keyed by path and time, and can be stale.
        return Load(
            source, path, {"streaming": local or self.streaming, **own, **keywords, **self.dataset.load_kwargs}, local
        )


def find_sources(dataset: DataSetConfig, streaming: bool = False) -> tuple[Source, Source]:
    """The dataset's main source, and that of its own validation data, which may be empty. No file is in both."""
    name = dataset.validation_split_name
    main = _source(dataset, dataset.data_paths, dataset.dataset_split_name)
    held = _source(dataset, dataset.validation_paths or (dataset.data_paths if name else []), name)
    if (dataset.subset or dataset.revision) and not main.repositories + held.repositories and not dataset.builder:
        raise TuningError(
            "`subset` and `revision` are for dataset repositories, and these are plain files. Remove them."
        )
    held_files = {identity(file) for file in held.files}
    files = [file for file in main.files if identity(file) not in held_files]
    repositories = [
        path for path in main.repositories if path not in held.repositories or (name or "train") != main.split
    ]
    if not files and not repositories:
        raise TuningError("its validation data is all of its data. Name other data, or hold out a part with `split`.")
    if len(files) + len(repositories) < len(main.files) + len(main.repositories):
        log.info(f"{dataset.name}: `data_paths` matches its validation data too, which is left out of training")
    return Source(dataset, main.split, repositories, files, streaming), replace(held, streaming=streaming)


def _source(dataset: DataSetConfig, paths: list[str], split: str | None) -> Source:
    repositories = [path for path in dict.fromkeys(paths) if is_repository(path, dataset)]
    files = [file for path in paths if path not in repositories for file in find_files(path, dataset, split)]
    distinct = list({identity(file): file for file in files}.values())
    if len(distinct) < len(files):
        log.warning(f"{dataset.name}: its paths match {len(files) - len(distinct)} file(s) again. Each is read once")
    return Source(dataset, split, repositories, distinct)


def _read_ahead(parts: list[Part]) -> Iterator[Chunk]:
    """Several requests at a time, since each spends most of its time waiting."""
    with ThreadPoolExecutor(_REQUESTS) as threads:
        for start in range(0, len(parts), _REQUESTS):
            for chunks in threads.map(_fetched, parts[start : start + _REQUESTS]):
                yield from chunks


def _fetched(part: Part) -> Iterable[Chunk]:
    return list(part.chunks()) if part.is_one_chunk else part.chunks()


def _size(file: Path) -> int:
    with file_errors(f"read {file}"):
        return size_of(file)
