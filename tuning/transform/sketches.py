"""Sketch each row's text, so that similar rows can be found later without reading any row again.

A *run* is five words in a row, or all words of a shorter text. The *similarity* of two rows is Jaccard's: the number of
runs that both have, over the number that either has. A row's *sketch* has two parts:

- The hashes of its runs, from which the similarity with another row is worked out.
- Its MinHash *signature*: for each of 128 ways to scramble those hashes, the least. Two rows agree in any one entry
  with a probability that equals their similarity, which is how `catalog/near_duplicates.py` finds rows to compare.

Cursors depend on which rows are dropped, so the hashes have fixed keys, use only integers, and must never change.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from tuning.arrays import Ints, Lists, bounds_of_each_run, first_of_each_run, offsets_of, sum_per_list
from tuning.shuffle import scramble
from tuning.transform.examples import LABEL, Examples
from tuning.transform.own_text import RowTexts
from tuning.transform.words import only_words

RUN_WORDS = 5
SIGNATURE_LENGTH = 128

# Multiplying by an odd number loses no bits.
_PLACE_FACTORS = scramble(np.arange(RUN_WORDS), "place in a run") | np.uint64(1)
_SIGNATURE_FACTORS = scramble(np.arange(SIGNATURE_LENGTH), "signature").astype(np.uint32) | np.uint32(1)


class Runs(NamedTuple):
    """The hashes of the runs in each of a row's two texts, sorted and each once."""

    dialogue: Ints
    own: Ints

    def similarity(self, other: "Runs") -> float:
        """The lesser of the similarities of the two texts."""
        return min(_jaccard(self.dialogue, other.dialogue), _jaccard(self.own, other.own))


@dataclass(frozen=True)
class Sketches:
    """A sketch for each of a chunk's examples. A row's first example has the row's, and the others an empty one."""

    signatures: Ints
    """The signature of each example's `dialogue_runs`, as one row of a matrix."""
    dialogue_runs: Lists
    own_runs: Lists
    """These are left empty where the two texts are the same, as they are in most rows."""

    def runs(self, example: int) -> Runs:
        dialogue, own = self.dialogue_runs.list_at(example), self.own_runs.list_at(example)
        return Runs(dialogue, own if len(own) else dialogue)


def sketch_rows(texts: list[RowTexts], examples: Examples) -> Sketches:
    """Sketch the rows of a chunk's examples. `texts` has an entry for each of those rows."""
    dialogues, own_texts = [""] * len(examples), [""] * len(examples)
    salts = np.zeros(len(examples), np.uint64)
    for row, (first, end) in zip(texts, bounds_of_each_run(examples.rows), strict=True):
        dialogues[first] = row.dialogue
        if row.own != row.dialogue:
            own_texts[first] = row.own
        salts[first] = _salt(examples, first, end)
    dialogue_runs = _runs(dialogues, salts)
    return Sketches(_signatures(dialogue_runs), dialogue_runs, _runs(own_texts, salts))


def _salt(examples: Examples, first: int, end: int) -> int:
    """A hash of a row's images and its good-or-bad labels. Rows that differ in it share no run."""
    images = [file.digest for images in examples.images[first:end] if images for file in images.files]
    labels = ["good" if label else "bad" for label in examples.values.get(LABEL, [])[first:end]]
    return xxhash.xxh3_64_intdigest(" ".join(images + labels).encode())


def _runs(texts: list[str], salts: Ints) -> Lists:
    """For each text, the hashes of its runs, sorted and each once."""
    words: list[bytes] = []
    word_counts = np.zeros(len(texts), np.int64)
    for number, text in enumerate(texts):
        if own_words := only_words(text).split():
            own_words += [b""] * (RUN_WORDS - len(own_words))  # A short text is filled up to one run.
            words += own_words
            word_counts[number] = len(own_words)
    word_hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, words), np.uint64, len(words))

    # A run starts at each word of a text but its last four.
    run_counts = np.maximum(0, word_counts - (RUN_WORDS - 1))
    offsets = offsets_of(run_counts)
    first_words = np.arange(offsets[-1]) + np.repeat(offsets_of(word_counts)[:-1] - offsets[:-1], run_counts)
    sums = np.repeat(salts, run_counts)
    for place, factor in enumerate(_PLACE_FACTORS):
        sums += word_hashes[first_words + place] * factor
    return _sorted_and_distinct(Lists(scramble(sums, "run"), offsets))


def _sorted_and_distinct(lists: Lists) -> Lists:
    flat, offsets = lists
    for start, end in itertools.pairwise(offsets.tolist()):
        flat[start:end].sort()
    is_kept = first_of_each_run(flat)
    is_kept[offsets[offsets < len(flat)]] = True  # A list may start with the value that ends the one before.
    return Lists(flat[is_kept], offsets_of(sum_per_list(is_kept, offsets)))


def _signatures(runs: Lists) -> Ints:
    """The signature of each list of runs. An entry keeps only 16 bits, which suffice to tell whether two are equal."""
    signatures = np.zeros((len(runs.offsets) - 1, SIGNATURE_LENGTH), np.uint16)
    filled = np.flatnonzero(np.diff(runs.offsets))
    starts, short_hashes = runs.offsets[filled], runs.flat.astype(np.uint32)
    for entry, factor in enumerate(_SIGNATURE_FACTORS):
        signatures[filled, entry] = np.minimum.reduceat(short_hashes * factor, starts).astype(np.uint16)
    return signatures


def _jaccard(ours: Ints, theirs: Ints) -> float:
    """The similarity of two sorted sets. A row with no word is similar to none."""
    if not len(ours) or not len(theirs):
        return 0
    shared = int(np.count_nonzero(theirs.take(theirs.searchsorted(ours), mode="clip") == ours))
    return shared / (len(ours) + len(theirs) - shared)
