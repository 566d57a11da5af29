"""One entry of `datasets`."""

import glob
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from tuning.spec.model import Model, PathText, mistake

Shape = Literal["pretokenized", "chat", "prompt-completion", "instruction", "input-output", "text"]
TrainOn = Literal["assistant", "last_assistant", "all"]
LongRowPolicy = Literal["truncate", "split", "drop", "error"]
TextUnit = Literal["file", "paragraph", "line"]

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")


def _one_or_many(value: object) -> object:
    return [value] if isinstance(value, str | Path) else value


def _ratio(value: object) -> object:
    return value["ratio"] if isinstance(value, dict) and value.keys() == {"ratio"} else value


Paths = Annotated[list[PathText], BeforeValidator(_one_or_many, json_schema_input_type=list[str] | str)]
Weight = Annotated[
    float, Field(ge=0), BeforeValidator(_ratio, json_schema_input_type=float | dict[Literal["ratio"], float])
]


def _own_variables(variables: dict[str, Any]) -> dict[str, Any]:
    for name in sorted(variables.keys() & {"messages", "add_generation_prompt"}):
        raise mistake("this variable is set by the pipeline. Remove it.", name)
    return variables


TemplateKwargs = Annotated[dict[str, Any], AfterValidator(_own_variables)]


class Split(Model):
    train: float | None = Field(None, ge=0, le=1)
    """The share of rows to train on. If missing it is 0, or the rest when `validation` is a count."""
    validation: float = Field(0, ge=0)
    """The share of rows to hold out or, above 1, their number."""
    group_by: str | None = None
    """A column of the raw rows. Rows that agree in it stay on one side."""

    @property
    def trains(self) -> bool:
        return self.validation > 1 if self.train is None else self.train > 0

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if self.validation > 1 and not float(self.validation).is_integer():
            raise mistake("above 1 this is a number of rows, and must be whole.", "validation")
        if self.validation <= 1 and (self.train or 0) + self.validation > 1 + 1e-9:
            raise mistake(f"the shares {self.train} and {self.validation} sum to more than 1. Lower one.")
        if not self.train and not self.validation:
            raise mistake("this split uses no rows. Write, for example, {train: 0.95, validation: 0.05}.")
        return self


class Columns(Model):
    """The column that plays each role."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    system: str | None = None
    user: str | None = None
    assistant: str | None = None
    messages: str | None = None
    tools: str | None = None


class HandlerConfig(Model):
    name: str
    """A built-in or registered handler."""
    arguments: dict[str, Any] = {}
    """The handler's keywords, directly or under `fn_kwargs`, and `remove_columns`."""

    @field_validator("arguments", mode="before")
    @classmethod
    def _may_be_blank(cls, value: object) -> object:
        return {} if value is None else value


class DataSetConfig(Model):
    """One dataset: where its rows are, how they become examples, and its part in the mix."""

    home = "in an entry of `datasets`"

    data_paths: Paths = Field(min_length=1)
    """Files, folders, globs, URLs or a Hub id. A relative path is tried from the config's folder, then from here."""
    name: str = Field(default_factory=lambda given: _name_from(given.get("data_paths")), min_length=1)
    """By default, taken from the first path."""
    builder: str | None = None
    """The files' format, where their extension doesn't tell, or another builder of `load_dataset`."""
    subset: str | None = None
    """The configuration of a dataset repository."""
    revision: str | None = None
    """The branch, tag or commit of a Hub dataset."""
    dataset_split_name: str = "train"
    """The split to read from a dataset repository, or from a folder whose files are named after splits."""
    load_kwargs: dict[str, Any] = {}
    """Further keywords for `load_dataset`, which then reads the dataset whatever its format."""
    text_unit: TextUnit | None = None
    """What a row of a text file is. By default `line` for one `.txt` file, else `file`."""
    sampling: Weight | None = None
    """The dataset's weight in the mix, in `sampling_unit`, on any scale. 0 leaves it out of training."""
    max_rows: int | None = Field(None, ge=1)
    """Train on a seeded subset of this many rows, the same in every epoch."""
    repeat: float | None = Field(None, gt=0)
    """Passes per epoch, instead of `sampling`. It may be a fraction."""
    split: Split | None = None
    """Shares for training and validation. By default every row trains."""
    validation_paths: Paths = []
    """Held-out data that goes through the same handlers."""
    validation_split_name: str | None = None
    """The split to hold out: of `validation_paths` if given, else of `data_paths`."""
    data_handlers: list[HandlerConfig] = []
    """Run on each row, in order, before its shape is read."""
    shape: Shape | None = None
    """How a row becomes an example. By default it is detected from the columns."""
    columns: Columns = Columns()
    """The column for each role, where the names aren't the usual ones."""
    system_prompt: str | None = Field(None, min_length=1)
    """For conversations that have none."""
    train_on: TrainOn = "assistant"
    """Which turns of a conversation are trained."""
    response_template: str | None = Field(None, min_length=1)
    """For plain text: train only what follows this marker."""
    instruction_template: str | None = Field(None, min_length=1)
    """The marker at which such a reply ends."""
    chat_template_kwargs: TemplateKwargs = {}
    """Variables for the chat template, over those of `dataprocessor`."""
    on_long_row: LongRowPolicy | None = None
    """Instead of that of `dataprocessor`."""

    @property
    def trains(self) -> bool:
        return self.sampling != 0 and (self.split is None or self.split.trains)

    @property
    def holds_out(self) -> bool:
        return bool(self.validation_paths or self.validation_split_name or (self.split and self.split.validation))

    @model_validator(mode="after")
    def _one_measure(self) -> Self:
        if self.repeat and self.sampling:
            raise mistake("`sampling` already decides how often it is repeated. Keep one of them.", "repeat")
        return self

    @model_validator(mode="after")
    def _holds_out_other_data(self) -> Self:
        if self.validation_split_name == self.dataset_split_name and not self.validation_paths:
            raise mistake("this is the split that trains. Name another, or use `split`.", "validation_split_name")
        return self

    @model_validator(mode="after")
    def _markers_make_sense(self) -> Self:
        if self.instruction_template and not self.response_template:
            raise mistake("this only ends what `response_template` starts. Add that.", "instruction_template")
        if self.response_template and self.train_on != "assistant":
            raise mistake("`response_template` already says what is trained. Keep one of them.", "train_on")
        return self


def _name_from(paths: list[str] | None) -> str:
    """The last part of the first path that is no pattern, without its extension."""
    parts = [part for part in Path(paths[0] if paths else "").parts if not glob.has_magic(part)]
    extensions = rf"\.[a-z]*({'|'.join(map(re.escape, COMPRESSED))})?$"
    return re.sub(extensions, "", parts[-1] if parts else "", flags=re.IGNORECASE).strip("./") or "data"
