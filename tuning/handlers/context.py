"""What the handlers of one chunk share: the encoder, and the count of all that they leave out."""

from collections import Counter
from dataclasses import dataclass, field

from tuning.examples import Example
from tuning.handlers.encoder import Encoder


@dataclass
class Context:
    encoder: Encoder
    counts: Counter[str] = field(default_factory=Counter)
    """`rows` read, `examples_cut` and `tokens_cut`."""
    dropped: Counter[str] = field(default_factory=Counter)
    """Rows, by reason."""

    def truncate(self, example: Example, limit: int) -> Example:
        """What is left with nothing to train isn't counted here, since it will be dropped."""
        if len(example) <= limit:
            return example
        kept = example.cut(0, limit)
        if kept.trained_tokens:
            self.counts.update(examples_cut=1, tokens_cut=len(example) - limit)
        return kept
