"""From a file's bytes to text.

Decoding never fails. A byte that doesn't fit the encoding is kept as a lone surrogate, and makes only its own row bad.

A file with no BOM and no `encoding` is presumed to be UTF-8. Only when a line isn't do we ask whether the file is
Windows-1252 or the line is damaged, so a clean file is never read twice.
"""

import codecs
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuning.sources.compression import decompressed

KEEP_DAMAGE = "tuning-keep-damage"
"""An error handler like Python's `surrogateescape`, which also keeps the ASCII bytes of a damaged UTF-16 file."""

BOM = "\ufeff"

# UTF-32 comes before UTF-16, because their little-endian BOMs start alike.
_BOMS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_WINDOWS = "cp1252"
_SURROGATE = re.compile("[\ud800-\udfff]")

# A sample is made of snippets: bytes beyond ASCII, and a few on each side. With more ASCII around it, any script would
# pass for Windows-1252.
_SNIPPET = re.compile(rb"[\x00-\x7f]{0,4}[\x80-\xff]+[\x00-\x7f]{0,4}")
_ENOUGH_SNIPPETS = 200
_BLOCK_BYTES = 1 << 16
# In a sample that was decoded as UTF-8, these find the runs of bytes that didn't fit, and the characters that did.
_STRAY_RUN = re.compile("[\udc80-\udcff]+")
_VALID_CHARACTER = re.compile("[^\x00-\x7f\udc80-\udcff]")
# These are bytes that Windows-1252 lacks or hardly uses, and the remains of UTF-8's commonest characters.
_DAMAGED_RUN = re.compile("[\udc81\udc8d\udc8f\udc90\udc9d\udcfe\udcff]|^(\udcc2|\udcc3|\udce2\udc80|\udcf0\udc9f)$")


