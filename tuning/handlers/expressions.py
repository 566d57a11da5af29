"""The Jinja in which a config speaks of a row. The row's cells are values in it, and are never evaluated."""

import json
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, ClassVar

import jinja2
from jinja2 import meta
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tuning.errors import TuningError, described, listed
from tuning.handlers.cells import find_column
from tuning.limits import ROW_BYTES
from tuning.sources.chunk import Row

_SPACED_NAME = re.compile(r"\{\{\s*(\w+(?: +\w+)+)\s*\}\}")
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False, "": False}
_WHOLE_ROW = ("row", "element")
_MOST_DIGITS = 1000


class _Null(jinja2.Undefined):
    """It can be tested for, but no filter or operator can make the word "None" of it."""

    def __str__(self) -> str:
        raise TuningError("the template prints a value that is null in this row. Guard it with {% if ... %}.")

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, _Null)

    def __int__(self) -> int:  # type: ignore[override]
        raise TypeError("a null is no number")

    __float__ = __int__  # type: ignore[assignment]
    __hash__ = jinja2.Undefined.__hash__


def _compared(compare: Callable[[Any, Any], bool]) -> Callable[["_Cell", object], bool]:
    def method(self: "_Cell", other: object) -> bool:
        if isinstance(other, bool):
            return compare(_TRUTH.get(self.strip().lower()), other)
        with suppress(ValueError):
            if isinstance(other, int | float):
                return compare(float(self), other)
        return compare(str(self), other)

    return method


class _Cell(str):
    """Every cell of a table is text, so text compares with a number or a boolean by what it says."""

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = (
        _compared(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")
    )
    __hash__ = str.__hash__

    def __bool__(self) -> bool:
        if self.strip().lower() in ("false", "0"):
            raise TuningError(
                f"the text {str(self)!r} is used as a condition, where it could mean false or merely be present. "
                "Write `NAME | bool` or `NAME != ''`."
            )
        return bool(self.strip())


def _as_bool(value: object) -> bool:
    if not isinstance(value, str):
        return bool(value)
    if (word := value.strip().lower()) not in _TRUTH:
        raise TuningError(f"{str(value)!r:.40} is neither true nor false.")
    return _TRUTH[word]


def _printed(value: object) -> object:
    """A list or an object is printed as JSON, not as Python."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=_unprintable)
    return _Null() if value is None else value


def _unprintable(value: object) -> str | None:
    return None if isinstance(value, _Null) else str(value)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops: ClassVar = frozenset(("*", "**"))  # type: ignore[misc]

    def __init__(self, cell: type[str]) -> None:
        super().__init__(undefined=jinja2.StrictUndefined, finalize=_printed)
        self._cell = cell
        self.filters["bool"] = _as_bool
        self.filters["tojson"] = lambda value, indent=None: json.dumps(
            value, ensure_ascii=False, indent=indent, default=_unprintable
        )
        self.tests["none"] = lambda value: value is None or isinstance(value, _Null)

    def value(self, found: object) -> object:
        """As a template sees it."""
        if isinstance(found, dict):
            return {key: self.value(item) for key, item in found.items()}
        if isinstance(found, list):
            return list(map(self.value, found))
        return _Null("a value is null") if found is None else self._cell(found) if isinstance(found, str) else found

    def getattr(self, obj: Any, attribute: str) -> Any:
        """`element.items` is the column of that name, if there is one, and not the method."""
        is_column = isinstance(obj, dict) and (attribute in obj or not hasattr(obj, attribute))
        return self.getitem(obj, attribute) if is_column else super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, dict) and isinstance(argument, str) and argument not in obj:
            argument = find_column(obj, argument) or argument
        if isinstance(obj, list) and isinstance(argument, _Cell) and argument.strip().isdecimal():
            argument = int(argument)
        return super().getitem(obj, argument)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Either operator can take hours, or all the memory, in a few characters."""
        sizes = [len(side) if isinstance(side, str | list | tuple) else abs(side) for side in (left, right)]
        is_arithmetic = all(isinstance(side, int | float) for side in (left, right))
        digits = sizes[1] * math.log10(sizes[0] or 1) if operator == "**" else 0
        if digits > _MOST_DIGITS or (not is_arithmetic and sizes[0] * sizes[1] > ROW_BYTES):
            raise OverflowError(f"the result of {operator} is too large")
        return super().call_binop(context, operator, left, right)


_FOR_HANDLERS, _FOR_KEYS = _Sandbox(str), _Sandbox(_Cell)


class Expression:
    """A template, or a condition. Its variables are the columns, whatever their case, and the row itself."""

    def __init__(self, source: str, *, is_condition: bool, reads_cells: bool) -> None:
        self._jinja = _FOR_KEYS if reads_cells else _FOR_HANDLERS
        try:
            source = source if is_condition else _SPACED_NAME.sub(_as_column, source)
            self._run: Callable[..., Any] = (
                self._jinja.compile_expression(source, False)
                if is_condition
                else self._jinja.from_string(source).render
            )
            self.names = meta.find_undeclared_variables(
                self._jinja.parse(f"{{{{{source}}}}}" if is_condition else source)
            )
        except Exception as error:
            hint = " Write it without {{ }}." * (is_condition and "{{" in source)
            raise TuningError(
                f"not valid Jinja: {getattr(error, 'message', None) or described(error)}.{hint}"
            ) from error

    def text(self, row: Row, constants: Mapping[str, str]) -> str:
        with _explained(row):
            return str(self._run({**constants, **self._variables(row)}))

    def holds(self, row: Row) -> bool:
        with _explained(row):
            result = self._run(self._variables(row))
            return _TRUTH.get(result.strip().lower(), True) if isinstance(result, str) else bool(result)

    def _variables(self, row: Row) -> dict[str, object]:
        found = {name: name if name in row else find_column(row, name) for name in self.names}
        cells = {name: row[column] for name, column in found.items() if column}
        whole = dict.fromkeys(self.names.intersection(_WHOLE_ROW), row)
        return {name: self._jinja.value(value) for name, value in (whole | cells).items()}


@lru_cache(maxsize=256)
def compiled(source: str, *, is_condition: bool = False, reads_cells: bool = True) -> Expression:
    """Without `reads_cells`, text behaves as in plain Jinja, which fms-hf-tuning's templates were written for."""
    return Expression(source, is_condition=is_condition, reads_cells=reads_cells)


@contextmanager
def _explained(row: Row) -> Iterator[None]:
    try:
        yield
    except jinja2.UndefinedError as error:
        raise TuningError(f"in the template, {error.message}. The row's columns: {listed(row)}.") from error


def _as_column(placeholder: re.Match[str]) -> str:
    """`{{Tweet text}}` names a column, but `{{a or b}}` is Jinja."""
    try:
        _FOR_KEYS.parse(placeholder[0])
    except jinja2.TemplateSyntaxError:
        return f"{{{{ element[{placeholder[1]!r}] }}}}"
    return placeholder[0]
