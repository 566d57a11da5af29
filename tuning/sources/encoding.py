"""From a file's bytes to text.

A file with no BOM and no `encoding` is presumed to be UTF-8. Only when a line isn't do we ask whether the file is
Windows-1252 or the line is damaged, so a clean file is never read twice.
"""

import codecs
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from tuning.sources.compression import decompressed

KEEP_DAMAGE = "tuning-keep-damage"
"""Python's `surrogateescape`, for the ASCII bytes of a damaged UTF-16 file too."""

_BOMS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_WINDOWS = "cp1252"
_ASCII = bytes(range(128))
_STRAY = re.compile("[\udc80-\udcff]+")
# Bytes that Windows-1252 lacks or hardly uses, and the remains of UTF-8's commonest characters.
_NO_EVIDENCE = re.compile("[\udc81\udc8d\udc8f\udc90\udc9d\udcfe\udcff]|^(\udcc2|\udcc3|\udce2\udc80|\udcf0\udc9f)$")
_ENOUGH_EVIDENCE = 200


def _keep_damage(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error(KEEP_DAMAGE, _keep_damage)


@dataclass(frozen=True)
class Encoding:
    path: Path
    name: str
    doubt: int
    """How many stray characters it takes to make the file Windows-1252. 0 if `name` is certain."""
    announce: Callable[[str, str], None]

    @classmethod
    def of(cls, path: Path, head: bytes, given: str | None, announce: Callable[[str, str], None]) -> Self:
        marked = next((name for bom, name in _BOMS.items() if head.startswith(bom)), None)
        name = marked or given or _unmarked_utf16(head)
        # JSON is UTF-8 by its standard, so one stray byte in it is more likely damage.
        doubt = 0 if name else 2 if head.lstrip().startswith((b"{", b"[")) else 1
        return cls(path, name or "utf-8", doubt, announce)

    def mended(self, text: str) -> str:
        """`text` was decoded as `name`, keeping the damage."""
        if text.isascii() or _is_whole(text) or not self.is_windows:
            return text
        return text.encode(errors="surrogateescape").decode(_WINDOWS, KEEP_DAMAGE)

    def needs_mending(self, data: bytes) -> bool:
        try:
            if self.doubt and not data.isascii():
                data.decode()
        except UnicodeDecodeError:
            return self.is_windows
        return False

    @cached_property
    def is_windows(self) -> bool:
        """In Western text the bytes beyond ASCII stand alone or in pairs, and are next to never valid UTF-8."""
        if not self.doubt:
            return False
        strays, valid = _evidence(self.path)
        western = [run for run in strays if len(run) < 3 and not _NO_EVIDENCE.search(run)]
        found = len(western) >= self.doubt and len(western) > max(10 * valid, len(strays) // 2)
        if found:
            self.announce("encoding", f"{self.path} isn't UTF-8, so it is read as Windows-1252. `encoding` overrides")
        return found


def damage(text: str) -> str:
    """What is wrong with a decoded text, if anything."""
    if "\0" in text:
        return "it holds a NUL, so the file is damaged or not text. Mend the row, or set `encoding`."
    if text.isascii() or _is_whole(text):
        return ""
    at = next(at for at, character in enumerate(text) if "\ud800" <= character <= "\udfff")
    return (
        f"the byte 0x{ord(text[at]) & 0xFF:02x} after {text[max(0, at - 20) : at]!r} is damaged, or not UTF-8. "
        "Mend the row, or name the file's `encoding`."
    )


def _is_whole(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _unmarked_utf16(head: bytes) -> str | None:
    """Each of its ASCII characters has a NUL on one side."""
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) <= max(len(head) // 8, 4 * min(even, odd), 1):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


def _evidence(path: Path) -> tuple[list[str], int]:
    """From the start of a file: its runs of bytes that aren't UTF-8, and the count of other characters beyond ASCII."""
    decoder, strays, valid = codecs.getincrementaldecoder("utf-8")(KEEP_DAMAGE), list[str](), 0
    with decompressed(path) as (file, _):
        while len(strays) + valid < _ENOUGH_EVIDENCE:
            text = decoder.decode(block := file.read(1 << 16), final=not block)
            if not text.isascii():
                strays += _STRAY.findall(text)
                valid += len(text.encode(errors="ignore").translate(None, _ASCII).decode())
            if not block:
                break
    return strays, valid
