"""Excel workbooks. A cell is the text that was typed into it, as far as its format tells."""

import datetime
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from tuning.errors import TuningError, described, file_errors, listed, unknown
from tuning.files import open_binary
from tuning.limits import ROW_BYTES, row_too_large
from tuning.sources.chunk import Chunk, EmptyFile, grouped
from tuning.sources.headers import SAMPLE_ROWS, Cells, Header, KnownColumns, filled, find_header
from tuning.sources.places import Place
from tuning.sources.records import Record, RecordChunk

_ESCAPE = re.compile(r"_x(00[01][0-9A-Fa-f])_")
_DIGITS = re.compile(r"(0+)(?:\.(0+))?(%?)")
_UNSAVED = re.compile(rb'<c (?![^>]*t="str")[^>]*><f[^<]*</f>(<v ?/>|<v></v>)?</c>')
_ENTRY_ENDS = (b"row>", b"si>")


@dataclass(frozen=True)
class Workbook:
    path: Path
    sheet: str | None
    known: KnownColumns
    announce: Callable[[str, str], None]

    def chunks(self) -> Iterator[Chunk]:
        return itertools.starmap(RecordChunk, grouped(self._records(), lambda record: record.size))

    def _records(self) -> Iterator[Record]:
        with _opened(self.path) as book:
            sheet = self._chosen(book)
            sample = _sample(sheet)
            at, name = find_header(sample, self.known), f"{self.path}, sheet {sheet.title!r}"
            header = Header.of(Place(name, "row", at + 1), sample[at], self.known)
            if any(map(filled, sample[:at])):
                self.announce("title", f"{name}: the header is on row {at + 1}, and what is above it is left out")
            rows = itertools.islice(enumerate(self._with_formulas(sheet), 1), at + 1, None)
            placed = ((Place(name, "row", number), cells) for number, cells in rows if filled(cells))
            records = (header.record(*row) for row in placed if not header.is_again(*row))
            if not (first := next(records, None)):
                raise EmptyFile(name)
            yield from itertools.chain([first], records)

    def _with_formulas(self, sheet: Any) -> Iterator[Cells]:
        """One that a program wrote has no saved result, and is null. Only a second reading tells it from a blank."""
        if not _has_unsaved_formulas(self.path):
            yield from _rows(sheet)
            return
        self.announce("formula", f"{self.path} has formulas with no saved result, which are null. Save it in Excel")
        with _opened(self.path, data_only=False) as book:
            for cells, typed in zip(_rows(sheet), _rows(book[sheet.title]), strict=True):
                yield [None if cell == "" != formula else cell for cell, formula in zip(cells, typed, strict=True)]

    def _chosen(self, book: Any) -> Any:
        """Beside a table there may be sheets of notes, which have one column."""
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        if self.sheet and self.sheet not in sheets:
            raise TuningError(f"{self.path}: {unknown('sheet', self.sheet, sheets)}")
        names = [self.sheet] if self.sheet else [name for name in sheets if sheets[name].sheet_state == "visible"]
        samples = {name: sample for name in names if any(map(filled, sample := _sample(sheets[name])))}
        if not samples:
            raise EmptyFile(self.path)
        headers = {name: sample[find_header(sample, self.known)] for name, sample in samples.items()}
        tables = [name for name, cells in headers.items() if filled(cells) > 1 or self.known.count(cells)]
        if len(tables := tables or list(samples)) > 1:
            raise TuningError(
                f"{self.path} has tables on the sheets {listed(tables)}. Name one, as in `subset: {tables[0]!r}`. "
                "For several, make a dataset of each."
            )
        if not self.sheet and (others := [name for name in sheets if name != tables[0] and _sample(sheets[name])]):
            self.announce("sheet", f"{self.path}: reading the sheet {tables[0]!r}, not {listed(others)}")
        return sheets[tables[0]]


@contextmanager
def _opened(path: Path, *, data_only: bool = True) -> Iterator[Any]:
    import openpyxl

    with file_errors(f"read {path}"), open_binary(path) as file:
        try:
            _refuse_huge_rows(path, file)
            with warnings.catch_warnings(action="ignore"):  # They are about styles and the like.
                book = openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)
            yield book
        except TuningError:
            raise
        except Exception as error:
            raise TuningError(f"can't read {path} as a workbook: {described(error)}. Save it again.") from error


def _refuse_huge_rows(path: Path, file: BinaryIO) -> None:
    """Before the XML is parsed, which would hold such a row whole."""
    archive = zipfile.ZipFile(file)
    for member in archive.infolist():
        if member.file_size > ROW_BYTES and member.filename.endswith((".xml", ".rels")):
            with archive.open(member) as content:
                since = 0
                while block := content.read(1 << 16):
                    since = 0 if any(end in block for end in _ENTRY_ENDS) else since + len(block)
                    if since > ROW_BYTES:
                        raise row_too_large(path)


def _has_unsaved_formulas(path: Path) -> bool:
    with open_binary(path) as file, zipfile.ZipFile(file) as archive:
        for name in (name for name in archive.namelist() if "worksheets/" in name):
            with archive.open(name) as content:
                blocks = itertools.pairwise(itertools.chain([b""], iter(partial(content.read, 1 << 16), b"")))
                if any(_UNSAVED.search(before[-1000:] + block) for before, block in blocks):
                    return True
    return False


def _sample(sheet: Any) -> list[Cells]:
    return list(itertools.islice(_rows(sheet), SAMPLE_ROWS))


def _rows(sheet: Any) -> Iterator[Cells]:
    sheet.reset_dimensions()  # Some writers state a smaller area than they fill.
    return ([_text(cell) for cell in row] for row in sheet.iter_rows())


def _text(cell: Any) -> str | None:
    """An error such as #N/A is null."""
    match cell.value:
        case None:
            return ""
        case _ if cell.data_type == "e":
            return None
        case str(text):
            return _ESCAPE.sub(lambda code: chr(int(code[1], 16)), text).replace("\r\n", "\n")
        case bool(truth):
            return str(truth).upper()
        case int(number) | float(number):
            return _number(number, cell.number_format or "")
        case datetime.datetime() as moment if moment.time() == datetime.time():
            return moment.date().isoformat()
        case other:
            return str(other)


def _number(value: float, number_format: str) -> str:
    """With the zeros and the percent sign of its format, which never takes a digit away."""
    digits = _DIGITS.fullmatch(number_format)
    whole, places, percent = digits.groups("") if digits else ("", "", "")
    exact = Decimal(value if isinstance(value, int) else f"{value:.15g}").scaleb(2 * bool(percent))
    before, _, after = f"{abs(exact):f}".partition(".")
    after = after.rstrip("0").ljust(len(places), "0")
    return "-" * (value < 0) + before.zfill(len(whole)) + "." * bool(after) + after + percent