def _keep_damage(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    damaged = error.object[error.start : error.end]
    return "".join(chr(0xDC00 + byte) for byte in damaged), error.end


codecs.register_error(KEEP_DAMAGE, _keep_damage)


@dataclass(eq=False)
class WindowsDetector:
    """Finds out, the first time that it is asked, whether a file that isn't valid UTF-8 is Windows-1252."""

    path: Path
    is_json: bool
    on_found: Callable[[], None] | None
    answer: bool | None = None

    @property
    def is_windows(self) -> bool:
        if self.answer is None:
            self.settle(_looks_like_windows(_read_sample(self.path), is_json=self.is_json))
        return bool(self.answer)

    def settle(self, answer: bool) -> None:
        """Take this answer, unless there is one already."""
        if self.answer is not None:
            return
        self.answer = answer
        if answer and self.on_found:
            self.on_found()

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker tells the user nothing. It hands its answer back to the main process, which does.
        return WindowsDetector, (self.path, self.is_json, None, self.answer)


@dataclass(frozen=True)
class Encoding:
    """How to decode a file: first as `name` with `KEEP_DAMAGE`, and then each piece of text through `fix`."""

    name: str
    detector: WindowsDetector | None = None
    """This is set while UTF-8 is only presumed, so that the file may still turn out to be Windows-1252."""

    @property
    def may_be_windows(self) -> bool:
        """Whether `fix` may change a text. After `settled_for`, that is so only if the bytes are Windows-1252."""
        return self.detector is not None

    def fix(self, text: str) -> str:
        """Decode a text again as Windows-1252, if it wasn't UTF-8 and the file is in that encoding."""
        if self.detector is None or _is_valid(text) or not self.detector.is_windows:
            return text
        return text.encode(errors="surrogateescape").decode(_WINDOWS, KEEP_DAMAGE)

    def settled_for(self, data: bytes) -> "Encoding":
        """Give the encoding of these bytes of the file, with nothing left to detect, so that a worker needn't."""
        if self.detector is not None and not _is_utf8(data) and self.detector.is_windows:
            return self  # The detector remembers its answer, also when it is pickled.
        return Encoding(self.name)


def find_encoding(path: Path, head: bytes, given: str | None, on_windows: Callable[[], None]) -> Encoding:
    """Choose a file's encoding from its first bytes. `on_windows` is called if it later proves to be Windows-1252."""
    for bom, name in _BOMS.items():
        if head.startswith(bom):
            return Encoding(name)
    if given:
        return Encoding(given)
    if utf16 := _utf16_without_bom(head):
        return Encoding(utf16)
    is_json = head.lstrip().startswith((b"{", b"["))
    return Encoding("utf-8", WindowsDetector(path, is_json, on_windows))


def describe_damage(text: str) -> str | None:
    """Tell the user what is wrong with a decoded text. An undamaged text gives None."""
    if "\0" in text:
        return "it holds a NUL, so the file is damaged or not text. Fix the row, or set `encoding`."
    if _is_valid(text):
        return None
    surrogate = _SURROGATE.search(text)
    assert surrogate
    byte = ord(surrogate[0]) & 0xFF
    before = text[max(0, surrogate.start() - 20) : surrogate.start()]
    return (
        f"the byte 0x{byte:02x} after {before!r} is damaged, or not UTF-8. Fix the row, or name the file's `encoding`."
    )


def _is_valid(text: str) -> bool:
    """Whether a decoded text is free of the surrogates that stand for damaged bytes."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def has_decoded_characters(text: str) -> bool:
    """Whether a text has any character beyond ASCII that isn't a damaged byte."""
    return not text.isascii() and _VALID_CHARACTER.search(text) is not None


def _is_utf8(data: bytes) -> bool:
    if data.isascii():
        return True
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def _utf16_without_bom(head: bytes) -> str | None:
    """Recognise UTF-16 by the NUL beside each ASCII character, which is always on the same side."""
    even_nuls = head[::2].count(0)
    odd_nuls = head[1::2].count(0)
    fewer, more = sorted([even_nuls, odd_nuls])
    if more <= max(1, len(head) // 8) or more <= 4 * fewer:
        return None
    return "utf-16-le" if odd_nuls > even_nuls else "utf-16-be"


def _read_sample(path: Path) -> bytes:
    """Collect a file's first bytes beyond ASCII, however far into the file they are."""
    snippets: list[bytes] = []
    with decompressed(path) as (file, _):
        while len(snippets) < _ENOUGH_SNIPPETS:
            block = file.read(_BLOCK_BYTES)
            if not block:
                break
            if not block.isascii():
                snippets += _SNIPPET.findall(block)
    # Nothing goes between the snippets, so a character that a block's end cut in two is whole again.
    return b"".join(snippets)


def _looks_like_windows(sample: bytes, *, is_json: bool) -> bool:
    """Whether a sample that isn't valid UTF-8 is Windows-1252, and neither damaged nor in another script.

    Western text has its bytes beyond ASCII alone or in pairs, which we call accents. They are next to never valid
    UTF-8. The clear cases, which docs/files.md promises, are settled by counting them, because charset_normalizer knows
    nothing of damage and finds a lone "€" senseless. It decides where most runs are accents and some are longer.
    """
    text = sample.decode(errors="surrogateescape")
    runs = _STRAY_RUN.findall(text)
    accents = [run for run in runs if len(run) <= 2 and not _DAMAGED_RUN.search(run)]
    # JSON is UTF-8 by its standard, so one stray byte in it is more likely damage.
    fewest_accents = 2 if is_json else 1
    if len(accents) < fewest_accents or len(accents) <= 10 * len(_VALID_CHARACTER.findall(text)):
        return False
    if all(len(run) <= 2 for run in runs):
        return True
    if 2 * len(accents) <= len(runs):
        return False

    import charset_normalizer  # Few files get this far, so the import is put off until one does.

    # A byte that Windows-1252 lacks should make its own row bad, and not rule out the encoding.
    readable = sample.decode(_WINDOWS, "ignore").encode(_WINDOWS)
    # Snippets are denser in accents than whole texts, for which the default threshold is meant.
    best = charset_normalizer.from_bytes(readable, cp_isolation=[_WINDOWS], threshold=1, enable_fallback=False).best()
    return best is not None
