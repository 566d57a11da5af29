"""The likely mistakes in preference data that only its examples show. Of a stream, the first window is looked at."""

from collections.abc import Iterator

import xxhash

from tuning.findings import Finding
from tuning.loader.sequence import ExampleSequence
from tuning.order.position import DatasetPosition
from tuning.transform.examples import LABEL, SIDES, Example
from tuning.transform.tokens.flat import Tokens

# Fewer examples than this may be one-sided by chance.
_ENOUGH_EXAMPLES = 20
_NEARLY_ALWAYS = 0.9
_LOPSIDED_LABELS = 2 / 3


def check_preferences(sequence: ExampleSequence) -> Iterator[Finding]:
    """Yield the warnings about the pairs or the labels of the training examples, if the task has either."""
    if sequence.task.sequences == SIDES:
        yield from _check_pairs(sequence)
    elif LABEL in sequence.task.values:
        yield from _check_labels(sequence)


def _examples(sequence: ExampleSequence, dataset: int) -> Iterator[Example[Tokens]]:
    window = sequence.mix.datasets[dataset].window_at(DatasetPosition(dataset)).window
    return (window.store[number] for number in window.numbers.tolist())


def _check_pairs(sequence: ExampleSequence) -> Iterator[Finding]:
    seen: set[tuple[int, int]] = set()
    for dataset, name in enumerate(sequence.names):
        pairs = longer = 0
        reversals = []
        for example in _examples(sequence, dataset):
            chosen, rejected = (example.sequences[side] for side in SIDES)
            pairs += 1
            longer += int(chosen.is_trained().sum() > rejected.is_trained().sum())
            digests = xxhash.xxh3_64_intdigest(chosen.ids.data), xxhash.xxh3_64_intdigest(rejected.ids.data)
            if digests[::-1] in seen and example.origin:
                reversals.append(example.origin)
            seen.add(digests)
        if pairs >= _ENOUGH_EXAMPLES and longer >= _NEARLY_ALWAYS * pairs:
            message = (
                f"the chosen answer is the longer in {longer:,} of {pairs:,} pairs, so the model may only learn to "
                "write more"
            )
            yield Finding("longer_is_chosen", name, message, "Add pairs in which the shorter answer is the better")
        if reversals:
            message = (
                f"{len(reversals):,} pair(s) also occur the other way round, so the two cancel out. "
                f"The first: {reversals[0].place().at_once()}"
            )
            yield Finding("reversed_pairs", name, message, "Keep the one that is right, or remove both")


def _check_labels(sequence: ExampleSequence) -> Iterator[Finding]:
    """Good and bad answers may stand in datasets of their own, so only the sum over all datasets counts."""
    datasets = range(len(sequence.names))
    labels = [example.values[LABEL] for dataset in datasets for example in _examples(sequence, dataset)]
    good, bad = labels.count(True), labels.count(False)
    if len(labels) >= _ENOUGH_EXAMPLES and max(good, bad) > _LOPSIDED_LABELS * len(labels):
        message = f"all datasets together have {good:,} good and {bad:,} bad answers"
        remedy = "Even them out in the mix, or with --desirable-weight and --undesirable-weight"
        yield Finding("lopsided_labels", sequence.names[0], message, remedy)
