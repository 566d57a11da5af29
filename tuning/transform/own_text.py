"""The texts by which cleaning compares rows.

A row's *own text* is what its file holds, so it has nothing that a template or the config's system prompt adds. Its
*dialogue* is what its examples are made of, without system prompts and tools. Either may be mostly boilerplate that the
other lacks: the own text a long system prompt or a column that no handler reads, and the dialogue a template's
instructions. So rows count as similar only if both texts are.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

from tuning.sources.chunk import Row
from tuning.spec.column_names import IMAGE_ROLES
from tuning.spec.message_names import KIND_OF_PART, SPEAKER_KEYS
from tuning.transform.cells import find_column
from tuning.transform.chat.conversation import REASONING_KEYS, Conversation
from tuning.transform.document import Document
from tuning.transform.recipe import Recipe
from tuning.transform.rows import PlacedRow
from tuning.transform.shapes.pretokenized import read_ints
from tuning.transform.shapes.recognising import holds_messages, is_message
from tuning.transform.shapes.rules import RoleFinder, ShapedExample
from tuning.transform.tokens.flat import UNTRAINED
from tuning.transform.values import as_json, is_text, structure_in


class RowTexts(NamedTuple):
    """The two texts of one row."""

    own: str
    dialogue: str

    @classmethod
    def of(
        cls, raw: PlacedRow, family: list[PlacedRow], examples: list[ShapedExample], finder: RoleFinder, recipe: Recipe
    ) -> Self:
        images = [name for role, name in finder.roles_of(raw.cells).items() if role in IMAGE_ROLES]
        cells = [value for name, value in own_cells(raw, family, finder, recipe).items() if name not in images]
        return cls(" ".join(_without_markup(cells)), " ".join(_dialogue(examples, recipe)))


def own_cells(raw: PlacedRow, family: list[PlacedRow], finder: RoleFinder, recipe: Recipe) -> Row:
    """The cells of a row as it was read, as far as its examples may be made of them. Token ids are decoded."""
    if finder.rule.shape == "pretokenized" and find_column(raw.cells, "input_ids"):
        return {"input_ids": [recipe.encoder.words(read_ints(row, "input_ids")) for row in family]}
    if all(step.traits.only_drops for step in recipe.steps):
        return {name: raw.cells.get(name) for name in finder.roles_of(raw.cells).values()}
    return raw.cells  # A handler may have read any column.


def _without_markup(value: object) -> Iterator[str]:
    """Each text in a value, once and in order, but no role's name and no image.

    `contamination.texts_in` gives more, since a text too many can't hide a phrase, but would lower a similarity.
    """
    if isinstance(value, str) and holds_messages(value):  # A table's cell has them as JSON.
        value = structure_in(value)
    if isinstance(value, dict):
        kind_of_part = KIND_OF_PART.get(str(value.get("type")))
        if kind_of_part != "image":
            markup = (*SPEAKER_KEYS, "type") if kind_of_part or is_message(value) else ()
            yield from _without_markup([item for key, item in value.items() if key not in markup])
    elif isinstance(value, list):
        for item in value:
            yield from _without_markup(item)
    elif is_text(value):
        yield str(value)


def _dialogue(examples: list[ShapedExample], recipe: Recipe) -> Iterator[str]:
    """The texts of a row's examples. Token ids don't show where a system prompt ends, so only trained ones count."""
    latest: Conversation | None = None
    for example in examples:
        for content in example.sequences.values():
            if not isinstance(content, Document):
                trained = content.ids[content.labels != UNTRAINED]
                yield recipe.encoder.words(trained if len(trained) else content.ids)
            elif content.conversation is None:
                yield content.text
            elif content.conversation is not latest:  # One chat may give an example for each of its replies.
                latest = content.conversation
                yield from _turns(latest)


def _turns(conversation: Conversation) -> Iterator[str]:
    if documents := conversation.variables.get("documents"):
        yield from _without_markup(documents)
    for message in conversation.messages:
        if message["role"] in ("system", "developer"):
            continue
        if reasoning := message.get(REASONING_KEYS[0]):
            yield reasoning
        yield message["content"]
        for call in message.get("tool_calls", ()):
            yield as_json(list(call["function"].values()))
