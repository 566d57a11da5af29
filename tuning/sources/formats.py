"""Find out from its first bytes what a file is, and how it is written. Its name counts only if they leave it open."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tuning.errors import TuningError
from tuning.findings import Announcer, Finding
from tuning.sources.chunk import EmptyFile
from tuning.sources.compression import decompressed
from tuning.sources.dialects import find_table
from tuning.sources.encoding import BOM, KEEP_DAMAGE, Encoding, find_encoding
from tuning.sources.excerpts import Excerpt
from tuning.sources.headers import KnownColumns
from tuning.sources.json_files import JsonDocument, find_json_format, starts_unfinished_object, starts_with_json_row
from tuning.sources.parquet import parquet_parts
from tuning.sources.parsed import TextFile, TextFormat
from tuning.sources.parts import Part
from tuning.sources.paths import FORMATS, extension
from tuning.sources.stamps import Stamp
from tuning.sources.tables import Table
from tuning.sources.text_files import PlainText
from tuning.spec.choices import TextUnit
from tuning.spec.dataset import DataSetConfig

_HEAD_BYTES = 1 << 16
_LONG_HEAD_BYTES = 4 << 20
_FEWEST_HEAD_LINES = 4
# A head may end in the middle of a character, whose bytes are decoded as up to this many damaged ones.
_CUT_CHARACTER_BYTES = 4
_BINARY = {rb"PAR1\x15": "parquet", rb"ARROW1\0|\xff{4}...\0\x10\0\0\0": "arrow", rb"PK\x03\x04": "xlsx"}
_WORKBOOK_MEMBER = re.compile(rb"\[Content_Types]|xl/|docProps/")
_NOT_THE_DATA = {
    rb"version https://git-lfs": "is a Git LFS pointer, not the data. Fetch that with `git lfs pull`.",
    rb"\xd0\xcf\x11\xe0": "is an old or encrypted Office file. Save it as .xlsx or .csv, without a password.",
    rb"%PDF-\d": "is a PDF. Extract its text first.",
}
_WEB_PAGE = re.compile(r"\s*<(!doctype html|html)", re.IGNORECASE)


@dataclass(frozen=True)
class LibraryFile:
    """A file that a library reads: Parquet, Arrow, a workbook, or any that is left to `load_dataset`."""

    stamp: Stamp
    format: str
    parts: list[Part] | None = None
    """The parts of a Parquet file. They are known already, because only its footer tells whether it has rows."""


class _Head(NamedTuple):
    """The first bytes of a file, once decompressed."""

    data: bytes
    is_whole_file: bool
    is_compressed: bool


@dataclass(frozen=True)
class Sniffer:
    """Settles how each of a dataset's files is to be read, and announces what the user may not expect."""

    dataset: DataSetConfig
    text_unit: TextUnit
    known: KnownColumns
    announcer: Announcer

    def sniff(self, path: Path) -> TextFile | LibraryFile:
        """Look at the start of a file. If that shows it to have no rows, this raises EmptyFile."""
        stamp = Stamp.of(path)
        head = _read_head(path)
        if not head.data:
            raise EmptyFile(path)
        named = named_format(path, self.dataset)
        if named is not None and named not in FORMATS.values():  # It is one of datasets' other builders.
            return LibraryFile(stamp, named)
        for magic, problem in _NOT_THE_DATA.items():
            if re.match(magic, head.data):
                raise TuningError(f"{path} {problem}")
        binary = _binary_format(path, head, named)
        if binary == "parquet":
            return LibraryFile(stamp, binary, parquet_parts(path))
        if binary:
            return LibraryFile(stamp, binary)
        if self.dataset.load_kwargs:
            return LibraryFile(stamp, named or "json")
        return self._text_file(stamp, head, named)

    def _text_file(self, stamp: Stamp, head: _Head, named: str | None) -> TextFile:
        path = stamp.path
        message = f"{path} isn't UTF-8, so it is read as Windows-1252"
        is_windows = self._finding("windows_encoding", path, message, remedy="`encoding` overrides")
        encoding = find_encoding(path, head.data, self.dataset.encoding, partial(self.announcer.announce, [is_windows]))

        text = head.data.decode(encoding.name, KEEP_DAMAGE).removeprefix(BOM)
        has_line_feeds = encoding.name == "utf-8" and ("\n" in text or "\r" not in text)
        if not head.is_whole_file:
            text = text[:-_CUT_CHARACTER_BYTES]
        text_format = self._text_format(path, encoding, text, named)

        if head.is_whole_file:
            records = text_format.records(Excerpt(path, encoding, head.data))
            if next(records, None) is None:
                raise EmptyFile(path)
        self._announce_layout(path, text_format)
        can_cut = text_format.has_row_per_line and has_line_feeds
        return TextFile(stamp, encoding, text_format, head.is_compressed, can_cut)

    def _text_format(self, path: Path, encoding: Encoding, text: str, named: str | None) -> TextFormat:
        if named == "text":
            # Only a bare `.txt` leaves the format open. A setting, or a document's extension, says that it is text.
            if self.dataset.builder or self.dataset.text_unit or extension(path) != ".txt":
                return PlainText(self.text_unit)
        elif _WEB_PAGE.match(text):
            raise TuningError(f"{path} is a web page, not the data. Download the raw file.")

        could_be_json = text.lstrip()[:1] in ("{", "[", "")
        if starts_with_json_row(text) or (named == "json" and could_be_json):
            json_format = find_json_format(str(path), text, self.known)
            self._announce_if_misnamed(path, named, "json")
            return json_format
        if named == "csv" or self._starts_with_header(text):
            fixed = "".join(encoding.fix(line) for line in text.splitlines(keepends=True))
            if table := find_table(str(path), fixed, self.known, prefer_tabs=extension(path) == ".tsv"):
                self._announce_if_misnamed(path, named, "csv")
                return table

        # The content hasn't told, so the name does.
        if named == "text":
            return PlainText(self.text_unit)
        if named == "json":
            return find_json_format(str(path), text, self.known)
        if named == "csv":
            raise EmptyFile(path)
        raise _unknown_format(path)

    def _starts_with_header(self, text: str) -> bool:
        """Whether the first line names two known columns. Only that makes a table of a file with another name."""
        first_line = re.split(r"[\r\n]", text.lstrip(), maxsplit=1)[0]
        cells = re.split(r"[,;|\t]", first_line.replace('"', ""))
        return self.known.count(cells) >= 2

    def _announce_if_misnamed(self, path: Path, named: str | None, found: str) -> None:
        if found != named:
            message = f"{path} holds {found.upper()}, whatever its name, and is read as that"
            self.announcer.announce([self._finding("misnamed_file", path, message)])

    def _announce_layout(self, path: Path, text_format: TextFormat) -> None:
        if isinstance(text_format, Table) and "".join(text_format.titles).strip(",;|\t"):
            line = len(text_format.titles) + 1
            message = f"{path}: the header is on line {line}, and what is above it is left out"
            self.announcer.announce([self._finding("title_rows", path, message)])
        if isinstance(text_format, JsonDocument) and text_format.wrapper is not None:
            message = f"{path}: the rows are those under {text_format.wrapper!r}"
            self.announcer.announce([self._finding("wrapped_rows", path, message)])

    def _finding(self, code: str, path: Path, message: str, remedy: str = "") -> Finding:
        return Finding(code, self.dataset.name, message, remedy, subject=str(path), is_warning=False)


