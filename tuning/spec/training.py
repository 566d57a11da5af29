"""What a config must know of its `training` block. The flags in it are TRL's, and the command line checks them."""

from collections.abc import Mapping
from typing import Any

from tuning.spec.model import mistake
from tuning.spec.settings import ProcessorConfig
from tuning.spec.yaml_file import Keys, Moves

OUTPUT_KEYS = ("output_dir", "save_model_dir")
PATH_KEYS = (*OUTPUT_KEYS, "tokenizer", "resume_from_checkpoint", "deepspeed", "fsdp_config", "accelerator_config")
_TEXT_FLAGS = (
    *OUTPUT_KEYS,
    *("tokenizer", "model_revision", "run_name", "project", "hub_model_id", "hub_revision"),
    *("eval_strategy", "save_strategy", "logging_strategy"),
)
TEXT_KEYS = {"extends", *_TEXT_FLAGS, *(name.replace("_", "-") for name in _TEXT_FLAGS)}
"""The values of these stay as they were typed. YAML would make false of `no`, and 7 of `007`."""

# The flags that say what the data is, with the keys that they set. Most have the name of their key.
_DATA_KEYS: dict[str, Keys] = {
    **{name: ("dataprocessor", name) for name in ProcessorConfig.model_fields.keys() - {"seed", "type"}},
    "max_length": ("dataprocessor", "max_seq_length"),
    "dataset_num_proc": ("dataprocessor", "num_proc"),
    "data_seed": ("dataprocessor", "seed"),
    "model": ("model",),
    "model_name_or_path": ("model",),
}


def keys_of_flag(written: object) -> Keys:
    """Return the keys under which a config keeps a flag of `training`, which may be written with hyphens."""
    name = str(written).replace("-", "_")
    return _DATA_KEYS.get(name, ("training", name))


def with_data_keys_moved(given: Any, moves: Moves, *, is_layer: bool = False) -> Any:
    """Move the flags that decide the data out of `training`, so that `inspect` and `prepare` obey them too.

    `seed` seeds the data too, unless that has a seed of its own. One layer of a config can't tell whether it has.
    """
    if not isinstance(given, Mapping) or not isinstance(given.get("training"), Mapping):
        return given
    if not isinstance(given.get("dataprocessor") or {}, Mapping):
        return given
    settings = dict(given.get("dataprocessor") or {})
    training: dict[str, Any] = {}
    values = {**given, "dataprocessor": settings, "training": training}

    for written, value in given["training"].items():
        keys = keys_of_flag(written)
        holder = values if len(keys) == 1 else values[str(keys[0])]
        if holder.get(keys[-1]) not in (None, value):
            raise mistake(
                f"`{'.'.join(map(str, keys))}` is given too, and means the same. Keep one.", "training", written
            )
        holder[keys[-1]] = value
        if keys != ("training", written):
            moves[keys] = ("training", written)
    if not is_layer and training.get("seed") is not None and settings.get("seed") is None:
        settings["seed"] = training["seed"]
        moves["dataprocessor", "seed"] = ("training", "seed")
    return values
