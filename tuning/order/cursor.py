"""A loader's whole state: a position, and a fingerprint of the sequence that it is a position in."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from pydantic import BaseModel

from tuning.errors import TuningError
from tuning.log import log
from tuning.order.fingerprint import Entry, Fingerprint
from tuning.order.mix import Mix
from tuning.order.position import Position, Standing

VERSION = 1

_REMEDY = "Resume with the data and settings that it was saved with, or start the data over (--ignore-data-skip)."


class Cursor(BaseModel):
    version: int = VERSION
    fingerprint: Fingerprint
    position: Position
    first_epoch: int = 0
    """The epoch from which the loader's current iteration counts its `epochs`."""
    resting: list[tuple[Entry, Standing]] = []
    """Datasets whose weight went to 0, in case they come back."""

    def to_state(self) -> dict[str, str]:
        # One string, because torch.distributed.checkpoint needs the same keys at load as at save.
        return {"cursor": self.model_dump_json()}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        try:
            values = json.loads(state["cursor"])
            if values["version"] > VERSION:
                raise TuningError(f"the cursor has format version {values['version']}. Upgrade tuning to resume it.")
            return cls.model_validate(values)
        except (KeyError, TypeError, ValueError) as error:
            raise TuningError(f"expected what a loader's state_dict() gave; found {state!r:.80}.") from error

    def carried_to(self, fingerprint: Fingerprint, mix: Mix) -> "Cursor":
        """The same point in a sequence that may be mixed otherwise. One that differs in more is refused."""
        saved = [*zip(self.fingerprint.datasets, self.position.datasets, strict=True), *self.resting]
        entries = [entry for entry, _ in saved]
        matches = fingerprint.matches(entries)
        _refuse(fingerprint.changed_settings(self.fingerprint))
        _refuse(
            fingerprint.changed_datasets(entries, matches) + fingerprint.missing(self.fingerprint.datasets, matches)
        )
        keys = itertools.count(max(standing.key for _, standing in saved) + 1)
        standings = [
            saved[matches[at]][1] if at in matches else Standing(next(keys)) for at in range(len(mix.datasets))
        ]
        stale = [entry.name for at, entry in enumerate(fingerprint.datasets) if mix.is_stale(at, standings[at])]
        _refuse([f"the examples of {name!r} differ where it stood, through its data or handlers" for name in stale])
        position = replace(self.position, datasets=standings)
        if _shares(fingerprint, position) != _shares(self.fingerprint, self.position):
            _announce(self.fingerprint, fingerprint)
            position.level_clocks()
            mix.end_epoch_if_due(position)
        left = (pair for at, pair in enumerate(saved) if at not in matches.values())
        resting = [(entry, replace(standing, epoch_passes=0, epoch_share=standing.share)) for entry, standing in left]
        return Cursor(fingerprint=fingerprint, position=position, first_epoch=self.first_epoch, resting=resting)


def _refuse(changes: list[str]) -> None:
    if changes:
        raise TuningError(f"can't resume from this cursor: {'; '.join(changes)}. {_REMEDY}")


def _shares(fingerprint: Fingerprint, position: Position) -> object:
    pairs = zip(position.datasets, fingerprint.datasets, strict=True)
    return fingerprint.mixing, {standing.key: entry.share for standing, entry in pairs}


def _announce(old: Fingerprint, new: Fingerprint) -> None:
    log.warning(
        f"the mix has changed from {old.describe_mix()} to {new.describe_mix()}. "
        "Each dataset goes on from where it stood, and one that was added starts at its beginning"
    )
