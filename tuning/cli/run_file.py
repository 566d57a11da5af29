"""Write `run.yaml`: the whole run as it was resolved, which gives the same run when it is passed as `--config`."""

import json
import re
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tuning.errors import file_errors, listed
from tuning.files import is_url
from tuning.log import log
from tuning.processor import DataProcessor
from tuning.spec.locations import anchored, paths_in
from tuning.spec.yaml_file import dump_values
from tuning.trainer.checkpoints import AUTO

_HEADER = "# Written by `tuning train`. To repeat the run, pass this file as --config, with another --output-dir.\n"
_PACKAGES = ("tuning-data", "transformers", "trl")
# This is tried on a key in snake case.
_SECRET_KEY = re.compile(
    r"(^|_)(token|secrets?|password|passwd|pwd|passphrase|credentials?|auth|authorization|cookies?|storage_options|"
    r"(api|access|account|private|secret|subscription)_?key(_id)?)$"
)
# A token of a vocabulary is known by its key, or by its brackets, as in `think_token: <think>`.
_SPECIAL_TOKEN_KEY = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|stop|image)_token$")
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]")
# The keys of this argument are the names of columns, which may well be `token` or `password`.
_COLUMN_MAPPING = "column_mapping"
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")


def write_run_file(folder: Path, data: DataProcessor, model: str, training: dict[str, Any], plugins: list[str]) -> None:
    """Write the file into the output folder. `training` holds the flags that were given, from whichever place."""
    values: dict[str, Any] = {"model": model, "training": _repeatable(training, folder)}
    values |= data.config.model_dump(exclude_unset=True, exclude={"model", "training"})
    secrets: list[str] = []
    for index, dataset in enumerate(data.config.datasets):
        values["datasets"][index]["name"] = dataset.name
    for holder, keys in paths_in(values):
        holder[keys[-1]] = anchored(holder[keys[-1]], Path.cwd())

    values = _without_secrets(values, "", secrets)
    record: dict[str, Any] = {
        "versions": {name: version(name) for name in _PACKAGES},
        "data": _describe_data(data),
    }
    if plugins:
        record["needs_plugins"] = [anchored(plugin, Path.cwd()) for plugin in plugins]
    path = _free_path(folder)
    if secrets:
        record["secrets_left_out"] = secrets
        log.info(f"{path} leaves out what may be secret: {listed(secrets)}")
    with file_errors(f"write {path}"):
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(_HEADER + dump_values(values | {"x-recorded": record}), encoding="utf-8")


def _repeatable(training: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the flags without those that would make a repeat resume this run, or overwrite its model."""
    flags = dict(training)
    for name, value in training.items():
        if isinstance(value, str) and value.startswith("{"):
            with suppress(ValueError):
                flags[name] = json.loads(value)  # As a mapping, it can be searched for secrets.
    flags["output_dir"] = str(folder.absolute())
    flags.pop("save_model_dir", None)
    if flags.get("resume_from_checkpoint") != AUTO:
        flags.pop("resume_from_checkpoint", None)
    return flags


def _describe_data(data: DataProcessor) -> dict[str, Any]:
    """Return the hashes by which a resume knows each dataset. Two runs with the same ones had the same data."""
    if data.config.dataprocessor.type != "default":
        return {}
    return {dataset.name: dataset.digests for dataset in data.pipeline.sequence("train").fingerprint.datasets}


def _without_secrets(value: Any, place: str, secrets: list[str]) -> Any:
    """Return a copy of a value without tokens and passwords, and add their places to `secrets`."""
    if isinstance(value, dict):
        kept = {}
        for key, item in value.items():
            item_place = f"{place}.{key}".removeprefix(".")
            if _is_secret(str(key), item) and not place.endswith(_COLUMN_MAPPING):
                secrets.append(item_place)
            else:
                kept[key] = _without_secrets(item, item_place, secrets)
        return kept
    if isinstance(value, list):
        return [_without_secrets(item, f"{place}.{index}", secrets) for index, item in enumerate(value)]
    if not isinstance(value, str):
        return value
    public = _public_part(value)
    if public != value:
        secrets.append(f"a part of {place}")
    return public


def _is_secret(key: str, value: object) -> bool:
    """Tell whether a value may be a secret, by a key such as `api_key`, `X-Api-Key` or `accessToken`."""
    key = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key).lower()
    if value is None or isinstance(value, bool) or not _SECRET_KEY.search(key):
        return False
    if key.endswith("_token") and (isinstance(value, int) or _SPECIAL_TOKEN.fullmatch(str(value))):
        return False
    return not _SPECIAL_TOKEN_KEY.search(key)


def _public_part(text: str) -> str:
    """Return a text without any token of the Hub's and, if it is a URL, without its login and its query."""
    public = _HUB_TOKEN.sub("", text)
    if not is_url(public) or re.search(r"\s", public):
        return public
    public = re.sub(r"(https?://)[^/]*@", r"\1", public)
    public = re.sub(r"(https?://[^?]*)\?.*", r"\1", public)
    # Under other schemes, a lone name before the `@` may be Azure's container, and a lone `?` is a wildcard.
    public = re.sub(r"://[^/:]*:[^/]*@", "://", public)
    return re.sub(r"\?\w+=.*", "", public)


def _free_path(folder: Path) -> Path:
    """Return the file's path. If the user's own config has that very name, it is left alone."""
    path = folder / "run.yaml"
    if path.is_file() and not path.read_bytes().startswith(_HEADER.encode()):
        return path.with_name("run-resolved.yaml")
    return path
