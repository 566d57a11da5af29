"""fms-hf-tuning's spellings of a config, translated into ours. Nothing behind this knows of them."""

import base64
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tuning.errors import unknown
from tuning.spec.model import mistake
from tuning.spec.yaml_file import Keys, Moves

_BLOCKS = ("dataprocessor", "datapreprocessor", "dataloader")
_COLUMN_KEYS = {"rename_columns": "column_mapping", "retain_columns": "column_names"}
_SPLITTER = {"test_size": "validation", "train_size": "train", "seed": "seed", "shuffle": "shuffle"}
_FOR_IMAGES = "prepare_multimodal_data_processor"
_OF_THE_COLLATOR = ("padding", "padding_side", "return_tensors", "truncation", "max_length", "add_special_tokens")
# That of `train_test_split`.
_USUAL_TEST_SIZE = 0.25


def translated(given: Any, moves: Moves) -> Any:
    """Notes in `moves` where each value that moved was written. Nonsense is left for the models to refuse."""
    if not isinstance(given, Mapping):
        return given
    values = dict(given)
    for name in _BLOCKS[1:]:
        _rename(values, name, _BLOCKS[0], (), moves)
    if isinstance(block := values.get("dataprocessor"), Mapping):
        values["dataprocessor"] = _processor(dict(block), moves)
    if isinstance(datasets := values.get("datasets"), Mapping):
        datasets, moves["datasets", 0] = [datasets], ("datasets",)
    if isinstance(datasets, list):
        values["datasets"] = [
            _dataset(dict(entry), ("datasets", index), moves) if isinstance(entry, Mapping) else entry
            for index, entry in enumerate(datasets)
        ]
        _lift_processor_kwargs(values)
    return values


def _lift_processor_kwargs(values: dict[str, Any]) -> None:
    """fms-hf-tuning gives them to a handler. Ours hold for all datasets, since one batch may have rows of any."""
    for dataset in values["datasets"]:
        with suppress(AttributeError, TypeError, KeyError):
            arguments = (entry["arguments"] for entry in dataset["data_handlers"] if entry["name"] == _FOR_IMAGES)
            for given in (one.get("fn_kwargs", one).get("processor_kwargs") or {} for one in arguments):
                if changes := {name: value for name, value in given.items() if name not in _OF_THE_COLLATOR}:
                    block = values["dataprocessor"] = dict(values.get("dataprocessor") or {})
                    block["image_processor_kwargs"] = changes | block.get("image_processor_kwargs", {})


def _rename(values: dict[str, Any], old: str, new: str, within: Keys, moves: Moves) -> None:
    if (value := values.pop(old, None)) is not None:
        if values.get(new) is not None:
            raise mistake(f"`{new}` is given too, and means the same. Keep one of them.", *within, old)
        values[new], moves[(*within, new)] = value, (*within, old)


def _processor(values: dict[str, Any], moves: Moves) -> dict[str, Any]:
    within = ("dataprocessor",)
    if values.get("type") == "odm":
        raise mistake("`odm`, online data mixing, isn't supported. Remove it, and mix by `sampling`.", *within, "type")
    if (encoded := values.get("chat_template_base64")) is not None:
        try:
            values["chat_template_base64"] = base64.b64decode("".join(encoded.split()), validate=True).decode()
        except (ValueError, AttributeError):
            raise mistake("this is not the base64 of a text.", *within, "chat_template_base64") from None
    _rename(values, "chat_template_base64", "chat_template", within, moves)
    _rename(values, "sampling_seed", "seed", within, moves)
    return values


def _dataset(values: dict[str, Any], within: Keys, moves: Moves) -> dict[str, Any]:
    _put_columns_first(values, within, moves)
    if (arguments := values.get("splitter_arguments")) is not None:
        values["splitter_arguments"] = _split(arguments, (*within, "splitter_arguments"))
        moves.update({(*within, "split", new): (*within, "splitter_arguments", old) for old, new in _SPLITTER.items()})
    _rename(values, "splitter_arguments", "split", within, moves)
    shuffle, split = values.pop("shuffle", None), values.get("split")
    if shuffle is not None and isinstance(split, Mapping) and "shuffle" not in split:
        values["split"], moves[(*within, "split", "shuffle")] = {**split, "shuffle": shuffle}, (*within, "shuffle")
    return values


def _put_columns_first(values: dict[str, Any], within: Keys, moves: Moves) -> None:
    given = {name: value for name in _COLUMN_KEYS if (value := values.pop(name, None))}
    listed, keys = values.get("data_handlers") or [], (*within, "data_handlers")
    if not given or not isinstance(listed := [listed] if isinstance(listed, Mapping) else listed, list):
        return
    first = [{"name": name, "arguments": {_COLUMN_KEYS[name]: value}} for name, value in given.items()]
    values["data_handlers"] = first + listed
    for at, name in enumerate(given):
        moves[(*keys, at)] = moves[(*keys, at, "arguments", _COLUMN_KEYS[name])] = (*within, name)
    moves.update({(*keys, len(first) + at): (*keys, at) for at in range(len(listed))})


def _split(arguments: object, within: Keys) -> dict[str, Any]:
    """As in `train_test_split`: a whole number is a count, and a size that is missing is the rest."""
    if not isinstance(arguments, Mapping):
        raise mistake("expected a mapping, such as {test_size: 0.1}.", *within)
    for name in arguments:
        if name not in _SPLITTER:
            raise mistake(unknown("key", name, _SPLITTER), *within, str(name))
    split = {_SPLITTER[name]: value for name, value in arguments.items() if value is not None}
    if not split.keys() & {"train", "validation"}:
        split["validation"] = _USUAL_TEST_SIZE
    for side, other in (("train", "validation"), ("validation", "train")):
        if type(size := split.get(side)) is int and size:
            split[side] = {"rows": size}
        if size is not None and other not in split:
            split[other] = _rest(size)
    return split


def _rest(size: Any) -> float:
    """All that a count leaves, or the other part of a share."""
    with suppress(ValueError, TypeError):
        if not isinstance(size, int) and 0 <= float(size) <= 1:
            return round(1 - float(size), 12)
    return 1.0
