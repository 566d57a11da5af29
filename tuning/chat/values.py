"""Values as files hold them: a table's cell has a list as JSON text, and a number may stand for text."""

import json
from typing import Any

from tuning.errors import TuningError


def is_text(value: object) -> bool:
    """NaN isn't: it is how pandas writes a missing value."""
    return isinstance(value, str | int | float) and not isinstance(value, bool) and value == value


def parsed(value: object) -> Any:
    """What JSON text stands for. Anything else stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def read_list(value: object, what: str) -> list[Any]:
    if not isinstance(items := parsed(value), list):
        raise TuningError(f"expected a list of {what}; found {value!r:.60}.")
    return items


def read_object(value: object, what: str) -> dict[str, Any]:
    """Without its null entries, which Parquet adds wherever another row has the key."""
    if not isinstance(entries := parsed(value), dict):
        raise TuningError(f"expected {what}; found {value!r:.60}.")
    return {key: item for key, item in entries.items() if item is not None}
