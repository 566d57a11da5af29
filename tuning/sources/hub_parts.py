"""Read files on the Hugging Face Hub in few requests, since it allows only some thousands in five minutes."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tuning.errors import file_errors
from tuning.sources.binary import fetched_ahead
from tuning.sources.chunk import Chunk, chunk_bytes
from tuning.sources.parts import Part, Span, runs_of

# A streaming cursor counts in parts, so this number belongs to its format.
_CHUNKS_PER_PART = 8


def with_hub_parts_joined(parts: list[Part]) -> list[Part]:
    """Join the small parts that follow each other in a file on the Hub. Their chunks stay as they are."""
    runs = runs_of(parts, _CHUNKS_PER_PART * chunk_bytes(), _read_the_same_hub_file)
    return [in_few_requests(run) for run in runs]


def in_few_requests(run: list[Part]) -> Part:
    """Return one part for a run of parts. On the Hub, it fetches all their bytes at once before it reads them."""
    first = run[0]
    if len(run) == 1 and (first.is_one_chunk or not first.is_rationed):
        return first
    stamps = list(dict.fromkeys(stamp for part in run for stamp in part.stamps))
    return Part(sum(part.size for part in run), partial(_read_run, run), stamps=stamps)


def _read_the_same_hub_file(last: Part, part: Part) -> bool:
    if not part.is_rationed or not part.spans or not last.spans:
        return False
    return last.spans[-1].path == part.spans[0].path


def _read_run(run: list[Part]) -> Iterator[Chunk]:
    with ExitStack() as held:
        for path, start, end in _merged([span for part in run for span in part.spans]):
            with file_errors(f"read {path}"):
                held.enter_context(fetched_ahead(path, start, end))
        for part in run:
            yield from part.chunks()


def _merged(spans: list[Span]) -> Iterator[Span]:
    """Join the spans of each file that overlap, or have less than a chunk between them."""
    by_file: dict[Path, list[Span]] = {}
    for span in spans:
        by_file.setdefault(span.path, []).append(span)
    for own in by_file.values():
        current, *others = sorted(own, key=lambda span: span.start)
        for span in others:
            if span.start > current.end + chunk_bytes():
                yield current
                current = span
            else:
                current = current._replace(end=max(current.end, span.end))
        yield current
