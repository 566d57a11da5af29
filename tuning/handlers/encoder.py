"""From text with trained spans to ids and labels."""

import datetime
import json
import threading
from collections.abc import Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from tuning.chat.conversation import Conversation, Span
from tuning.chat.masking import Masker
from tuning.chat.template import ChatTemplate
from tuning.errors import TuningError
from tuning.examples import UNTRAINED, Example

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


@dataclass(frozen=True)
class Document:
    text: str
    spans: Sequence[Span] | None = None
    """The characters to train. None is all of them."""
    add_bos: bool = True
    """Where the tokenizer would, and the text doesn't start with one."""
    add_eos: bool = True
    """Unless the text ends in one. It is trained if the text's end is."""
    stops: Set[str] = frozenset()
    """The tokens in the text at which a model learns to stop."""

    def __post_init__(self) -> None:
        try:
            self.text.encode()
        except UnicodeEncodeError as error:
            half = self.text[error.start]
            raise TuningError(
                f"the text holds {half!r}, which is half of a character. Mend or remove the row."
            ) from None


class Encoder:
    """The user's tokenizer and its chat template."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast", date: datetime.date, template_origin: str) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise TuningError(
                f"expected a fast tokenizer, as AutoTokenizer loads it; found {type(tokenizer).__name__}."
            )
        self.tokenizer = tokenizer
        self.date = date
        self.template_origin = template_origin
        """Where the chat template is from, for messages."""
        self.lock = threading.Lock()
        """Streams work in threads of their own, and a tokenizer takes one call at a time."""
        self._maskers: dict[str, Masker] = {}

    def encode(self, documents: Sequence[Document]) -> list[Example]:
        """Each text is tokenized whole, as at inference."""
        if not documents:
            return []
        texts = [document.text for document in documents]
        batch = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return list(map(self._example, documents, batch["input_ids"], batch["offset_mapping"]))

    def _example(self, document: Document, ids: list[int], offsets: list[Span]) -> Example:
        bos = self._bos if document.add_bos and ids[:1] != self._bos else []
        eos = self._eos if document.add_eos and not document.text.rstrip().endswith(self.eos_token) else []
        input_ids = np.array([*bos, *ids, *eos], np.int32)
        labels = input_ids.copy()
        if document.spans is not None:
            labels[: len(bos)] = UNTRAINED
            labels[len(bos) : len(bos) + len(ids)][~_touch(offsets, document.spans)] = UNTRAINED
            if all(end < len(document.text) for _, end in document.spans):
                labels[len(bos) + len(ids) :] = UNTRAINED
        return Example.single(input_ids, labels)

    @cached_property
    def _bos(self) -> list[int]:
        """The BOS, if the tokenizer puts one before plain text."""
        first = self.tokenizer("a")["input_ids"][0]
        return [first] if first in (self.tokenizer.bos_token_id, self.tokenizer.cls_token_id) else []

    @cached_property
    def _eos(self) -> list[int]:
        return [self.tokenizer.eos_token_id]

    @cached_property
    def eos_token(self) -> str:
        if not self.tokenizer.eos_token:
            raise TuningError("the tokenizer has no `eos_token` to end a text with. Name one as `eos_token`.")
        return str(self.tokenizer.eos_token)

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        return dict(self.tokenizer.special_tokens_map)

    @cached_property
    def vocabulary_size(self) -> int:
        return int(max(self.tokenizer.get_vocab().values())) + 1

    def masker(self, conversation: Conversation) -> Masker:
        """For the chat template. A tokenizer may have a second one, for conversations with tools."""
        if not self.tokenizer.chat_template:
            raise TuningError(
                "the tokenizer has no chat template. Give one as `chat_template` or `chat_template_path`."
            )
        source = self.tokenizer.get_chat_template(tools=conversation.variables.get("tools"))
        if source not in self._maskers:
            self._maskers[source] = Masker(ChatTemplate(source, self.special_tokens, self.date))
        return self._maskers[source]

    @cached_property
    def vocabulary_digest(self) -> str:
        """Equal for two tokenizers that give the same tokens the same ids."""
        vocabulary = self.tokenizer.get_vocab()
        tokens, ids = list(vocabulary), np.fromiter(vocabulary.values(), "<i4")
        order = np.argsort(ids)
        return xxhash.xxh3_128_hexdigest(
            ids[order].tobytes() + "\0".join([tokens[at] for at in order.tolist()]).encode()
        )

    @cached_property
    def template_digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(json.dumps(self.tokenizer.chat_template, sort_keys=True).encode())

    @cached_property
    def digest(self) -> str:
        """Of all that could change an id."""
        tokenizer = self.tokenizer
        # What stands before is padding and truncation, which each call to the tokenizer sets afresh.
        backend = tokenizer.backend_tokenizer.to_str().partition('"added_tokens"')[2]
        settings = [type(tokenizer).__name__, tokenizer.split_special_tokens, tokenizer.model_max_length]
        parts = [settings, self.special_tokens, tokenizer.chat_template, self.date.isoformat()]
        return xxhash.xxh3_128_hexdigest((backend + json.dumps(parts)).encode())


def _touch(offsets: list[Span], spans: Sequence[Span]) -> "np.ndarray[tuple[int], np.dtype[np.bool]]":
    """Which tokens reach into a span. Some tokenizers give a token of spaces no width, and place it at its end."""
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    touched = np.zeros(len(offsets), bool)
    for start, end in spans:
        touched |= (ends > start) & ((starts < end) | (ends <= end))
    return touched
