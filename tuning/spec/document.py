"""A config file as plain values, and the line on which each of them stands."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tuning.errors import TuningError, file_errors

Keys = Sequence[str | int]


@dataclass(frozen=True)
class Origin:
    """Where a config was written. Two configs are equal wherever they come from."""

    path: Path | None = field(default=None, compare=False)
    root: yaml.Node | None = field(default=None, compare=False)

    def place(self, keys: Keys) -> str:
        """Name the value under `keys`, as in "data.yaml, line 7, datasets[0].split"."""
        dotted = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).lstrip(".")
        line = f"line {_line(self.root, keys)}" if self.root else ""
        return ", ".join(str(part) for part in (self.path, line, dotted) if part) or "config"


def read_document(path: Path) -> tuple[Any, Origin]:
    text = read_text(path)
    try:
        return _parse_json(path, text) if path.suffix.lower() == ".json" else _parse_yaml(path, text)
    except json.JSONDecodeError as error:
        raise TuningError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise TuningError(f"{path}, line {line}: not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise TuningError(f"{path}: not a valid config: {str(error).splitlines()[0]}.") from error


def read_text(path: Path) -> str:
    with file_errors(f"read {path}"):
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise TuningError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _parse_yaml(path: Path, text: str) -> tuple[Any, Origin]:
    origin = _origin(path, text)
    return yaml.safe_load(text), origin


def _parse_json(path: Path, text: str) -> tuple[Any, Origin]:
    # YAML finds the lines, but would misread a few of JSON's values, and refuses its tabs.
    return json.loads(text), _origin(path, text.replace("\t", " "))


def _origin(path: Path, text: str) -> Origin:
    root = yaml.compose(text, yaml.SafeLoader)
    for key in _repeated_keys(root, set()):
        raise TuningError(f"{path}, line {key.start_mark.line + 1}: the key {key.value!r} is given twice. Keep one.")
    return Origin(path, root)


def _repeated_keys(node: yaml.Node | None, visited: set[int]) -> Iterator[yaml.Node]:
    if not isinstance(node, yaml.CollectionNode) or id(node) in visited:
        return
    visited.add(id(node))
    names = set()
    for name, start, child in _entries(node):
        if name in names:
            yield start
        names.add(name)
        yield from _repeated_keys(child, visited)


def _entries(node: yaml.Node) -> list[tuple[str | int, yaml.Node, yaml.Node]]:
    """Each entry of a node: its key or index, the node where it starts, and its value."""
    if isinstance(node, yaml.MappingNode):
        return [(key.value, key, value) for key, value in node.value if isinstance(key, yaml.ScalarNode)]
    if isinstance(node, yaml.SequenceNode):
        return [(index, item, item) for index, item in enumerate(node.value)]
    return []


def _line(node: yaml.Node, keys: Keys) -> int:
    """The line of the deepest of `keys` that the file has."""
    start = node
    for key in keys:
        start, node = next(((first, child) for name, first, child in _entries(node) if name == key), (start, node))
    return int(start.start_mark.line) + 1
