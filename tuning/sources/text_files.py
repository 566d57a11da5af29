"""Plain text files, and the decoding that every text format shares."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from tuning.errors import TuningError, file_errors
from tuning.sources.chunk import Place, Record
from tuning.spec.dataset import TextUnit


def lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, each with its own line end."""
    with file_errors(f"read {path}"), path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        for number, line in enumerate(file, 1):
            if not _is_text(line):
                raise TuningError(f"{path}, line {number}: not UTF-8 text. Save the file as UTF-8.")
            yield line


def _is_text(line: str) -> bool:
    """Undecodable bytes come as surrogates, which can't be encoded. UTF-16 without a BOM shows as NULs."""
    try:
        return b"\0" not in line.encode()
    except UnicodeEncodeError:
        return False


def read_text(path: Path, unit: TextUnit) -> Iterator[Record]:
    numbered = enumerate((line.rstrip("\r\n") for line in lines(path)), 1)
    if unit == "file":
        yield Record.of(Place(str(path), "line", 1), {"text": "\n".join(line for _, line in numbered)})
        return
    for filled, run in itertools.groupby(numbered, lambda entry: bool(entry[1].strip())):
        for number, text in _rows(run, unit) if filled else ():
            yield Record.of(Place(str(path), "line", number), {"text": text})


def _rows(run: Iterator[tuple[int, str]], unit: TextUnit) -> Iterator[tuple[int, str]]:
    """From a run of lines with no blank one among them."""
    for number, line in run:
        yield number, line if unit == "line" else "\n".join([line, *(more for _, more in run)])
