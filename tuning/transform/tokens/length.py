"""What becomes of examples that are longer than the limit. A cut never adds a token, and never cuts an image.

An example that can't be used is cut to no tokens at all, so that the task's test drops it with the others.
"""

from typing import Literal

import numpy as np

from tuning.arrays import Ints, offsets_of
from tuning.transform.counts import Counts
from tuning.transform.examples import Examples


def fit(examples: Examples, limit: int, policy: Literal["truncate", "split", "drop"], counts: Counts) -> Examples:
    """Apply `on_long_row` to all examples at once, and count what is lost."""
    if policy == "truncate":
        return truncate(examples, limit, counts)
    if policy == "split":
        return _split(examples, limit, counts)
    lengths = examples.longest()
    return _shortened(examples, np.where(lengths > limit, 0, lengths), counts)


def truncate(examples: Examples, limit: int | Ints, counts: Counts) -> Examples:
    """Keep the first `limit` tokens of each example."""
    lengths = examples.longest()
    is_long = lengths > limit
    if not is_long.any():
        return examples
    ends = np.minimum(lengths, limit)
    ends[is_long & (examples.image_ends() > limit)] = 0
    kept = _shortened(examples, ends, counts)
    # An example with nothing left to train will be dropped, and counted as that.
    is_cut = is_long & (kept.trained_counts() > 0)
    counts.examples_cut += int(is_cut.sum())
    counts.tokens_cut += int((examples.lengths() - kept.lengths())[is_cut].sum())
    return kept


def _split(examples: Examples, limit: int, counts: Counts) -> Examples:
    """Cut each example into pieces of `limit` tokens. All of its images must fit into the first piece."""
    lengths = examples.longest()
    # The first piece may have to give up its last token, as `piece_starts` explains.
    is_unusable = (lengths > limit) & (examples.image_ends() > limit - 1)
    if is_unusable.any():
        lengths = np.where(is_unusable, 0, lengths)
        examples = _shortened(examples, lengths, counts)

    numbers, starts = piece_starts(lengths, limit)
    # Each piece ends where the next starts, except the last of each example.
    ends = np.roll(starts, -1)
    ends[np.diff(numbers, append=-1) != 0] = lengths
    pieces = examples.cut(numbers, starts, ends)
    counts.examples_split += int((lengths > limit).sum())
    # Nothing predicts the first token of a piece, so each cut through trained text loses one trained token.
    counts.trained_tokens_lost += int(examples.trained_counts().sum() - pieces.trained_counts().sum())
    return pieces


def piece_starts(lengths: Ints, limit: int) -> tuple[Ints, Ints]:
    """For each piece that splitting gives, the number of its example, and the position in that at which it starts."""
    piece_counts = np.maximum(1, (lengths + limit - 1) // limit)
    numbers = np.repeat(np.arange(len(lengths)), piece_counts)
    starts = (np.arange(len(numbers)) - offsets_of(piece_counts)[numbers]) * limit
    # A last piece of one token would train nothing, so it takes a token from the piece before.
    starts[(starts > 0) & (starts == lengths[numbers] - 1)] -= 1
    return numbers, starts


def _shortened(examples: Examples, ends: Ints, counts: Counts) -> Examples:
    """Cut each example at its end in `ends`, and count the trained tokens that this loses."""
    kept = examples.cut(np.arange(len(examples)), np.zeros_like(ends), ends)
    counts.trained_tokens_lost += int(examples.trained_counts().sum() - kept.trained_counts().sum())
    return kept
