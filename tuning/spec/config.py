"""The whole config. A file, a preset and a bare path all become one `DataConfig`."""

import datetime
import glob
import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tuning.errors import TuningError, unknown
from tuning.files import as_path, is_remote, is_url
from tuning.spec.choices import BadRowPolicy, LongRowPolicy
from tuning.spec.dataset import DataSetConfig, Paths, TemplateKwargs, one_or_many
from tuning.spec.document import Origin, read_document, read_text
from tuning.spec.fms import translated
from tuning.spec.model import Model, PathText, explain, mistake, text_keys

__all__ = ["PRESETS", "DataConfig", "DataSetConfig", "Decontaminate", "ProcessorConfig", "preset_text"]

PRESETS = {path.stem: path for path in sorted((Path(__file__).parent / "presets").glob("*.yaml"))}


class Decontaminate(Model):
    data_paths: Paths = Field(min_length=1)
    """The benchmarks' files."""
    ngram: int = Field(13, ge=3, le=1000)
    """How many words in a row a training row must share with them to be dropped."""


class ProcessorConfig(Model):
    """What holds for all datasets."""

    home = "under `dataprocessor`"

    type: str = "default"
    """Which loader to build. Others than `default` are experimental plug-ins."""
    seed: int = 42
    """Decides the split and the order."""
    max_seq_length: int | None = Field(None, ge=2)
    """The longest example or pack. By default 4096, or the tokenizer's limit if that is lower."""
    packing: bool = False
    """Join examples of one dataset into packs of up to `max_seq_length` tokens."""
    streaming: bool = False
    """Tokenize the data as it is needed, instead of all before the first batch."""
    shuffle: bool = True
    """If false and there are no weights, datasets follow one another in file order."""
    sampling_unit: Literal["rows", "tokens", "trained_tokens"] = "rows"
    """What the weights count."""
    sampling_stopping_strategy: Literal["all_exhausted", "first_exhausted"] = "all_exhausted"
    """Whether an epoch of a weighted mix ends when every dataset has ended a pass, or when one has."""
    on_bad_row: BadRowPolicy = "error"
    """Whether a row that can't be used stops the run, or is counted and listed in an export's `rejects.jsonl`."""
    on_long_row: LongRowPolicy | None = None
    """What becomes of an example above `max_seq_length`. By default `split` for plain text, else `truncate`."""
    deduplicate: bool = False
    """Drop examples with the ids and labels of an earlier one, or of one that is held out."""
    decontaminate: Decontaminate | None = None
    """Drop training rows that share a run of words with a benchmark."""
    chat_template: str | None = Field(None, min_length=1)
    """A Jinja chat template to use instead of the tokenizer's."""
    chat_template_path: PathText | None = None
    """A file that holds such a template."""
    chat_template_kwargs: TemplateKwargs = {}
    """Variables for the chat template, such as `enable_thinking`."""
    chat_template_date: datetime.date = datetime.date(2026, 1, 1)
    """The day that a template sees when it reads the clock."""
    eos_token: str | None = Field(None, min_length=1)
    """Ends plain text and string completions, instead of the tokenizer's."""
    add_special_tokens: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(one_or_many)] = []
    """Tokens to add to the tokenizer. Training resizes the model's embeddings."""
    dataset_text_field: str | None = Field(None, min_length=1)
    """The column to train as plain text, in each dataset that has no `columns`. Chats need not have it."""
    response_template: str | None = Field(None, min_length=1)
    """For each dataset of plain text that has none: train only what follows this marker."""
    instruction_template: str | None = Field(None, min_length=1)
    """The marker at which such a reply ends."""
    cache_dir: PathText | None = None
    """Where tokenized chunks are kept. By default `TUNING_CACHE`, else `tuning` in the user's cache folder."""
    num_proc: int | None = Field(None, ge=1)
    """How many processes tokenize, for each rank. By default the machine's cores are shared out among its ranks."""
    executor: Literal["local", "ray"] = "local"
    """Where they run. Like `num_proc`, it changes no result."""

    @model_validator(mode="after")
    def _one_template(self) -> Self:
        if self.chat_template and self.chat_template_path:
            raise mistake("`chat_template` is given too. Keep one of them.", "chat_template_path")
        return self

    @model_validator(mode="after")
    def _sees_all_examples(self) -> Self:
        if self.deduplicate and self.streaming:
            raise mistake(
                "a stream never has all examples at hand, and a resume couldn't know which it had seen. "
                "Turn `streaming` off, or deduplicate the files first.",
                "deduplicate",
            )
        return self

    @field_validator("cache_dir")
    @classmethod
    def _on_a_file_system(cls, folder: str | None) -> str | None:
        if folder and is_url(folder):
            raise mistake("the cache is memory-mapped, so it must be a folder: a local or a mounted one.")
        return folder

    def read_chat_template(self) -> str | None:
        return read_text(as_path(self.chat_template_path)) if self.chat_template_path else self.chat_template


