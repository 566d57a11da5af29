"""The phrases that several parts of the report share."""

import os
from pathlib import Path
from typing import Any

from tuning.errors import counted

UNIT_LABELS = {"rows": "rows", "tokens": "tokens", "trained_tokens": "trained tokens"}


def estimate_sign(part: dict[str, Any]) -> str:
    """Return the sign that goes before each number of a part of the report: "~" for estimates, or else nothing."""
    return "~" if part["estimated"] else ""


def examples_or_packs(epoch: dict[str, Any], about: str) -> str:
    """Say how many examples an epoch has or, with packing, how many packs and how full they are."""
    if epoch["pack_fill"] is None:
        return f"{about}{counted(epoch['examples'], 'example')}"
    return f"{about}{counted(epoch['examples'], 'pack')}, {about}{epoch['pack_fill']:.1%} full"


def from_here(place: str) -> str:
    """Shorten a place that starts with a path, by removing the working folder from its start."""
    return place.removeprefix(f"{Path.cwd()}{os.sep}")
