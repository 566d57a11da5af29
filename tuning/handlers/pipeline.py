"""The per-chunk function: a chunk of rows in, its examples out.

It sees neither the seed, the weights, packing nor the topology, so changing those costs no tokenizing.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import orjson
import xxhash

from tuning.engines.checked import Usage
from tuning.errors import TuningError, located
from tuning.examples import Example
from tuning.handlers.cells import cell
from tuning.handlers.code import value_digest
from tuning.handlers.context import Context, Options
from tuning.handlers.encoder import Document, Encoder
from tuning.handlers.length import fit
from tuning.handlers.shapes import Layout, choose_layout, column_names, confirm_layout
from tuning.handlers.steps import Step
from tuning.sources.chunk import Chunk, Place, Row
from tuning.spec.dataset import LongRowPolicy, Shape

# Why a row is dropped, other than by a handler.
TOO_LONG = "as too long"
WITHOUT_MARKER = "without the response_template"
WITHOUT_REPLY = "with nothing to train"


@dataclass(frozen=True)
class Recipe:
    """All that the per-chunk function is told."""

    encoder: Encoder
    steps: list[Step]
    shape: Shape | None
    columns: dict[str, str]
    group_by: str | None
    options: Options
    max_seq_length: int
    on_long_row: LongRowPolicy | None

    def describe(self) -> list[object]:
        reading = [self.shape, self.columns, self.group_by, value_digest(asdict(self.options))]
        return [
            self.encoder.digest,
            [step.digest for step in self.steps],
            reading,
            self.max_seq_length,
            self.on_long_row,
        ]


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


def process(chunk: Chunk, recipe: Recipe, layout: Layout | None, fast: bool) -> Processed:
    """With no `layout` yet, the chunk's own rows choose it."""
    context = Context(recipe.encoder, recipe.options, Usage(fast))
    handled = [result for place, row in chunk.rows() if (result := _handle(place, row, recipe, context)).rows]
    if not handled:
        return Processed([], context, layout, [])
    rows = [row for result in handled for row in result.rows]
    with located(" to ".join(dict.fromkeys([handled[0].place.file, handled[-1].place.file]))):
        if layout and not recipe.shape and not recipe.columns:
            confirm_layout(layout, rows)
        layout = layout or choose_layout(rows, recipe.shape, recipe.columns)
        _refuse_idle_options(recipe, layout.form.shape)
    return Processed(list(_examples(handled, layout, recipe, context)), context, layout, column_names(rows))


def _handle(place: Place, raw: Row, recipe: Recipe, context: Context) -> _Handled:
    context.counts["rows"] += 1
    with located(place):
        group, rows = group_of(raw, recipe.group_by), [raw]
        for step in recipe.steps:
            rows = [result for row in rows for result in step(row, context)]
            if not rows:
                context.dropped[f"by the handler {step.name}"] += 1
                break
    return _Handled(place, group, rows)


def group_of(raw: Row, group_by: str | None) -> int:
    value = cell(raw, group_by) if group_by else raw
    try:
        text = orjson.dumps(value, _plain, orjson.OPT_SORT_KEYS)
    except TypeError:  # A huge integer, or half of a character.
        text = json.dumps(value, sort_keys=True, default=str).encode()
    return xxhash.xxh3_64_intdigest(text)


def _plain(value: object) -> object:
    return float(value) if isinstance(value, float) else str(value)


def _refuse_idle_options(recipe: Recipe, shape: Shape) -> None:
    """After handlers there is no telling, since they may have used them."""
    options, is_text = recipe.options, shape == "text"
    idle = {
        "response_template": options.response_template and not is_text,
        "system_prompt": options.system_prompt and shape in ("text", "pretokenized", "input-output"),
        "train_on": options.train_on != "assistant" and shape == "pretokenized",
    }
    for key in (key for key, is_idle in idle.items() if is_idle and not recipe.steps):
        raise TuningError(f"`{key}` has no effect on the shape {shape}. Remove it, or set `shape` or `columns`.")


def _examples(handled: list[_Handled], layout: Layout, recipe: Recipe, context: Context) -> Iterator[RowExamples]:
    read = [_read(result, layout, context) for result in handled]
    encoded = iter(context.encode([item for items in read for item in items if isinstance(item, Document)]))
    # Anything but plain text would lose its context by a split.
    policy = recipe.on_long_row or ("split" if layout.form.shape == "text" else "truncate")
    for result, items in zip(handled, read, strict=True):
        whole = [next(encoded) if isinstance(item, Document) else item for item in items]
        with located(result.place):
            fitted = [piece for example in whole for piece in fit(example, recipe.max_seq_length, policy, context)]
        if kept := [example for example in fitted if example.trains]:
            context.counts["examples_dropped"] += len(fitted) - len(kept)
            yield RowExamples(result.group, kept)
        else:
            context.dropped[_reason(whole, recipe.options)] += 1


def _read(handled: _Handled, layout: Layout, context: Context) -> Sequence[Document | Example]:
    with located(handled.place):
        return [item for row in handled.rows for item in layout.form.read(layout.fields(row), context)]


def _reason(whole: list[Example], options: Options) -> str:
    if any(example.trained_tokens for example in whole):
        return TOO_LONG
    return WITHOUT_MARKER if options.response_template and whole else WITHOUT_REPLY
