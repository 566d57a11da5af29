"""JSON Lines, and JSON documents: an array of rows, an object that wraps one, or a run of indented rows."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tuning.errors import TuningError, listed
from tuning.json_text import DECODER
from tuning.sources.excerpts import BOM, Excerpt
from tuning.sources.json_scanner import Scanner
from tuning.sources.records import Record, byte_length

_MEMBER = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_OBJECTS = re.compile(r"\[\s*\{")
_MESSAGES = re.compile(r'\[\s*\{\s*"(role|content|from|value)"')


@dataclass(frozen=True)
class JsonLines:
    by_line = True

    def records(self, excerpt: Excerpt) -> Iterator[Record]:
        for number, line in enumerate(excerpt.lines(), 1):
            # Files that were joined bring their BOMs along.
            if text := line.lstrip(BOM).rstrip():
                yield Record(excerpt.place(number), text, byte_length(line))


@dataclass(frozen=True)
class JsonDocument:
    """It is read a row at a time."""

    wrapper: str | None = None
    """The key under which the rows stand."""
    by_line = False

    def records(self, excerpt: Excerpt) -> Iterator[Record]:
        with excerpt.open() as file:
            scanner = Scanner(file, excerpt)
            if self.wrapper is not None:
                yield from self._unwrapped(scanner)
            elif scanner.peek() == "[":
                yield from (scanner.record() for _ in scanner.items("[", "]"))
            else:
                while scanner.peek():
                    yield scanner.record()
            if scanner.peek():
                raise scanner.broken("not valid JSON: More text follows its end")

    def _unwrapped(self, scanner: Scanner) -> Iterator[Record]:
        for _ in scanner.items("{", "}"):
            key = scanner.key()
            if key == self.wrapper:
                yield from (scanner.record() for _ in scanner.items("[", "]"))
            elif scanner.sees(_OBJECTS):
                raise TuningError(
                    f"{scanner.place}: both {listed([self.wrapper, key])} hold rows. "
                    "Say which to read, as in `load_kwargs: {field: KEY}`, or save each in a file of its own."
                )
            else:
                scanner.record()


def json_form(head: str, is_column: Callable[[str], bool]) -> JsonLines | JsonDocument:
    """From the start of a file. The content tells, not the extension."""
    head = head.lstrip()
    if head.startswith("["):
        return JsonDocument()
    first = _first_value(head)
    is_alone = not first or not head[len(first) :].strip()
    if is_alone and (wrapper := _wrapper(head, is_column)) is not None:
        return JsonDocument(wrapper)
    is_indented = re.search(r"[\r\n]", first) if first else re.match(r'\{[ \t]*[\r\n]+\s*"', head)
    return JsonDocument() if is_indented else JsonLines()


def starts_with_row(head: str) -> bool:
    """Whether a file that is named as something else is JSON."""
    head = head.lstrip()
    first = _first_value(head)
    is_whole = bool(first) and head[len(first) :].lstrip()[:1] in ("", "{")
    return bool(re.match(r'(\[\s*)?\{\s*"[^"\n]+"\s*:', head)) and (is_whole or not first)


def _first_value(text: str) -> str:
    with suppress(ValueError, RecursionError):
        return text[: DECODER.raw_decode(text)[1]]
    return ""


def _wrapper(head: str, is_column: Callable[[str], bool]) -> Any:
    """The first key that holds a list of objects, unless the object is itself a row."""
    members = list(_members(head))
    if any(is_column(key) or _MESSAGES.match(head, start) for key, start in members):
        return None
    return next((key for key, start in members if _OBJECTS.match(head, start)), None)


def _members(head: str) -> Iterator[tuple[str, int]]:
    """The keys of the object that it starts with, as far as it goes, and where each one's value starts."""
    end = 0
    with suppress(ValueError, RecursionError):
        while member := _MEMBER.match(head, end):
            yield json.loads(member[1]), member.end()
            _, end = DECODER.raw_decode(head, member.end())
