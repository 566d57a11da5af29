"""Settle where a config's paths lead: through the environment, and from the file in which they stand."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tuning.errors import TuningError, located
from tuning.files import is_remote, is_url
from tuning.spec.training import PATH_KEYS
from tuning.spec.yaml_file import ConfigSource, Keys

_VARIABLE = re.compile(r"\$\{(?P<name>[A-Za-z_][A-Za-z0-9_]*)(:-(?P<default>[^}]*))?\}")


def expanded(path: str) -> str:
    """Replace a `${NAME}` or a `${NAME:-default}` at the start of a path.

    The environment is read nowhere else, so that a stranger's config can't put a secret into a URL.
    """
    variable = _VARIABLE.match(path)
    if not variable:
        return path
    value = os.environ.get(variable["name"]) or variable["default"]
    if value is None:
        name = variable["name"]
        raise TuningError(f"the environment variable {name} isn't set. Set it, or write ${{{name}:-DEFAULT}}.")
    return value + path[variable.end() :]


def paths_in(values: dict[str, Any]) -> Iterator[tuple[Any, Keys]]:
    """Yield the keys of each path in the values of a valid config, with the mapping or list that holds the path."""
    settings = values.get("dataprocessor", {})
    single: list[tuple[Any, Keys]] = [(values, ("model",))]
    single += [(settings, ("dataprocessor", key)) for key in ("chat_template_path", "cache_dir")]
    single += [(values.get("training", {}), ("training", key)) for key in PATH_KEYS]
    for holder, keys in single:
        if isinstance(holder.get(keys[-1]), str):
            yield holder, keys

    lists: list[tuple[Any, Keys]] = [(settings.get("decontaminate"), ("dataprocessor", "decontaminate", "data_paths"))]
    for index, dataset in enumerate(values.get("datasets", [])):
        lists += [(dataset, ("datasets", index, key)) for key in ("data_paths", "validation_paths")]
    for owner, list_keys in lists:
        paths = (owner or {}).get(list_keys[-1], [])
        for index in range(len(paths)):
            yield paths, (*list_keys, index)


def expand_paths(values: dict[str, Any], origin: ConfigSource) -> None:
    """Expand the variable at the start of each path in a config's values."""
    for holder, keys in paths_in(values):
        with located(origin.place(keys)):
            path = expanded(holder[keys[-1]])
        if keys[0] in ("model", "training"):  # These stand for flags, in which a shell would have expanded a `~`.
            path = os.path.expanduser(path)  # noqa: PTH111 (pathlib's raises on `~nobody`)
        holder[keys[-1]] = path


def anchor_paths(values: dict[str, Any], origin: ConfigSource) -> None:
    """Make each path absolute that exists beside the file in which it stands. Those under `training` are flags."""
    for holder, keys in paths_in(values):
        file = origin.file_of(keys)
        if file and keys[0] != "training":
            holder[keys[-1]] = anchored(holder[keys[-1]], file.parent)


def anchored(path: str, folder: Path) -> str:
    """Return a path or a glob made absolute if it matches something in `folder`, and otherwise as it is."""
    if is_url(path) or is_remote(folder):
        return path
    if os.path.exists(folder / path):  # noqa: PTH110 (pathlib's raises on a name that is too long)
        return str((folder / path).absolute())
    pattern = str(Path(glob.escape(str(folder.absolute())), path))
    if any(glob.iglob(pattern, recursive=True)):  # noqa: PTH207
        return pattern
    return path
