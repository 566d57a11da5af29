"""Digests of code, so that the cache never serves what other code made."""

import inspect
import io
import pickle
import site
import sys
import sysconfig
import types
import uuid
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

_PACKAGE = Path(__file__).parent.parent
_NOT_THE_USERS = [str(_PACKAGE), sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
_PLAIN = (str, bytes, int, float, tuple, list, dict, set, frozenset)


@cache
def package_digest() -> str:
    """Of this package's source. Its version wouldn't do: an install from git can change under one number."""
    return _digest([path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py"))])


def code_digest(function: Callable[..., Any]) -> str:
    """Of the function's file, the user's modules that it imports, and the plain values that it reads from outside.

    A function without a file gets a digest that no other run shares.
    """
    inner = inspect.unwrap(function)
    file = Path(inner.__code__.co_filename)
    if not file.is_file():
        return uuid.uuid4().hex
    files = [file, *_imported_files(inner.__globals__, {file})]
    identity = (inner.__qualname__, inner.__code__.co_firstlineno, list(_behaviour(inner.__code__)), _captured(inner))
    return _digest([repr(identity).encode(), *(path.read_bytes() for path in files)])


def value_digest(value: object) -> str:
    """Of its pickle, since a repr may leave things out. A value without one gets a digest that no other run shares."""
    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.fast = True  # Without a memo, equal values give equal bytes.
    try:
        pickler.dump(value)
    except Exception:
        return uuid.uuid4().hex
    return _digest([buffer.getvalue()])


def _imported_files(namespace: dict[str, Any], seen: set[Path]) -> Iterator[Path]:
    for value in list(namespace.values()):
        module = _module_of(value)
        name = vars(module).get("__file__") if module else None
        if module and name and (file := Path(name)) not in seen:
            seen.add(file)
            if file.is_file() and not any(map(file.is_relative_to, _NOT_THE_USERS)):
                yield file
                yield from _imported_files(vars(module), seen)


def _module_of(value: object) -> types.ModuleType | None:
    if isinstance(value, types.ModuleType):
        return value
    return sys.modules.get(getattr(value, "__module__", "")) if callable(value) else None


def _behaviour(code: types.CodeType) -> Iterator[object]:
    """The compiled code counts too, since the file may have changed after Python read it."""
    yield code.co_code, code.co_names
    for constant in code.co_consts:
        yield from _behaviour(constant) if isinstance(constant, types.CodeType) else [_stable(constant)]


def _captured(function: types.FunctionType) -> list[object]:
    values = [function.__globals__.get(name) for name in _names(function.__code__)]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # Assigned further down.
            continue
    return [_stable(value) for value in values if isinstance(value, _PLAIN)]


def _names(code: types.CodeType) -> list[str]:
    nested = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for inner in nested for name in _names(inner))]


def _stable(value: object) -> object:
    """A set's order differs from process to process."""
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else value


def _digest(parts: list[bytes]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(xxhash.xxh3_128_digest(part) for part in parts))
