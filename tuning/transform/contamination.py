"""Find the rows of a chunk whose own text shares a phrase with a benchmark."""

from collections.abc import Iterator

from tuning.transform.own_text import own_cells
from tuning.transform.recipe import Recipe
from tuning.transform.rows import PlacedRow
from tuning.transform.shapes.recognising import holds_messages
from tuning.transform.shapes.rules import RoleFinder
from tuning.transform.values import is_text, parsed, read_list


def find_matches(
    families: list[list[PlacedRow]], raw_rows: dict[int, PlacedRow], finder: RoleFinder, recipe: Recipe
) -> dict[int, int]:
    """From the position of each row that matches to the number of the first phrase that it holds."""
    if not recipe.benchmark:
        return {}
    texts: list[str] = []
    owners: list[int] = []
    for family in families:
        number = family[0].number
        for text in texts_in(own_cells(raw_rows[number], family, finder, recipe)):
            texts.append(text)
            owners.append(number)
    matches: dict[int, int] = {}
    for text_number, phrase in recipe.benchmark.find(texts).items():
        matches.setdefault(owners[text_number], phrase)
    return matches


def texts_in(value: object) -> Iterator[str]:
    """Every text in a value, however deeply it is nested."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        yield from _texts_in_json(value)
    elif isinstance(value, dict | list):
        items = list(value.values() if isinstance(value, dict) else value)
        parts = [item["text"] for item in items if isinstance(item, dict) and isinstance(item.get("text"), str)]
        if len(parts) > 1:
            yield "".join(parts)  # The parts of one message are joined when it is trained.
        for item in items:
            yield from texts_in(item)
    elif is_text(value):
        yield str(value)


def _texts_in_json(text: str) -> Iterator[str]:
    """Messages count by the texts in them. Other JSON may be trained as it stands, so it counts in both ways."""
    if holds_messages(text):
        yield from texts_in(read_list(text, "messages"))
        return
    yield text
    inner = parsed(text)
    if inner is not text:
        yield from texts_in(inner)
