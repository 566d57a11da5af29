"""fms-hf-tuning's spellings of a config, translated into ours. No later stage knows of them.

This runs before validation, so a value may be of any type. One that makes no sense is left for the models to refuse.

A message must name a key as the user wrote it. So the functions here take `within`, the keys that lead to their
values, and note in `moves` where each value that they move was written.
"""

import base64
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tuning.errors import unknown
from tuning.spec.model import mistake
from tuning.spec.yaml_file import Keys, Moves

_DATAPROCESSOR_ALIASES = ("datapreprocessor", "dataloader")
# The keys of a dataset that stand for the handler of the same name, each with the argument that takes its value.
_HANDLER_SHORTCUTS = {"rename_columns": "column_mapping", "retain_columns": "column_names"}
# The keys of `splitter_arguments`, each with its name in `split`.
_SPLITTER_KEYS = {"test_size": "validation", "train_size": "train", "seed": "seed", "shuffle": "shuffle"}
_IMAGE_HANDLER = "prepare_multimodal_data_processor"
# Those of its `processor_kwargs` that are about text, which our tokenizing and our collator decide.
_TEXT_KWARGS = ("padding", "padding_side", "return_tensors", "truncation", "max_length", "add_special_tokens")
# The default of `train_test_split`, to which fms-hf-tuning passes `splitter_arguments`.
_DEFAULT_TEST_SIZE = 0.25


def translated(given: Any, moves: Moves) -> Any:
    """Return a config's values in our spelling, and note in `moves` where each value that moved was written."""
    if not isinstance(given, Mapping):
        return given
    values = dict(given)
    for alias in _DATAPROCESSOR_ALIASES:
        _rename(values, alias, "dataprocessor", (), moves)
    if isinstance(values.get("dataprocessor"), Mapping):
        values["dataprocessor"] = _translated_settings(values["dataprocessor"], moves)

    datasets = values.get("datasets")
    if isinstance(datasets, Mapping):  # A single dataset needn't be in a list.
        datasets = [datasets]
        moves["datasets", 0] = ("datasets",)
    if isinstance(datasets, list):
        values["datasets"] = [
            _translated_dataset(dataset, ("datasets", index), moves) for index, dataset in enumerate(datasets)
        ]
        for dataset in values["datasets"]:
            with suppress(AttributeError, TypeError, KeyError, ValueError):  # Its handlers are missing or malformed.
                _lift_processor_kwargs(dataset["data_handlers"], values)
    return values


def _rename(values: dict[str, Any], old: str, new: str, within: Keys, moves: Moves) -> None:
    """Move the value of the key `old`, if it has one, to the key `new`."""
    value = values.pop(old, None)
    if value is None:
        return
    if values.get(new) is not None:
        raise mistake(f"`{new}` is given too, and means the same. Keep one of them.", *within, old)
    values[new] = value
    moves[(*within, new)] = (*within, old)


def _translated_settings(given: Mapping[str, Any], moves: Moves) -> dict[str, Any]:
    """Return the `dataprocessor` block in our spelling."""
    values = dict(given)
    within = ("dataprocessor",)
    if values.get("type") == "odm":
        raise mistake("`odm`, online data mixing, isn't supported. Remove it, and mix by `sampling`.", *within, "type")
    encoded = values.get("chat_template_base64")
    if encoded is not None:
        try:
            without_spaces = "".join(encoded.split())
            values["chat_template_base64"] = base64.b64decode(without_spaces, validate=True).decode()
        except (ValueError, AttributeError):
            raise mistake("this is not the base64 of a text.", *within, "chat_template_base64") from None
    _rename(values, "chat_template_base64", "chat_template", within, moves)
    _rename(values, "sampling_seed", "seed", within, moves)
    return values