class DataConfig(Model):
    """The datasets of a fine-tuning run, and how to prepare and mix them."""

    dataprocessor: ProcessorConfig = ProcessorConfig()
    datasets: list[DataSetConfig] = []
    """At least one, unless a plug-in loader brings its own data."""
    _origin: Origin = PrivateAttr(Origin())

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a YAML or JSON config."""
        file = as_path(os.fspath(path))
        values, origin = read_document(file, text_keys())
        config = cls._validated(values, origin)
        return cls._validated(_anchored(config, file.parent), origin)

    @classmethod
    def from_preset(cls, name: str, path: str | os.PathLike[str]) -> Self:
        """Apply one of the presets to the data at `path`."""
        values = yaml.safe_load(preset_text(name))
        values["datasets"][0]["data_paths"] = [path]
        return cls._validated(values, Origin())

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> Self:
        """Take the data at `path`, with every default."""
        return cls._validated({"datasets": [{"data_paths": [path]}]}, Origin())

    def overridden(self, settings: dict[str, Any], each_dataset: dict[str, Any]) -> Self:
        """A copy with other values for some keys of `dataprocessor`, over the datasets' own, and of every dataset."""
        values = self.model_dump(exclude_unset=True)
        values["dataprocessor"] = values.get("dataprocessor", {}) | settings
        shared = dict.fromkeys(settings.keys() & DataSetConfig.model_fields.keys())
        values["datasets"] = [dataset | shared | each_dataset for dataset in values.get("datasets", [])]
        config = self._validated(values, Origin())  # A mistake here is not the file's.
        config._origin = self._origin
        return config

    @property
    def origin(self) -> Origin:
        return self._origin

    @classmethod
    def _validated(cls, values: object, origin: Origin) -> Self:
        try:
            config = cls.model_validate(values, context=origin)
        except ValidationError as error:
            raise explain(error, origin) from None
        config._origin = origin
        return config

    @model_validator(mode="before")
    @classmethod
    def _in_our_spelling(cls, given: Any, info: ValidationInfo) -> Any:
        return translated(given, info.context.moves if isinstance(info.context, Origin) else {})

    @model_validator(mode="after")
    def _replies_have_a_start(self) -> Self:
        shared, message = self.dataprocessor, "this only ends what `response_template` starts. Add that."
        for index, dataset in enumerate(self.datasets):
            if dataset.instruction_template and not (dataset.response_template or shared.response_template):
                raise mistake(message, "datasets", index, "instruction_template")
        starts = [shared.response_template, *(dataset.response_template for dataset in self.datasets)]
        if shared.instruction_template and not any(starts):
            raise mistake(message, "dataprocessor", "instruction_template")
        return self

    @model_validator(mode="after")
    def _can_stream(self) -> Self:
        for index, dataset in enumerate(self.datasets):
            if self.dataprocessor.streaming and dataset.split and dataset.split.needs_size:
                message = (
                    "a stream's size isn't known, so it can't be split by position, or by a count of training rows."
                )
                raise mistake(
                    f"{message} Split by shuffled shares, or use `validation_paths`.", "datasets", index, "split"
                )
        return self

    @model_validator(mode="after")
    def _has_data(self) -> Self:
        if not self.datasets and self.dataprocessor.type == "default":
            raise mistake("this key is required, with at least 1 dataset. Add one.", "datasets")
        return self

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        names = [dataset.name for dataset in self.datasets]
        for index, name in enumerate(names):
            if name in names[:index]:
                raise mistake(f"two datasets are called {name!r}. Give each its own `name`.", "datasets", index, "name")
        return self

    @model_validator(mode="after")
    def _all_or_no_weights(self) -> Self:
        weighted = any(dataset.sampling for dataset in self.datasets if dataset.trains)
        for index, dataset in enumerate(self.datasets):
            if weighted and dataset.trains and dataset.sampling is None:
                message = f"{dataset.name!r} has no `sampling`. Give a weight to all datasets that train, or to none."
                hint = " `repeat` is for mixes without weights." * bool(dataset.repeat)
                raise mistake(message + hint, "datasets", index)
        return self


def preset_text(name: str) -> str:
    if name not in PRESETS:
        raise TuningError(unknown("preset", name, PRESETS))
    return read_text(PRESETS[name])


def _anchored(config: DataConfig, folder: Path) -> dict[str, Any]:
    """The config's values, with the paths that exist in its `folder` made absolute."""
    values = config.model_dump(exclude_unset=True)
    for dataset, given in zip(config.datasets, values.get("datasets", []), strict=True):
        given["name"] = dataset.name
        for key in given.keys() & {"data_paths", "validation_paths"}:
            given[key] = [_anchor(path, folder) for path in given[key]]
    for key in ("chat_template_path", "cache_dir"):
        if path := values.get("dataprocessor", {}).get(key):
            values["dataprocessor"][key] = _anchor(path, folder)
    if benchmarks := values.get("dataprocessor", {}).get("decontaminate"):
        benchmarks["data_paths"] = [_anchor(path, folder) for path in benchmarks["data_paths"]]
    return values


def _anchor(path: str, folder: Path) -> str:
    if is_url(path) or is_remote(folder):
        return path
    if os.path.exists(folder / path):  # noqa: PTH110 (pathlib's raises on a name that is too long)
        return str((folder / path).absolute())
    pattern = str(Path(glob.escape(str(folder.absolute())), path))
    return pattern if any(glob.iglob(pattern, recursive=True)) else path  # noqa: PTH207
