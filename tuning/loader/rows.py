"""Hand out the rows behind a sequence's examples, in the order of those examples."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from tuning.catalog.windows import Window
from tuning.loader.sequence import ExampleSequence
from tuning.sources.places import LineCounter


def rows_of(sequence: ExampleSequence, epochs: int) -> Iterator[dict[str, Any]]:
    """The rows of so many epochs. The sequence must be one whose examples come with their rows."""
    names, lines = sequence.names, LineCounter()
    current: dict[int, _WindowRows] = {}
    for draw in sequence.mix.draws(sequence.mix.start(), epochs):
        rows = current.get(draw.dataset)
        if rows is None or rows.window.store is not draw.window.store:
            rows = current[draw.dataset] = _WindowRows(draw.window)
        for number in draw.numbers.tolist():
            if text := rows.opened_by(number):
                [place] = draw.window.store.places(np.array([number]))
                row = json.loads(text)
                origin = {"dataset": names[draw.dataset], "file": place.file, "line": lines.number(place)}
                # A prompt keeps its row's columns, even those with one of these names.
                yield row | {name: value for name, value in origin.items() if name not in row}


class _WindowRows:
    """The rows of one window."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self._is_used = np.isin(np.arange(len(window.store)), window.numbers)

    def opened_by(self, number: int) -> str | None:
        """The row of an example, unless an earlier example of that row is used and stands for it."""
        while (text := self.window.store[number].whole_row) is None:
            number -= 1
            if self._is_used[number]:
                return None
        return text
