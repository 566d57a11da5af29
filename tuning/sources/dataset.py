"""Choose the reader for each of a dataset's files."""

import glob
import itertools
import logging
import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from tuning.errors import TuningError, file_errors
from tuning.files import as_path, is_remote, open_binary, size_of
from tuning.log import log
from tuning.sources.announcer import Announcer
from tuning.sources.chunk import Chunk, EmptyFile, Part
from tuning.sources.folders import visible_files
from tuning.sources.formats import Sniffer, TypedFile, named_format
from tuning.sources.headers import KnownColumns
from tuning.sources.parquet import parquet_parts
from tuning.sources.parsed import TextFile, parsed_parts
from tuning.sources.paths import extension
from tuning.sources.text_files import PlainText
from tuning.sources.workbooks import Workbook
from tuning.spec.choices import TextUnit
from tuning.spec.dataset import DataSetConfig

if TYPE_CHECKING:
    from tuning.sources.loaded import Load

_END_BYTES = 1 << 20
_SAMPLED_FILES = 64
_REQUESTS = 8
# About how much text a byte of a workbook holds.
_WORKBOOK_RATIO = 3


@dataclass(frozen=True)
class Source:
    """The files or repositories behind a dataset's `data_paths`, or behind its own validation data."""

    dataset: DataSetConfig
    split: str | None
    repositories: list[str]
    files: list[Path]
    streaming: bool = False
    """Whether a Hub dataset is read as it is needed, instead of downloaded."""
    is_optional: bool = False
    """Whether it was only presumed, so that a repository may lack the split."""

    def __bool__(self) -> bool:
        return bool(self._repositories or self.files)

    @cached_property
    def parts(self) -> list[Part]:
        if self and self.is_optional:
            log.info(f"{self.dataset.name}: its test split is held out. For no validation, set `split: {{train: 1}}`")
        parts = [part for load in self._repositories for part in load.parts()]
        for kind, run in itertools.groupby(self._sniffed(), type):
            files: list[Any] = list(run)
            parts += parsed_parts(files) if kind is TextFile else (part for one in files for part in self._typed(one))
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
        folders = [folder for path in self.repositories if (folder := as_path(path)).is_dir()]
        files = self.files + [file for folder in folders for file in visible_files(folder)]
        sizes = [len(self.parts), *map(_size, files)]
        digest = xxhash.xxh3_64(str(sizes).encode())
        for path in files[:: math.ceil(len(files) / _SAMPLED_FILES) or 1]:
            with file_errors(f"read {path}"), open_binary(path) as file:
                digest.update(file.read(_END_BYTES))
                file.seek(max(file.tell(), _size(path) - _END_BYTES))
                digest.update(file.read())
        return digest.hexdigest()

    @cached_property
    def _sniffer(self) -> Sniffer:
        texts = [file for file in self.files if named_format(file, self.dataset) == "text"]
        unit: TextUnit = "line" if len(texts) == 1 and extension(texts[0]) == ".txt" else "file"
        known, announce = KnownColumns.of(self.dataset), Announcer(self.dataset.name)
        return Sniffer(self.dataset, self.dataset.text_unit or unit, known, announce)

    def _sniffed(self) -> list[TextFile | TypedFile]:
        dataset = self.dataset
        with ThreadPoolExecutor(_REQUESTS) as threads:
            found = list((threads.map if any(map(is_remote, self.files)) else map)(self._sniff, self.files))
        empty = [file for file in found if isinstance(file, EmptyFile)]
        if empty and len(empty) == len(found):
            raise empty[0]
        for error in empty:
            self._sniffer.announce("empty", f"{error.file} holds no rows, and is left out", logging.WARNING)
        files = [file for file in found if not isinstance(file, EmptyFile)]
        if not dataset.text_unit and any(isinstance(getattr(file, "form", None), PlainText) for file in files):
            choices = "`text_unit` may be file, paragraph or line"
            log.info(f"{dataset.name}: each {self._sniffer.unit} of text is a row. {choices}")
        has_sheets = any(isinstance(file, TypedFile) and file.format == "xlsx" for file in files)
        is_main = self.split == dataset.dataset_split_name
        if dataset.subset and is_main and not (has_sheets or self.repositories or dataset.builder):
            raise TuningError(
                "`subset` is for dataset repositories and workbooks, and these are plain files. Remove it."
            )
        return files

    def _sniff(self, path: Path) -> TextFile | TypedFile | EmptyFile:
        try:
            file = self._sniffer(path)
            if isinstance(file, TypedFile) and file.format == "parquet":
                next(parquet_parts(path))
        except EmptyFile as error:
            return error
        return file

    def _typed(self, file: TypedFile) -> list[Part]:
        if file.format == "xlsx":
            book = Workbook(file.path, self.dataset.subset, self._sniffer.known, self._sniffer.announce)
            return [Part(_WORKBOOK_RATIO * file.size, book.chunks)]
        if file.format == "parquet" and not self.dataset.load_kwargs:
            return list(parquet_parts(file.path))
        pattern = glob.escape(str(file.path.absolute()))
        return [Part(file.size, self._load(str(file.path), file.format, True, None, data_files=pattern).chunks)]

    @cached_property
    def _repositories(self) -> "list[Load]":
        loads = list(map(self._load_repository, self.repositories))
        return [load for load in loads if not self.is_optional or load.has_split()]

    def _load_repository(self, path: str) -> "Load":
        local = as_path(path)
        return self._load(path, str(local) if local.exists() else path, local.exists(), self.split)

    def _load(self, source: str, path: str, local: bool, split: str | None, **keywords: str) -> "Load":
        from tuning.sources.loaded import Load  # Importing datasets takes a second.

        own = {"name": self.dataset.subset, "revision": self.dataset.revision, "split": split or "train"}
        # Local files are always streamed: the copy that datasets keeps is keyed by path and time, and can be stale.
        return Load(
            source, path, {"streaming": local or self.streaming, **own, **keywords, **self.dataset.load_kwargs}, local
        )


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