def _translated_dataset(given: Any, within: Keys, moves: Moves) -> Any:
    """Return an entry of `datasets` in our spelling."""
    if not isinstance(given, Mapping):
        return given
    values = dict(given)
    _expand_handler_shortcuts(values, within, moves)

    arguments = values.get("splitter_arguments")
    if arguments is not None:
        values["splitter_arguments"] = _translated_split(arguments, (*within, "splitter_arguments"))
        for old, new in _SPLITTER_KEYS.items():
            moves[(*within, "split", new)] = (*within, "splitter_arguments", old)
    _rename(values, "splitter_arguments", "split", within, moves)

    # A dataset's own `shuffle` is about its split.
    shuffle = values.pop("shuffle", None)
    split = values.get("split")
    if shuffle is not None and isinstance(split, Mapping) and "shuffle" not in split:
        values["split"] = {**split, "shuffle": shuffle}
        moves[(*within, "split", "shuffle")] = (*within, "shuffle")
    return values


def _expand_handler_shortcuts(values: dict[str, Any], within: Keys, moves: Moves) -> None:
    """Turn a dataset's `rename_columns` and `retain_columns` into handlers that run before its others."""
    shortcuts = {}
    for name in _HANDLER_SHORTCUTS:
        if value := values.pop(name, None):
            shortcuts[name] = value
    own_handlers = values.get("data_handlers") or []
    if isinstance(own_handlers, Mapping):
        own_handlers = [own_handlers]
    if not shortcuts or not isinstance(own_handlers, list):
        return

    keys = (*within, "data_handlers")
    handlers = []
    for index, (name, value) in enumerate(shortcuts.items()):
        argument = _HANDLER_SHORTCUTS[name]
        handlers.append({"name": name, "arguments": {argument: value}})
        moves[(*keys, index)] = (*within, name)
        moves[(*keys, index, "arguments", argument)] = (*within, name)
    for index, handler in enumerate(own_handlers):
        handlers.append(handler)
        moves[(*keys, len(shortcuts) + index)] = (*keys, index)
    values["data_handlers"] = handlers


def _lift_processor_kwargs(handlers: Any, config: dict[str, Any]) -> None:
    """Copy the image settings among a dataset's handlers to the config's `image_processor_kwargs`, whose own win.

    fms-hf-tuning gives them to a handler. Ours hold for all datasets, since one batch may have rows of any.
    """
    for handler in handlers:
        if handler["name"] != _IMAGE_HANDLER:
            continue
        arguments = handler["arguments"]
        processor_kwargs = arguments.get("fn_kwargs", arguments).get("processor_kwargs") or {}
        image_kwargs = {name: value for name, value in processor_kwargs.items() if name not in _TEXT_KWARGS}
        if image_kwargs:
            settings = dict(config.get("dataprocessor") or {})
            config["dataprocessor"] = settings
            settings["image_processor_kwargs"] = image_kwargs | settings.get("image_processor_kwargs", {})


def _translated_split(arguments: object, within: Keys) -> dict[str, Any]:
    """Return the `split` that `splitter_arguments` stand for.

    As in `train_test_split`, a whole number is a count of rows, and a size that is missing is the rest.
    """
    if not isinstance(arguments, Mapping):
        raise mistake("expected a mapping, such as {test_size: 0.1}.", *within)
    for name in arguments:
        if name not in _SPLITTER_KEYS:
            raise mistake(unknown("key", name, _SPLITTER_KEYS), *within, str(name))
    split = {_SPLITTER_KEYS[name]: value for name, value in arguments.items() if value is not None}

    if "train" not in split and "validation" not in split:
        split["validation"] = _DEFAULT_TEST_SIZE
    if "train" not in split:
        split["train"] = _rest(split["validation"])
    elif "validation" not in split:
        split["validation"] = _rest(split["train"])
    for side in ("train", "validation"):
        size = split[side]
        if type(size) is int and size != 0:  # `isinstance` would take a bool for a count.
            split[side] = {"rows": size}
    return split


def _rest(size: Any) -> float:
    """Return the share that one side of a split leaves to the other. After a count it is 1: all that is left."""
    with suppress(ValueError, TypeError):
        if not isinstance(size, int) and 0 <= float(size) <= 1:
            return round(1 - float(size), 12)
    return 1.0
