"""What the handlers of one chunk share: the encoder, the dataset's options, and the count of all that is left out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tuning.engines.checked import Usage
from tuning.examples import Example
from tuning.handlers.encoder import Document, Encoder
from tuning.spec.dataset import TrainOn


@dataclass(frozen=True)
class Options:
    """A dataset's keys that decide what is rendered and what is trained."""

    system_prompt: str | None
    train_on: TrainOn
    chat_template_kwargs: dict[str, Any]
    response_template: str | None
    instruction_template: str | None


@dataclass
class Context:
    encoder: Encoder
    options: Options
    usage: Usage
    counts: Counter[str] = field(default_factory=Counter)
    """`rows` read, `examples_cut`, `examples_dropped`, `tokens_cut` and `trained_tokens_lost`."""
    dropped: Counter[str] = field(default_factory=Counter)
    """Rows, by reason."""
    rejects: list[tuple[int, str]] = field(default_factory=list)
    """The bad rows among those: each one's number in the chunk, and what is wrong with it."""
    stops: set[str] = field(default_factory=set)
    """The tokens that the examples teach a model to stop on."""
    unread: set[str] = field(default_factory=set)
    """What conversations came with, and the chat template didn't show."""

    def encode(self, documents: Sequence[Document]) -> list[Example]:
        for document in documents:
            self.stops |= {self.encoder.eos_token} if document.add_eos else document.stops
        return self.encoder.encode(documents, self.usage)

    def truncate(self, example: Example, limit: int) -> Example:
        if len(example) <= limit:
            return example
        kept = example.cut(0, limit)
        self.counts["trained_tokens_lost"] += example.trained_tokens - kept.trained_tokens
        if kept.trained_tokens:  # Otherwise it will be dropped, and counted as that.
            self.counts.update(examples_cut=1, tokens_cut=len(example) - limit)
        return kept
