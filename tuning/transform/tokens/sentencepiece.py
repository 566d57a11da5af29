"""Put SentencePiece-style BPE into a form that the fast engine takes.

Such a tokenizer turns each space into `▁`, and spells a character that it lacks with tokens such as `<0xE8>`, one for
each byte. The engine gets a vocabulary with plain spaces instead, so that it has nothing to normalize.

Gemma's tokenizer does no more than that. Llama's also puts a *leading space* before a text, or before each stretch
between added tokens. The engine can't, so that space is put into the text itself:

    text                Hi<s>there
    Gemma's form        Hi<s>there
    Llama's form        ▁Hi<s>there
    its legacy form     ▁Hi<s>▁there
"""

import bisect
import itertools
import re
from dataclasses import dataclass
from typing import Any

from tuning.transform.document import Document

_SPACE = "\u2581"
_REPLACES_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_ADDS_LEADING_SPACE = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": _SPACE}, _REPLACES_SPACES]}
_BYTE_OF_TOKEN = {f"<0x{byte:02X}>": byte for byte in range(256)}


@dataclass(frozen=True)
class LeadingSpaces:
    """Where one tokenizer puts a space that the text doesn't have."""

    added_tokens: re.Pattern[str]
    """A pattern for every added token, the longest first. None of them gets a leading space."""
    plain_tokens: frozenset[str]
    """The added tokens that the tokenizer is set to read as plain text."""
    after_added_tokens: bool
    """Whether each stretch after an added token gets one, besides the start of the text."""
    before_spaces: bool
    """Whether a stretch that starts with a space gets another."""

    def added_to(self, document: Document) -> Document:
        """Return the document with its leading spaces. Each is trained if the character after it is."""
        text = document.text
        places = self._places_in(text)
        if not places:
            return document
        spaced = " ".join(text[start:end] for start, end in itertools.pairwise([0, *places, len(text)]))
        if document.spans is None:
            return Document(spaced)
        spans = [
            (start + bisect.bisect_left(places, start), end + bisect.bisect_left(places, end))
            for start, end in document.spans
        ]
        return Document(spaced, spans)

    def _places_in(self, text: str) -> list[int]:
        """Return the positions of the characters before which a space is put."""
        starts = [0]
        if self.after_added_tokens:
            starts += [token.end() for token in self.added_tokens.finditer(text) if token[0] not in self.plain_tokens]
        places = []
        for start in starts:
            token = self.added_tokens.match(text, start)
            is_empty = start == len(text) or (token is not None and token[0] not in self.plain_tokens)
            if not is_empty and (self.before_spaces or text[start] != " "):
                places.append(start)
        return places


def find_leading_spaces(settings: dict[str, Any], splits_special_tokens: bool) -> LeadingSpaces | None:
    """Return where a tokenizer puts leading spaces, if it puts any. One that isn't of this style is a ValueError.

    `settings` is the tokenizer's JSON, without its model.
    """
    normalizer = settings["normalizer"]
    match settings["pre_tokenizer"]:
        # Once the normalizer has run, no space is left to split at.
        case None | {"type": "Split", "pattern": {"String": " "}, "invert": False} if normalizer == _REPLACES_SPACES:
            return None
        case None if normalizer == _ADDS_LEADING_SPACE:
            after_added_tokens = before_spaces = True
        case {"type": "Metaspace", "replacement": "\u2581", "split": False, "prepend_scheme": scheme} if not normalizer:
            if scheme == "never":
                return None
            after_added_tokens, before_spaces = scheme == "always", False
        case _:
            raise ValueError("its vocabulary is not byte-level, and it doesn't treat spaces as Llama's or Gemma's does")

    tokens = settings["added_tokens"]
    longest_first = sorted((token["content"] for token in tokens), key=len, reverse=True)
    matches_nothing = "(?!)"
    pattern = re.compile("|".join(map(re.escape, longest_first)) or matches_nothing)
    plain_tokens = frozenset(token["content"] for token in tokens if token["special"] and splits_special_tokens)
    return LeadingSpaces(pattern, plain_tokens, after_added_tokens, before_spaces)


def with_plain_spaces(model: str) -> str:
    """Return the compact JSON of a model with `▁` and the space swapped, which is what the engine is given."""
    swapped = " ".join(piece.replace(" ", _SPACE) for piece in model.split(_SPACE))
    # No text is unknown, as `widths` makes sure. But only with this off does the engine split texts into words.
    return swapped.replace('"fuse_unk":true', '"fuse_unk":false', 1)


def hazards(settings: dict[str, Any]) -> set[str]:
    """Return what a text must not hold for the engine to take it.

    That is a real `▁`, an added token that a leading space could complete, and one that a normalizer changes.
    """
    found = {_SPACE}
    for token in settings["added_tokens"]:
        content = token["content"]
        if " " in content:
            found.add(content)
        if token["normalized"] and (_SPACE in content or settings["normalizer"] == _ADDS_LEADING_SPACE):
            found.add(content.replace(_SPACE, " "))
    return found


def widths(tokens: list[str], found_whole: set[str]) -> list[int]:
    """Return the number of bytes of text that each token stands for. `found_whole` has the added tokens in use.

    A vocabulary that can't spell every byte is a ValueError, since its token for an unknown text has no fixed width.
    """
    known = set(tokens)
    for token, byte in _BYTE_OF_TOKEN.items():
        is_character = byte < 128 and chr(byte) in known  # Gemma has a tab in the place of `<0x09>`.
        if token not in known and not is_character:
            raise ValueError(f"its vocabulary has no token for the byte {byte:#04x}")

    result = []
    for token in tokens:
        spelled = token.replace(_SPACE, " ")
        if token in _BYTE_OF_TOKEN:
            result.append(1)
        elif known.issuperset(spelled) or (spelled == token and token in found_whole):
            result.append(len(spelled.encode()))
        else:
            # No merge makes this token, yet the engine gives it for its own text. Those bytes then don't add up.
            result.append(0)
    return result
