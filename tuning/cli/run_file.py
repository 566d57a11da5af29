"""Write `run.yaml`: the whole run as it was resolved, which gives the same run when it is passed as `--config`."""

import re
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
from tuning.transform.values import parsed

_HEADER = "# Written by `tuning train`. To repeat the run, pass this file as --config, with another --output-dir.\n"
_PACKAGES = ("tuning-data", "transformers", "trl")
_SECRET_KEY = re.compile(
    r"(^|[_-])(token|secrets?|password|passwd|passphrase|credentials?|auth|authorization|storage_options|"
    r"(api|access|account|private|secret)[_-]?key(_id)?)$",
    re.IGNORECASE,
)
# These are tokens of a vocabulary.
_SPECIAL_TOKEN_KEY = re.compile(r"(^|_)(bos|eos|pad|unk|sep|cls|mask|stop|image)_token$")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")


def write_run_file(folder: Path, data: DataProcessor, model: str, training: dict[str, Any], plugins: list[str]) -> None:
    """Write the file into the output folder. `training` holds the flags that were given, from whichever place."""
    values: dict[str, Any] = {"model": model, "training": _repeatable(training, folder)}
    values |= data.config.model_dump(exclude_unset=True, exclude={"model", "training"})
    for dataset, entry in zip(data.config.datasets, values.get("datasets", []), strict=True):
        entry["name"] = dataset.name
    for holder, keys in paths_in(values):
        holder[keys[-1]] = anchored(holder[keys[-1]], Path.cwd())

    secrets: list[str] = []
    values = _without_secrets(values, "", secrets)
    record: dict[str, Any] = {"versions": {name: version(name) for name in _PACKAGES}, "data": _describe_data(data)}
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
    flags = {}
    for name, value in training.items():
        is_json = isinstance(value, str) and value.startswith("{")
        flags[name] = parsed(value) if is_json else value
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
            is_secret = _SECRET_KEY.search(str(key)) and not _SPECIAL_TOKEN_KEY.search(str(key))
            if is_secret and isinstance(item, str | dict | list):
                secrets.append(item_place)
            else:
                kept[key] = _without_secrets(item, item_place, secrets)
        return kept
    if isinstance(value, list):
        return [_without_secrets(item, f"{place}.{index}", secrets) for index, item in enumerate(value)]
    if not isinstance(value, str):
        return value
    public = _HUB_TOKEN.sub("", value)
    if is_url(public) and not re.search(r"\s", public):
        public = re.sub(r"://[^/]*@", "://", public)
        public = re.sub(r"(https?://[^?]*)\?.*", r"\1", public)  # It may be a signature. Elsewhere `?` is a wildcard.
    if public != value:
        secrets.append(f"a part of {place}")
    return public


def _free_path(folder: Path) -> Path:
    """Return the file's path. If the user's own config has that very name, it is left alone."""
    path = folder / "run.yaml"
    if path.is_file() and not path.read_bytes().startswith(_HEADER.encode()):
        return path.with_name("run-resolved.yaml")
    return path
