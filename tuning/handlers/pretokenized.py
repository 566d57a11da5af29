"""Rows that are tokens already."""

import numpy as np

from tuning.errors import TuningError
from tuning.examples import UNTRAINED, Example, Ints
from tuning.handlers.context import Context
from tuning.handlers.fields import Fields


class MarkedIds(list[int]):
    """Ids that `response_template` has masked. The mask stays with them, whatever a later handler does to `labels`."""

    def __init__(self, example: Example) -> None:
        super().__init__(example.input_ids.tolist())
        self.mask = example.labels != UNTRAINED


def read_pretokenized(fields: Fields, context: Context) -> list[Example]:
    ids = fields.ints("input_ids")
    labels = fields.ints("labels", len(ids)) if "labels" in fields else ids
    if isinstance(marked := fields.value("input_ids"), MarkedIds) and len(marked.mask) == len(ids):
        labels = np.where(marked.mask, labels, UNTRAINED)
    for mask in ("completion_mask", "assistant_masks"):
        if mask in fields:
            labels = np.where(fields.ints(mask, len(ids)), labels, UNTRAINED)
    if "attention_mask" in fields:
        attended = fields.ints("attention_mask", len(ids)) != 0
        ids, labels = ids[attended], labels[attended]
    _check_vocabulary("input_ids", ids, context.encoder.vocabulary_size)
    _check_vocabulary("labels", labels[labels != UNTRAINED], context.encoder.vocabulary_size)
    return [
        Example(ids, labels, _lengths(fields, len(ids))) if "seq_lengths" in fields else Example.single(ids, labels)
    ]


def _lengths(fields: Fields, total: int) -> Ints:
    lengths = fields.ints("seq_lengths")
    if lengths.sum() != total or (lengths < 1).any():
        raise TuningError(
            f"`seq_lengths` must be positive and sum to the {total} tokens; found {lengths.tolist()!r:.60}."
        )
    return lengths


def _check_vocabulary(name: str, ids: Ints, size: int) -> None:
    for stray in ids[(ids < 0) | (ids >= size)]:
        raise TuningError(
            f"`{name}` holds {stray}, but the tokenizer's vocabulary has {size} ids. "
            "Use the tokenizer that made this data."
        )
