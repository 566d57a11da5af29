"""Reading a row's cells, with errors that say what the row has instead."""

from tuning.chat.values import is_text
from tuning.errors import TuningError, unknown
from tuning.sources.chunk import Row


class RenderedText(str):
    """Text that a template handler wrote. Whatever its column is called later, it is the text to train."""


def cell(row: Row, column: str) -> object:
    if column not in row:
        raise TuningError(unknown("column", column, row))
    return row[column]


def text_cell(row: Row, column: str) -> str:
    value = cell(row, column)
    if not is_text(value):
        found = "null" if value is None else f"{value!r:.60}"
        raise TuningError(f"the column {column!r} must hold text; found {found}. Mend or remove the row.")
    return str(value)
