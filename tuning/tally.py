"""What came of a dataset's rows, counted as its chunks are stored."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tuning.handlers.recipe import Recipe
from tuning.handlers.shapes import Layout
from tuning.rejects import Rejects
from tuning.stored import Stored

LOSSES = ("examples_cut", "tokens_cut", "examples_dropped", "trained_tokens_lost")


@dataclass
class Tally:
    recipe: Recipe
    found_layout: Layout | None = None
    column_names: dict[str, None] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    """Those of the handlers' context, the `chunks` and `new_chunks`, `all_trained_tokens`, and texts `declined`."""
    dropped: Counter[str] = field(default_factory=Counter)
    rejects: Rejects = field(default_factory=Rejects)
    stops: set[str] = field(default_factory=set)
    unread: set[str] = field(default_factory=set)
    masked: bool = False
    engine_refusal: str = ""
    sides: dict[str, Counter[str]] = field(default_factory=lambda: {"train": Counter(), "validation": Counter()})

    def add(self, chunk: Stored) -> None:
        self.note(chunk)
        self.counts.update(chunk.notes["counts"])
        self.counts.update(chunks=1, new_chunks=chunk.is_new, all_trained_tokens=int(chunk.index["trained"].sum()))
        self.counts["declined"] += chunk.usage.declined
        self.dropped.update(chunk.notes["dropped"])
        self.rejects.extend(chunk.rejects)

    def note(self, chunk: Stored) -> None:
        """What a chunk shows of its dataset, without counting it."""
        self.found_layout = self.found_layout or chunk.layout
        self.column_names |= dict.fromkeys(chunk.notes["column_names"])
        self.stops.update(chunk.notes["stops"])
        self.unread.update(chunk.notes["unread"])
        self.engine_refusal = self.engine_refusal or chunk.usage.refusal
        self.masked |= bool(chunk.index["masked"].any())

    def assign(self, side: str, entries: np.ndarray) -> None:
        self.sides[side].update({name: int(entries[name].sum()) for name in ("rows", "length", "trained")})

    @property
    def layout(self) -> Layout:
        assert self.found_layout, "a dataset without rows is refused when it is opened"
        return self.found_layout

    @property
    def columns(self) -> dict[str, str]:
        return self.layout.all_columns(self.column_names)

    @property
    def has_packs(self) -> bool:
        return "seq_lengths" in self.columns

    @property
    def rows(self) -> dict[str, int]:
        """Those read are the sum of the others and of the dropped."""
        used = {side: counts["rows"] for side, counts in self.sides.items()}
        unused = self.counts["rows"] - sum(used.values()) - self.dropped.total()
        return {"read": self.counts["rows"], **used, "unused": unused}

    def summary(self) -> dict[str, Any]:
        """For a manifest."""
        return {
            "shape": self.layout.form.shape,
            "columns": self.columns,
            "rows": {**self.rows, "dropped": dict(self.dropped)},
            "tokens": self.sides["train"]["length"],
            "trained_tokens": self.sides["train"]["trained"],
            "masked": self.masked,
            "stop_tokens": sorted(self.stops),
            **{name: self.counts[name] for name in LOSSES},
        }
