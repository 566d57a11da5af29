"""A config file as plain values, and the line on which each of them stands."""

import codecs
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tuning.errors import TuningError, file_errors
from tuning.limits import CONFIG_BYTES, CONFIG_NODES, DEPTH, TOO_DEEP

Keys = Sequence[str | int]
Moves = dict[Keys, Keys]
"""From the keys that a value has now to those under which it was written."""

# What stands under these is the user's own, whatever its keys are called.
_FREE_FORM = ("arguments", "load_kwargs", "chat_template_kwargs", "image_processor_kwargs")
_LOST_TO_A_COMMENT = re.compile(r"^[ -]*+((?:response_|instruction_)?template|system_prompt): +#", re.MULTILINE)
_TAG = "tag:yaml.org,2002:"
_HINTS = {
    "escape": " In double quotes a backslash starts an escape: use single quotes, or / in a path.",
    "hexdecimal": " In double quotes a backslash starts an escape: use single quotes, or / in a path.",
    "unhashable": " Put quotes around a template that starts with {{.",
}


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """PyYAML takes `1e-1` for text."""


_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789"))


@dataclass(frozen=True)
class Origin:
    """Where a config was written. Two configs are equal wherever they come from."""

    path: Path | None = field(default=None, compare=False)
    lines: dict[Keys, int] = field(default_factory=dict, compare=False)
    moves: Moves = field(default_factory=dict, compare=False)

    def place(self, keys: Keys) -> str:
        """Name the value under `keys`, as in "data.yaml, line 7, datasets[0].split"."""
        keys = tuple(keys)
        for end in range(len(keys), 0, -1):
            keys = (*self.moves.get(keys[:end], keys[:end]), *keys[end:]) if end <= len(keys) else keys
        dotted = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).lstrip(".")
        lines = (f"line {self.lines[keys[:end]]}" for end in range(len(keys), -1, -1) if keys[:end] in self.lines)
        return ", ".join(str(part) for part in (self.path, next(lines, ""), dotted) if part) or "config"


def read_values(path: Path, text_keys: Collection[str]) -> tuple[Any, Origin]:
    """A value under one of `text_keys` stays as it was typed, even if it is `007` or `no`."""
    text = read_text(path)
    try:
        return _parse_json(path, text) if path.suffix.lower() == ".json" else _parse_yaml(path, text, text_keys)
    except json.JSONDecodeError as error:
        raise TuningError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from error
    except yaml.MarkedYAMLError as error:
        raise TuningError(f"{path}, {_yaml_problem(text, error)}") from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise TuningError(f"{path}: not a valid config: {str(error).partition(chr(10))[0]}.") from error


def read_text(path: Path) -> str:
    with file_errors(f"read {path}"), path.open("rb") as file:
        data = file.read(CONFIG_BYTES + 1)
    if len(data) > CONFIG_BYTES:
        raise TuningError(f"{path} is larger than the limit of {CONFIG_BYTES >> 20} MiB. Is it data, and no config?")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TuningError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from error
    return re.sub(r"\r\n?", "\n", text)


def _yaml_problem(text: str, error: yaml.MarkedYAMLError) -> str:
    number = error.problem_mark.line if error.problem_mark else 0
    if re.match(r" *\t", "".join(text.split("\n")[number : number + 1])):
        return f"line {number + 1}: not valid YAML: it is indented with a tab. Use spaces."
    if "nesting depth" in str(error.problem):  # libyaml looks ahead, and may meet its own limit first.
        return f"line {number + 1}: {TOO_DEEP}."
    if (space := text.find("\xa0")) >= 0 and (line := text.count("\n", 0, space)) in (number - 1, number):
        return f"line {line + 1}: not valid YAML: it has a no-break space, as text copied from a page may. Retype it."
    hint = next((hint for word, hint in _HINTS.items() if word in str(error.problem)), "")
    return f"line {number + 1}: not valid YAML: {error.problem}.{hint}"


