"""Say for each document of a batch which row it came from."""

from typing import NamedTuple

from tuning.arrays import offsets_of, sum_per_list
from tuning.loader.sequence import ExampleSequence
from tuning.order.mix import Draw
from tuning.sources.places import Place
from tuning.transform.examples import Example
from tuning.transform.tokens.flat import Tokens


class TracedDocument(NamedTuple):
    """One document of a batch."""

    dataset: str
    place: Place | None
    """The place of its row. An export doesn't know that."""
    digest: int
    """That of its example, which may hold other documents too if its row was a pack."""
    tokens: int
    trained_tokens: int


def trace_documents(
    sequence: ExampleSequence, draws: list[Draw], examples: list[list[Example[Tokens]]]
) -> list[TracedDocument]:
    """Return the documents of these draws, whose examples have been read, in the order in which a batch has them."""
    documents = []
    for draw, of_draw in zip(draws, examples, strict=True):
        name = sequence.fingerprint.datasets[draw.dataset].name
        entries = draw.window.store.index[draw.numbers][["digest", "length", "trained"]].tolist()
        for example, (digest, length, trained) in zip(of_draw, entries, strict=True):
            place = example.origin.place() if example.origin and sequence.has_origins[draw.dataset] else None
            packs = [tokens for tokens in example.sequences.values() if len(tokens.seams)]
            for sizes in _sizes_of_documents(packs[0]) if packs else [(length, trained)]:
                documents.append(TracedDocument(name, place, digest, *sizes))
    return documents


def _sizes_of_documents(pack: Tokens) -> list[tuple[int, int]]:
    lengths, _ = pack.document_lengths()
    trained = sum_per_list(pack.is_trained(), offsets_of(lengths))
    return list(zip(lengths.tolist(), trained.tolist(), strict=True))