def named_format(path: Path, dataset: DataSetConfig) -> str | None:
    """Give the format that the dataset's `builder` names, or else the file's extension. An unknown one gives None."""
    if dataset.builder:
        return FORMATS.get(f".{dataset.builder.lower()}", dataset.builder)
    if not path.suffix:
        raise _unknown_format(path)
    return FORMATS.get(extension(path))


def _read_head(path: Path) -> _Head:
    with decompressed(path) as (file, is_compressed):
        wanted = _HEAD_BYTES
        data = file.read(wanted)
        if len(data) == wanted and _has_long_rows(data):
            wanted = _LONG_HEAD_BYTES
            data += file.read(wanted - len(data))
    return _Head(data, is_whole_file=len(data) < wanted, is_compressed=is_compressed)


def _has_long_rows(data: bytes) -> bool:
    """Whether these bytes hold too few rows to show how a file is written."""
    if data.startswith(b"["):  # That is all there is to know about an array.
        return False
    return data.count(b"\n") < _FEWEST_HEAD_LINES or starts_unfinished_object(data.decode("utf-8-sig", "ignore"))


def _binary_format(path: Path, head: _Head, named: str | None) -> str | None:
    """Give the name of a file's binary format, or None if it is text."""
    for magic, found in _BINARY.items():
        if not re.match(magic, head.data, re.DOTALL):
            continue
        if found == "xlsx" and named != "xlsx" and not _WORKBOOK_MEMBER.search(head.data):
            raise TuningError(f"{path} is a zip archive. Unpack it, or name a file in it as zip://FILE::{path}.")
        if head.is_compressed:
            raise TuningError(f"{path} is compressed {found}, which can't be read in parts. Decompress it.")
        return found
    if named in ("parquet", "arrow") and not head.data.lstrip().startswith((b"{", b"[")):
        return named  # It is probably damaged, and its library will say how.
    return None


def _unknown_format(path: Path) -> TuningError:
    return TuningError(
        f"can't tell the format of {path}: the known extensions are {', '.join(FORMATS)}. "
        "Rename the file, or name its format with `builder`, as in `builder: json`."
    )
