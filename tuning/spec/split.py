"""A dataset's `split`."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

from pydantic import Field, PlainSerializer, WrapValidator, model_validator

from tuning.spec.model import Model, mistake


class Rows(float):
    """A number of rows, where a plain number would be a share. It is written `{rows: 100}`."""


def _share_or_rows(value: object, as_share: Callable[[object], float]) -> float:
    if not isinstance(value, dict):
        return value if isinstance(value, Rows) else as_share(value)
    if value.keys() != {"rows"} or type(value["rows"]) is not int or not 0 < value["rows"] < 1 << 53:
        raise mistake("expected a share, or a number of rows written as {rows: 100}.")
    return Rows(value["rows"])


_WRITTEN = PlainSerializer(lambda value: {"rows": int(value)} if isinstance(value, Rows) else value)
_READ = WrapValidator(_share_or_rows, json_schema_input_type=float | dict[Literal["rows"], int])


class Split(Model):
    train: Annotated[float, Field(ge=0, le=1), _READ, _WRITTEN] | None = None
    """The share of rows to train on, or `{rows: n}`. If missing it is 0, or the rest when `validation` is a count."""
    validation: Annotated[float, Field(ge=0), _READ, _WRITTEN] = 0
    """The share of rows to hold out or, above 1 or as `{rows: n}`, their number."""
    group_by: str | None = None
    """A column of the raw rows. Rows that agree in it stay on one side."""
    shuffle: bool = True
    """If false, the first rows train and those after them are held out."""
    seed: int | None = None
    """Instead of that of `dataprocessor`."""

    @property
    def trains(self) -> bool:
        return self.counts_validation if self.train is None else self.train > 0

    @property
    def counts_validation(self) -> bool:
        return isinstance(self.validation, Rows) or self.validation > 1

    @property
    def needs_size(self) -> bool:
        """Whether a row's side depends on how many rows there are in all."""
        is_whole = 1 in (self.train, self.validation) and not self.counts_validation
        return isinstance(self.train, Rows) or not (self.shuffle or is_whole)

    def sizes(self, total: float) -> tuple[float, float]:
        """The rows to train and to hold out. A count is met first, and a share takes no more than is left."""
        held = self.validation if self.counts_validation else self.validation * total
        if isinstance(self.train, Rows):
            return self.train, held if self.counts_validation else min(held, max(0, total - self.train))
        share = (1 if self.trains else 0) if self.train is None else self.train
        return min(share * total, max(0, total - held)), held

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if self.validation > 1 and not float(self.validation).is_integer():
            raise mistake("above 1 this is a number of rows, and must be whole.", "validation")
        are_shares = not self.counts_validation and not isinstance(self.train, Rows)
        if are_shares and (self.train or 0) + self.validation > 1 + 1e-9:
            raise mistake(f"the shares {self.train} and {self.validation} sum to more than 1. Lower one.")
        if not self.train and not self.validation:
            raise mistake("this split uses no rows. Write, for example, {train: 0.95, validation: 0.05}.")
        return self
