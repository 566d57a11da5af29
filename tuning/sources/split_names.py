"""The splits that the names of files mean. They mean any only beside one that is named `train`."""

import re
from pathlib import Path

from tuning.sources.paths import FORMATS, decompressed_name, extension

_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


def splits_of(files: list[Path], other: str | None = None) -> dict[Path, str]:
    """For those whose name, or folder, gives one. The paths are relative. `other` is one more name to look for."""
    words = _WORDS | ({other: re.escape(other)} if other and other not in _WORDS else {})
    named = {file: found for file in files if (found := _split_of(file, words))}
    # The title of a document, such as `test-plan.md`, says nothing of splits, unless there is a `train-plan.md` too.
    kinds: dict[str, set[str]] = {}
    for split, rest in named.values():
        kinds.setdefault(rest, set()).add(split)
    paired = {rest for rest, splits in kinds.items() if not rest or (len(splits) > 1 and "train" in splits)}
    return {file: split for file, (split, rest) in named.items() if rest in paired or not _is_document(file)}


def others_than_train(files: list[Path]) -> dict[Path, str]:
    splits = splits_of(files)
    return {file: split for file, split in splits.items() if split != "train"} if "train" in splits.values() else {}


def _split_of(file: Path, words: dict[str, str]) -> tuple[str, str] | None:
    """With the other letters of the name that gives it. A bare name counts before one such as `training_data`."""
    parts = decompressed_name(file).with_suffix("").parts
    found = [one for part in parts if (one := _named_by(part, words))]
    return next((one for one in found if not one[1]), found[-1] if found else None)


def _named_by(part: str, words: dict[str, str]) -> tuple[str, str] | None:
    for split, word in words.items():
        if match := re.fullmatch(rf"(.*[\W_])?(?:{word})(?:set|data)?([\W_\d].*)?", part, re.IGNORECASE):
            return split, (match[1] or "") + re.sub(r"[\W_]*\d.*", "", match[2] or "")
    return None


def _is_document(file: Path) -> bool:
    return FORMATS.get(extension(file)) == "text"
