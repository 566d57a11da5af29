"""What a file is, and how it is written, from its first bytes. Its name counts only where they leave it open."""

import re
from dataclasses import dataclass
from pathlib import Path

from tuning.errors import TuningError, file_errors
from tuning.files import size_of
from tuning.sources.announcer import Announcer
from tuning.sources.chunk import EmptyFile
from tuning.sources.compression import decompressed
from tuning.sources.dialects import find_table
from tuning.sources.encoding import KEEP_DAMAGE, Encoding
from tuning.sources.excerpts import BOM, Excerpt
from tuning.sources.headers import KnownColumns
from tuning.sources.json_files import JsonDocument, is_undecided, json_form, starts_with_row
from tuning.sources.parsed import Form, TextFile
from tuning.sources.paths import FORMATS, extension
from tuning.sources.tables import Table
from tuning.sources.text_files import PlainText
from tuning.spec.choices import TextUnit
from tuning.spec.dataset import DataSetConfig

_HEAD_BYTES = 1 << 16
_LONG_HEAD_BYTES = 4 << 20
_BINARY = {rb"PAR1\x15": "parquet", rb"ARROW1\0|\xff{4}...\0\x10\0\0\0": "arrow", rb"PK\x03\x04": "xlsx"}
_NOT_THE_DATA = {
    rb"version https://git-lfs": "is a Git LFS pointer, not the data. Fetch that with `git lfs pull`.",
    rb"\xd0\xcf\x11\xe0": "is an old or encrypted Office file. Save it as .xlsx or .csv, without a password.",
    rb"%PDF-\d": "is a PDF. Extract its text first.",
}
_WEB_PAGE = re.compile(r"\s*<(!doctype html|html)", re.IGNORECASE)


@dataclass(frozen=True)
class TypedFile:
    """One that a library reads."""

    path: Path
    format: str
    size: int


@dataclass(frozen=True)
class Sniffer:
    dataset: DataSetConfig
    unit: TextUnit
    known: KnownColumns
    announce: Announcer

    def __call__(self, path: Path) -> TextFile | TypedFile:
        with file_errors(f"read {path}"):
            size = size_of(path)
        head, is_whole, is_compressed = _read_head(path)
        if not head:
            raise EmptyFile(path)
        named = named_format(path, self.dataset)
        if named not in (None, *FORMATS.values()):
            return TypedFile(path, str(named), size)
        for magic, problem in _NOT_THE_DATA.items():
            if re.match(magic, head):
                raise TuningError(f"{path} {problem}")
        if binary := self._binary_format(path, head, named, is_compressed):
            return TypedFile(path, binary, size)
        if self.dataset.load_kwargs:
            return TypedFile(path, named or "json", size)
        encoding = Encoding.of(path, head, self.dataset.encoding, self.announce)
        text = head.decode(encoding.name, KEEP_DAMAGE).removeprefix(BOM)
        form = self._form(path, encoding, text if is_whole else text[:-4], named)  # The last character may be cut.
        if is_whole and not next(form.records(Excerpt(str(path), encoding, head)), None):
            raise EmptyFile(path)
        self._announce_layout(path, form)
        has_line_feeds = encoding.name == "utf-8" and ("\n" in text or "\r" not in text)
        return TextFile(path, size, encoding, form, is_compressed, form.by_line and has_line_feeds)

    def _binary_format(self, path: Path, head: bytes, named: str | None, is_compressed: bool) -> str | None:
        found = next((name for magic, name in _BINARY.items() if re.match(magic, head, re.DOTALL)), None)
        if found == "xlsx" and named != "xlsx" and not re.search(rb"\[Content_Types]|xl/|docProps/", head):
            raise TuningError(f"{path} is a zip archive. Unpack it, or name a file in it as zip://FILE::{path}.")
        if found and is_compressed:
            raise TuningError(f"{path} is compressed {found}, which can't be read in parts. Decompress it.")
        is_no_text = named in ("parquet", "arrow") and not head.lstrip().startswith((b"{", b"["))
        return found or (named if is_no_text else None)

    def _announce_layout(self, path: Path, form: Form) -> None:
        if isinstance(form, Table) and "".join(form.titles).strip(",;|\t"):
            line = len(form.titles) + 1
            self.announce("title", f"{path}: the header is on line {line}, and what is above it is left out")
        if isinstance(form, JsonDocument) and form.wrapper is not None:
            self.announce("wrapper", f"{path}: the rows are those under {form.wrapper!r}")

    def _form(self, path: Path, encoding: Encoding, text: str, named: str | None) -> Form:
        """`builder` and `text_unit` say that a file is text, whatever it looks like. So does a document's extension."""
        is_text = named == "text"
        if is_text and (self.dataset.builder or self.dataset.text_unit or extension(path) != ".txt"):
            return PlainText(self.unit)
        if _WEB_PAGE.match(text) and not is_text:
            raise TuningError(f"{path} is a web page, not the data. Download the raw file.")
        if starts_with_row(text) or (named == "json" and text.lstrip()[:1] in "{["):
            return self._announced(path, named, "json", json_form(str(path), text, self.known))
        if table := self._table(path, encoding, text, is_expected=named == "csv"):
            return self._announced(path, named, "csv", table)
        if named in ("json", "text"):
            return PlainText(self.unit) if is_text else json_form(str(path), text, self.known)
        raise EmptyFile(path) if named == "csv" else _unknown_format(path)

    def _table(self, path: Path, encoding: Encoding, text: str, *, is_expected: bool) -> Table | None:
        """Under another name, only a first line with the names of two columns makes a file a table."""
        first = re.split(r"[,;|\t]", re.split(r"[\r\n]", text.lstrip(), maxsplit=1)[0].replace('"', ""))
        if not is_expected and self.known.count(first) < 2:
            return None
        mended = "".join(map(encoding.mended, text.splitlines(keepends=True)))
        return find_table(str(path), mended, self.known, prefer_tabs=extension(path) == ".tsv")

    def _announced(self, path: Path, named: str | None, found: str, form: Form) -> Form:
        if found != named:
            self.announce("format", f"{path} holds {found.upper()}, whatever its name, and is read as that")
        return form


def _read_head(path: Path) -> tuple[bytes, bool, bool]:
    """Its first bytes, more of them if its first rows are long; whether they are all; and whether it is compressed."""
    with decompressed(path) as (file, is_compressed):
        head = file.read(size := _HEAD_BYTES)
        is_short = not head.startswith(b"[") and (
            head.count(b"\n") < 4 or is_undecided(head.decode("utf-8-sig", "ignore"))
        )
        if len(head) == size and is_short:
            head += file.read((size := _LONG_HEAD_BYTES) - len(head))
    return head, len(head) < size, is_compressed


def named_format(path: Path, dataset: DataSetConfig) -> str | None:
    if dataset.builder:
        return FORMATS.get(f".{dataset.builder.lower()}", dataset.builder)
    if not path.suffix:
        raise _unknown_format(path)
    return FORMATS.get(extension(path))


def _unknown_format(path: Path) -> TuningError:
    return TuningError(
        f"can't tell the format of {path}: the known extensions are {', '.join(FORMATS)}. "
        "Rename the file, or name its format with `builder`, as in `builder: json`."
    )
