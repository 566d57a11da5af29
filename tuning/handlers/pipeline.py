"""The per-chunk function: a chunk of rows in, its examples out.

It sees neither the seed, the weights, packing nor the topology, so changing those costs no tokenizing.
"""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from tuning.errors import located
from tuning.examples import Example
from tuning.handlers.cells import cell
from tuning.handlers.context import Context
from tuning.handlers.encoder import Document, Encoder
from tuning.handlers.shapes import Layout, choose_layout, column_names, confirm_layout
from tuning.handlers.steps import Step
from tuning.sources.chunk import Chunk, Place, Row
from tuning.spec.dataset import Shape


@dataclass(frozen=True)
class Recipe:
    """All that the per-chunk function is told."""

    encoder: Encoder
    steps: list[Step]
    shape: Shape | None
    columns: dict[str, str]
    group_by: str | None
    max_seq_length: int

    def describe(self) -> list[object]:
        steps = [step.digest for step in self.steps]
        return [self.encoder.digest, steps, self.shape, self.columns, self.group_by, self.max_seq_length]


class RowExamples(NamedTuple):
    group: int
    """A hash of the raw row, or of its `group_by` column."""
    examples: list[Example]


@dataclass(frozen=True)
class Processed:
    rows: list[RowExamples]
    """Those that gave examples. The others are counted in `context.dropped`."""
    context: Context
    layout: Layout | None
    column_names: list[str]


class _Handled(NamedTuple):
    place: Place
    group: int
    rows: list[Row]


def process(chunk: Chunk, recipe: Recipe, layout: Layout | None) -> Processed:
    """With no `layout` yet, the chunk's own rows choose it."""
    context = Context(recipe.encoder)
    handled = [result for place, row in chunk.rows() if (result := _handle(place, row, recipe, context)).rows]
    if not handled:
        return Processed([], context, layout, [])
    rows = [row for result in handled for row in result.rows]
    with located(" to ".join(dict.fromkeys([handled[0].place.file, handled[-1].place.file]))):
        if layout and not recipe.shape and not recipe.columns:
            confirm_layout(layout, rows)
        layout = layout or choose_layout(rows, recipe.shape, recipe.columns)
    return Processed(list(_examples(handled, layout, recipe, context)), context, layout, column_names(rows))


def _handle(place: Place, raw: Row, recipe: Recipe, context: Context) -> _Handled:
    context.counts["rows"] += 1
    supplies = {"tokenizer": recipe.encoder.tokenizer, "context": context}
    with located(place):
        group, rows = _hash(cell(raw, recipe.group_by) if recipe.group_by else raw), [raw]
        for step in recipe.steps:
            rows = [result for row in rows for result in step(row, supplies)]
            if not rows:
                context.dropped[f"by the handler {step.name}"] += 1
                break
    return _Handled(place, group, rows)


def _hash(value: object) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(value, sort_keys=True, default=str).encode())


def _examples(handled: list[_Handled], layout: Layout, recipe: Recipe, context: Context) -> Iterator[RowExamples]:
    read = [_read(result, layout, recipe.encoder) for result in handled]
    encoded = iter(recipe.encoder.encode([item for items in read for item in items if isinstance(item, Document)]))
    for result, items in zip(handled, read, strict=True):
        whole = [next(encoded) if isinstance(item, Document) else item for item in items]
        fitted = [piece for example in whole for piece in _fit(example, layout, recipe.max_seq_length, context)]
        if kept := [example for example in fitted if example.trained_tokens]:
            context.counts["examples_dropped"] += len(fitted) - len(kept)
            yield RowExamples(result.group, kept)
        elif any(example.trained_tokens for example in whole):
            context.dropped["with nothing to train within max_seq_length"] += 1
        else:
            context.dropped["with nothing to train"] += 1


def _read(handled: _Handled, layout: Layout, encoder: Encoder) -> list[Document | Example]:
    with located(handled.place):
        return [layout.form.read(layout.fields(row), encoder) for row in handled.rows]


def _fit(example: Example, layout: Layout, limit: int, context: Context) -> list[Example]:
    """Plain text is split into pieces. Anything else would lose its context that way, and is truncated."""
    if len(example) <= limit or layout.form.shape != "text":
        return [context.truncate(example, limit)]
    # A last piece of one token would train nothing, so it takes a token from the piece before.
    starts = [min(start, len(example) - 2) for start in range(0, len(example), limit)]
    return [example.cut(start, end) for start, end in itertools.pairwise([*starts, len(example)])]
