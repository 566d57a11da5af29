"""Find the text of a ledger's rows again, by making examples of the chunks in which those rows stood."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from tuning.catalog.catalog import Catalog
from tuning.errors import TuningError
from tuning.log import log
from tuning.report.examples import Piece, pieces_of
from tuning.report.run import Entry
from tuning.sources.chunk import Chunk
from tuning.sources.dataset import Source
from tuning.sources.discovery import find_sources
from tuning.sources.places import CompactPlaces, LineCounter
from tuning.transform.chunk import transform_chunk


def find_texts(catalog: Catalog, entries: list[Entry]) -> dict[str, list[Piece]]:
    """Return the text of each entry's example by its digest. One whose row has changed, or is gone, is missing."""
    texts: dict[str, list[Piece]] = {}
    for index, dataset in enumerate(catalog.config.datasets):
        own = [entry for entry in entries if entry["dataset"] == dataset.name and entry["line"] is not None]
        if not own:
            continue
        try:
            source, _ = find_sources(dataset, catalog.settings.streaming)
            texts |= _texts_in(source, catalog, index, own)
        except TuningError as error:
            log.warning(f"the rows of {dataset.name!r} are shown without their text: {error}")
    return texts


def _texts_in(source: Source, catalog: Catalog, index: int, entries: list[Entry]) -> Iterator[tuple[str, list[Piece]]]:
    recipe = replace(catalog.recipe_of(index), on_bad_row="skip")
    digests = {entry["digest"] for entry in entries}
    for chunk in _chunks_with(source, entries):
        result = transform_chunk(chunk, recipe)
        for number, value in enumerate(result.index["digest"].tolist()):
            if (digest := f"{value:016x}") in digests:
                sequences = [tokens[number] for tokens in result.examples.sequences.values()]
                yield digest, [piece for tokens in sequences for piece in pieces_of(catalog, tokens)]


def _chunks_with(source: Source, entries: list[Entry]) -> Iterator[Chunk]:
    """Yield the chunks that have the entries' lines. Files are known by their last names, since they may have moved."""
    wanted = {(_last_name(entry["file"]), entry["line"]) for entry in entries}
    names = {name for name, _ in wanted}
    lines = LineCounter()
    for part in source.parts:
        if part.stamps and names.isdisjoint(stamp.path.name for stamp in part.stamps):
            continue
        for chunk in part.chunks():
            if _has_any(lines.settled(chunk.places()), wanted):
                yield chunk


def _has_any(places: CompactPlaces, wanted: set[tuple[str, int]]) -> bool:
    """Whether one of these lines lies among the places, or between two of them."""
    return any(
        name == _last_name(run.file) and run.numbers[0] <= line <= run.numbers[-1]
        for run in places.runs
        if run.numbers
        for name, line in wanted
    )


def _last_name(file: str) -> str:
    return PurePath(file).name
