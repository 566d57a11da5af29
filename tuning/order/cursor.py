"""A loader's whole state: a position, and a fingerprint of the sequence that it is a position in."""

import json
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel

from tuning.errors import TuningError
from tuning.order.mix import Position

VERSION = 1

_REMEDY = "Resume with the data and settings that it was saved with, or start the data over (--ignore-data-skip)."


class Fingerprint(BaseModel):
    """Of contents, never of paths or times, so that data that was moved still resumes."""

    settings: dict[str, Any]
    datasets: list[tuple[str, str]]
    """Each dataset's name, which serves only in messages, and a digest of its examples."""

    def changes_since(self, saved: "Fingerprint") -> list[str]:
        old, new = saved.settings, self.settings
        changes = [f"{key} was {old.get(key)} and is {value}" for key, value in new.items() if old.get(key) != value]
        if len(saved.datasets) != len(self.datasets):
            return [*changes, f"the datasets were {list(dict(saved.datasets))} and are {list(dict(self.datasets))}"]
        changed = [name for (name, now), (_, then) in zip(self.datasets, saved.datasets, strict=True) if now != then]
        return changes or [
            f"the examples of {name!r} differ, through its data, handlers or split, the tokenizer or the template"
            for name in changed
        ]


class Cursor(BaseModel):
    version: int = VERSION
    fingerprint: Fingerprint
    position: Position
    first_epoch: int = 0
    """The epoch from which the loader's current iteration counts its `epochs`."""

    def to_state(self) -> dict[str, str]:
        # One string, because torch.distributed.checkpoint needs the same keys at load as at save.
        return {"cursor": self.model_dump_json()}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], fingerprint: Fingerprint) -> Self:
        """Refuses a state that is a position in another sequence than that of `fingerprint`."""
        try:
            values = json.loads(state["cursor"])
            if values["version"] > VERSION:
                raise TuningError(f"the cursor has format version {values['version']}. Upgrade tuning to resume it.")
            cursor = cls.model_validate(values)
        except (KeyError, TypeError, ValueError) as error:
            raise TuningError(f"expected what a loader's state_dict() gave; found {state!r:.80}.") from error
        if changes := fingerprint.changes_since(cursor.fingerprint):
            raise TuningError(f"can't resume from this cursor: {'; '.join(changes)}. {_REMEDY}")
        return cursor
