"""What all parts of a config share: they are frozen, and their mistakes are explained with a place."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from tuning.errors import TuningError, unknown
from tuning.spec.document import Keys, Origin


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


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
        for key in given if isinstance(given, Mapping) else ():
            if key not in cls.model_fields:
                raise mistake(cls._misplaced(key) or unknown("key", key, cls.model_fields), str(key))
        return given

    @classmethod
    def _misplaced(cls, key: object) -> str | None:
        homes = (model.home for model in Model.__subclasses__() if model.home and key in model.model_fields)
        return next((f"the key {key!r} belongs {home}. Move it there." for home in homes), None)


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
