"""What all parts of a config share: they are frozen, and their mistakes are explained with a place."""

import os
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from tuning.errors import TuningError, unknown
from tuning.spec.yaml_file import Keys, Origin


def _path_as_text(value: object) -> object:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(path, str) and "\0" in path:
        raise mistake("a path can't hold a NUL.")
    return path


PathText = Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)]


class Model(BaseModel):
    model_config = ConfigDict(
        defer_build=True,
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    home: ClassVar[str] = ""
    """Where in a config the model's keys stand."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        """A key with no value is absent."""
        if not isinstance(given, Mapping):
            return given
        for key in given:
            if key not in cls.model_fields:
                raise mistake(cls._misplaced(key) or unknown("key", key, cls.model_fields), str(key))
            if isinstance(given[key], bool) and cls.model_fields[key].annotation is not bool:  # It would pass for 1.
                raise mistake(f"this is no switch; found {str(given[key]).lower()}.", key)
        return {key: value for key, value in given.items() if value is not None}

    @classmethod
    def _misplaced(cls, key: object) -> str | None:
        homes = (model.home for model in Model.__subclasses__() if model.home and key in model.model_fields)
        return next((f"the key {key!r} belongs {home}. Move it there." for home in homes), None)


@cache
def text_keys() -> set[str]:
    """The keys of all models whose values are text, or lists of it."""
    fields = (entry for model in Model.__subclasses__() for entry in model.model_fields.items())
    return {name for name, field in fields if _takes_text(field.annotation)}


def _takes_text(annotation: Any) -> bool:
    return annotation is str or (get_origin(annotation) is not dict and any(map(_takes_text, get_args(annotation))))


def mistake(message: str, *keys: str | int) -> PydanticCustomError:
    """A validator's complaint about the value under `keys`, counted from the model that it checks."""
    return PydanticCustomError("mistake", "{message}", {"keys": keys, "message": message})


def explain(error: ValidationError, origin: Origin, prefix: Keys = ()) -> TuningError:
    """One line for each of pydantic's findings."""
    lines = []
    for finding in error.errors():
        if finding["type"] == "default_factory_not_called":  # It only follows from another finding.
            continue
        keys = (*prefix, *finding["loc"], *finding.get("ctx", {}).get("keys", ()))
        lines.append(f"{origin.place(keys)}: {_problem(finding)}")
    return TuningError("\n".join(lines))


def _problem(finding: Mapping[str, Any]) -> str:
    if finding["type"] == "mistake":
        return str(finding["msg"])
    if finding["type"] == "missing":
        return "this key is required. Add it."
    expected = "Input should be a mapping of keys to values" if finding["type"] == "model_type" else finding["msg"]
    given = finding["input"]
    found = f"a {type(given).__name__} of {len(given)}" if isinstance(given, list | dict) else f"{given!r:.80}"
    return f"{expected}; found {found}."
