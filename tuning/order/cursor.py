"""A loader's whole state: a position, and a fingerprint of the sequence that it is a position in."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from pydantic import BaseModel

from tuning.errors import TuningError
from tuning.log import log
from tuning.order.fingerprint import DatasetFingerprint, Fingerprint
from tuning.order.mix import Mix
from tuning.order.position import DatasetPosition, Position

VERSION = 1

_UPGRADE = "If you have upgraded tuning since, a corrected result may be the cause: see docs/upgrading.md. "
_REMEDY = "Resume with the data and settings that it was saved with, or start the data over (--ignore-data-skip)."


class Cursor(BaseModel):
    """Where a loader stands, and in which data. Checkpoints store these fields by name, so none may be renamed."""

    version: int = VERSION
    fingerprint: Fingerprint
    position: Position
    first_epoch: int = 0
    """The epoch from which the loader's current iteration counts its `epochs`."""
    resting: list[tuple[DatasetFingerprint, DatasetPosition]] = []
    """The datasets whose weight went to 0, and where each stood, in case they come back."""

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

    @property
    def known_datasets(self) -> list[DatasetFingerprint]:
        """The datasets that the run has had in its mix: the present ones, and then those that rest."""
        return self.fingerprint.datasets + [saved for saved, _ in self.resting]

    @property
    def _known_positions(self) -> list[DatasetPosition]:
        return self.position.datasets + [position for _, position in self.resting]

    def carried_to(self, fingerprint: Fingerprint, mix: Mix) -> "Cursor":
        """The same point in another sequence, which may be mixed otherwise. One that differs in more is refused."""
        position = replace(self.position, datasets=self.positions_in(fingerprint, mix))
        if _shares(fingerprint, position) != _shares(self.fingerprint, self.position):
            _announce(self.fingerprint, fingerprint)
            position.reset_clocks()
            mix.end_epoch_if_due(position)

        continued = fingerprint.pair_with(self.known_datasets).values()
        resting = []
        for index, (saved, own) in enumerate(zip(self.known_datasets, self._known_positions, strict=True)):
            if index not in continued:  # If it comes back, its part in that epoch starts from where it stands.
                resting.append((saved, replace(own, epoch_passes=0, epoch_share=own.share)))
        return Cursor(fingerprint=fingerprint, position=position, first_epoch=self.first_epoch, resting=resting)

    def positions_in(self, fingerprint: Fingerprint, mix: Mix) -> list[DatasetPosition]:
        """Where each dataset of another sequence goes on from. This raises the error if the resume is refused."""
        saved_prints, saved_positions = self.known_datasets, self._known_positions
        pairs = fingerprint.pair_with(saved_prints)
        _refuse(fingerprint.changed_settings(self.fingerprint))
        _refuse(
            fingerprint.changed_datasets(saved_prints, pairs)
            + fingerprint.missing_datasets(self.fingerprint.datasets, pairs),
            _UPGRADE,
        )

        unused_keys = itertools.count(max(position.key for position in saved_positions) + 1)
        positions = [
            saved_positions[pairs[index]] if index in pairs else DatasetPosition(next(unused_keys))
            for index in range(len(mix.datasets))
        ]
        _refuse(
            [
                f"the examples of {dataset.name!r} differ where it stood, through its data or handlers"
                for dataset, draws, own in zip(fingerprint.datasets, mix.datasets, positions, strict=True)
                if draws.has_changed_at(own)
            ],
            _UPGRADE,
        )
        return positions


def _refuse(changes: list[str], other_cause: str = "") -> None:
    if changes:
        raise TuningError(f"can't resume from this cursor: {'; '.join(changes)}. {other_cause}{_REMEDY}")


def _shares(fingerprint: Fingerprint, position: Position) -> object:
    """A value that is equal for two mixes that give the same datasets the same shares, whatever their names."""
    pairs = zip(position.datasets, fingerprint.datasets, strict=True)
    return fingerprint.mixing, {own.key: dataset.share for own, dataset in pairs}


def _announce(old: Fingerprint, new: Fingerprint) -> None:
    log.warning(
        f"the mix has changed from {old.describe_mix()} to {new.describe_mix()}. "
        "Each dataset goes on from where it stood, and one that was added starts at its beginning"
    )
