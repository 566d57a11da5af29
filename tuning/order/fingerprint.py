"""What a cursor's position is a position in. Of contents, never of paths or times, so that moved data resumes."""

from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, Field

from tuning.errors import listed

_DIFFERENCES = {
    "examples": "the examples of {!r} differ, through its data, handlers or split",
    "files": "the data of {!r} differs",
    "keys": "the handlers, split or other keys of {!r} differ",
}


class Entry(BaseModel):
    name: str
    share: float
    """Its part of the weights or, with none, its `repeat`."""
    digests: dict[str, str]


class Fingerprint(BaseModel):
    settings: dict[str, Any]
    """They must stay as they are."""
    encoding: dict[str, str]
    """Digests of the tokenizer and the chat template, and the EOS, which must too."""
    mixing: str
    """What the shares mean. It may change, as may they."""
    datasets: list[Entry]
    idle: list[str] = Field([], exclude=True)
    """The names of the config's other datasets."""

    def changed_settings(self, saved: "Fingerprint") -> list[str]:
        old = saved.settings
        changes = [
            f"{key} was {old.get(key)} and is {new}" for key, new in self.settings.items() if old.get(key) != new
        ]
        keys = self.encoding | saved.encoding
        return changes + [f"the {key} differs" for key in keys if saved.encoding.get(key) != self.encoding.get(key)]

    def matches(self, saved: list[Entry]) -> dict[int, int]:
        """From our datasets to the saved ones, by place. One that was renamed is known by its content."""
        found: dict[int, int] = {}
        identities: list[Callable[[Entry], object]] = [
            lambda entry: (entry.name, entry.digests),
            lambda entry: entry.digests,
            lambda entry: entry.name,
        ]
        for identity in identities:
            for ours, entry in enumerate(self.datasets):
                same = (
                    at for at, old in enumerate(saved) if at not in found.values() and identity(old) == identity(entry)
                )
                if ours not in found and (theirs := next(same, None)) is not None:
                    found[ours] = theirs
        return found

    def changed_datasets(self, saved: list[Entry], matches: dict[int, int]) -> list[str]:
        pairs = [(self.datasets[ours], saved[theirs]) for ours, theirs in matches.items()]
        return [changed for new, old in pairs if (changed := _difference(new, old))]

    def missing(self, saved: list[Entry], matches: dict[int, int]) -> list[str]:
        """A dataset that was replaced would otherwise pass for one that left and one that joined."""
        names = [old.name for at, old in enumerate(saved) if at not in matches.values() and old.name not in self.idle]
        hint = "to stop training on a dataset, keep it with `sampling: 0`"
        return [f"the data of {listed(names)} is gone or has changed ({hint})"] if names else []

    def describe_mix(self) -> str:
        return f"{', '.join(f'{entry.name!r} {entry.share:.3g}' for entry in self.datasets)} ({self.mixing})"


def _difference(new: Entry, old: Entry) -> str | None:
    kinds = (kind for kind, digest in new.digests.items() if old.digests.get(kind) != digest)
    return next((_DIFFERENCES[kind].format(new.name) for kind in kinds), None)