def _parse_yaml(path: Path, text: str, text_keys: Collection[str]) -> tuple[Any, Origin]:
    _check_limits(path, text)
    if lost := _LOST_TO_A_COMMENT.search(text):
        line = text.count("\n", 0, lost.start()) + 1
        raise TuningError(f"{path}, line {line}: # starts a comment, so `{lost[1]}` has no value. Put it in quotes.")
    root = yaml.compose(text, _Loader)
    origin = Origin(path, dict(_lines(path, root, (), root)))
    return root and _Loader("").construct_document(_as_typed(root, text_keys)), origin


def _parse_json(path: Path, text: str) -> tuple[Any, Origin]:
    # YAML finds the lines, but would misread a few of JSON's values, and refuses its tabs and some of its escapes.
    plain = re.sub(r'\\([^"])|([^\n -~])', lambda odd: f"_{odd[1]}" if odd[1] else _harmless(odd[2]), text)
    try:
        origin = _parse_yaml(path, plain, ())[1]
    except yaml.YAMLError:
        origin = Origin(path)
    return json.loads(text), origin


def _harmless(character: str) -> str:
    return character if character.isprintable() else " "


def _check_limits(path: Path, text: str) -> None:
    """Before anything is built. An alias counts as all that it stands for."""
    count, sizes, opened = 0, dict[str | None, tuple[int, int]](), list[list[Any]]()
    for event in yaml.parse(text, _Loader):
        size, depth = 0, len(opened)
        if isinstance(event, yaml.CollectionStartEvent):
            sizes[event.anchor] = (CONFIG_NODES + 1, 0)  # Until it ends, an alias to it would never end.
            opened.append([event.anchor, count, depth])
            size, depth = 1, depth + 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, depth = opened.pop()
            sizes[anchor] = (count - before, depth - len(opened))
        elif isinstance(event, yaml.NodeEvent):
            size, height = sizes.get(event.anchor, (1, 0)) if isinstance(event, yaml.AliasEvent) else (1, 0)
            depth += height
        if opened:
            opened[-1][2] = max(opened[-1][2], depth)
        if (count := count + size) > CONFIG_NODES or depth > DEPTH:
            many = f"with its aliases expanded, it has more than the limit of {CONFIG_NODES:,} nodes"
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise TuningError(f"{path}, line {line}: {TOO_DEEP if depth > DEPTH else many}.")


def _lines(path: Path, node: Any, keys: Keys, start: Any) -> Iterator[tuple[Keys, int]]:
    if node:
        yield keys, start.start_mark.line + 1
    names = set()
    for name, first, child in _entries(node):
        if name in names:
            raise TuningError(f"{path}, line {first.start_mark.line + 1}: the key {name!r} is given twice. Keep one.")
        names.add(name)
        yield from _lines(path, child, (*keys, name), first)


def _entries(node: yaml.Node) -> list[tuple[str | int, yaml.Node, yaml.Node]]:
    """Each entry of a node: its key or index, the node where it starts, and its value."""
    if isinstance(node, yaml.MappingNode):
        return [(key.value, key, value) for key, value in node.value if isinstance(key, yaml.ScalarNode)]
    if isinstance(node, yaml.SequenceNode):
        return [(index, item, item) for index, item in enumerate(node.value)]
    return []


def _as_typed(node: yaml.Node, text_keys: Collection[str], *, is_text: bool = False) -> yaml.Node:
    """A copy, since an alias may use a node elsewhere as the number that it is."""
    if isinstance(node, yaml.SequenceNode):
        value: list[Any] = [_as_typed(item, text_keys, is_text=is_text) for item in node.value]
    elif isinstance(node, yaml.MappingNode):
        named = ((key, str(key.value), child) for key, child in node.value)
        value = [
            (key, child if name in _FREE_FORM else _as_typed(child, text_keys, is_text=name in text_keys))
            for key, name, child in named
        ]
    else:
        is_guessed = is_text and node.tag.removeprefix(_TAG) in ("int", "float", "bool", "timestamp")
        return yaml.ScalarNode(f"{_TAG}str", node.value, node.start_mark) if is_guessed else node
    return type(node)(node.tag, value, node.start_mark)
