"""A Jinja sandbox that refuses to make a value larger than the limit on a row.

Every value is measured where it is made, so an operation that only enlarges its input a few times is checked after it
has run. One that takes a width or a count is foreseen.
"""

import json
import math
from collections.abc import Callable
from types import BuiltinMethodType, GeneratorType
from typing import Any, ClassVar

from jinja2 import pass_context
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import generate_lorem_ipsum

from tuning.limits import ROW_BYTES
from tuning.transform.sandbox import forecasts
from tuning.transform.sandbox.compiler import MeasuringCompiler
from tuning.transform.sandbox.forecasts import Forecast, TrialFormatter
from tuning.transform.sandbox.sizes import (
    Buffer,
    TooLarge,
    check_size,
    checked,
    checked_items,
    checked_sum,
    joined,
    size_of,
)

_MOST_DIGITS = 1000
# Python prints no number with more digits than this.
_MOST_DIGITS_OF_A_PRODUCT = 4300
# These filters have no forecast, but what they give is longer than what they get, so repeating them doubles a text.
_GROWING_FILTERS = ("e", "escape", "forceescape", "map", "pprint", "urlencode", "xmlattr")
# JSON with an indent or separators up to this width is measured only once it is written.
_USUAL_JSON_WIDTH = 8
# With these options `json.dumps` would make a new encoder for each value, which takes a third of its time.
_USUAL_JSON_OPTIONS: dict[str, Any] = {"ensure_ascii": False, "sort_keys": False}
_USUAL_ENCODER = json.JSONEncoder(**_USUAL_JSON_OPTIONS)
_BYTES_PER_WORD = 8
# These common filters are called directly, with the first argument that Jinja would give them.
_TAKES_EVAL_CONTEXT = ("join", "replace")
# The forecasts of these filters and methods count the items of an argument.
_TAKES_ITEMS = ("join", "fromkeys")
# Jinja adds these to each call in a loop or a block, for its own use.
_JINJAS_KEYWORDS = ("_loop_vars", "_block_vars")


class BoundedSandbox(ImmutableSandboxedEnvironment):
    """Jinja's immutable sandbox, which raises TooLarge before a template has made much more than a row may hold."""

    code_generator_class = MeasuringCompiler
    intercepted_binops: ClassVar = frozenset(("*", "**", "%"))  # type: ignore[misc]

    # The compiled code calls these.
    concat = staticmethod(joined)
    checked = staticmethod(checked)
    checked_sum = staticmethod(checked_sum)
    new_buffer = Buffer

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name in (*forecasts.FILTERS, *_GROWING_FILTERS):
            self.filters[name] = _measured_filter(name, self.filters[name])
        self.filters["round"] = _with_bounded_precision(self.filters["round"])
        self.globals["lipsum"] = _lorem_ipsum

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Call a macro, a method or a global for a template."""
        if keywords:
            for name in _JINJAS_KEYWORDS:
                keywords.pop(name, None)
        # Jinja's own way to call anything is long, so the commonest calls go around it.
        if type(function) is Macro:
            return function(context.eval_ctx, *arguments, **keywords)
        name = getattr(function, "__name__", "")
        owner = getattr(function, "__self__", None)
        if name in forecasts.METHODS:
            if name in _TAKES_ITEMS:
                arguments = _with_iterators_read(arguments)
            _foresee(forecasts.METHODS[name], (owner, *arguments), keywords)
        if type(function) is BuiltinMethodType and type(owner) in (str, dict):
            result = function(*arguments, **keywords)
        else:
            if len(arguments) + len(keywords) > 1:  # `dict` and `cycler` hold all that they are given.
                checked((*arguments, *keywords.values()))
            result = super().call(context, function, *arguments, **keywords)
        if isinstance(result, (str, bytes)) and len(result) > ROW_BYTES:
            raise TooLarge
        return result

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Apply `*`, `**` or `%`. Each can take hours, or all memory, in a few characters."""
        if operator == "%":
            if isinstance(left, (str, bytes)):
                check_size(forecasts.percent_formatted(left if isinstance(left, str) else repr(left), right))
                return checked(left % right)
            return left % right
        if isinstance(left, int | float) and isinstance(right, int | float):
            _refuse_huge_number(operator, left, right)
        elif isinstance(right, int):
            check_size(size_of(left) * right)
        elif isinstance(left, int):
            check_size(size_of(right) * left)
        return super().call_binop(context, operator, left, right)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        """Return what a template gets for a text's method `format` or `format_map`, and None for any other value."""
        if getattr(value, "__name__", None) not in ("format", "format_map"):
            return None
        safe_format = super().wrap_str_format(value)
        if safe_format is None:
            return None

        def format_unless_too_large(*arguments: Any, **keywords: Any) -> str:
            fields = arguments[0] if value.__name__ == "format_map" and arguments else keywords
            TrialFormatter(self).vformat(value.__self__, arguments, fields)
            return safe_format(*arguments, **keywords)

        return format_unless_too_large


def to_json(value: object, indent: Any = None, separators: Any = None, **options: Any) -> str:
    """Do as `json.dumps`, unless the text is too large."""
    has_usual_indent = indent is None or (type(indent) is int and indent <= _USUAL_JSON_WIDTH)
    has_usual_separators = separators is None or max(map(len, separators)) <= _USUAL_JSON_WIDTH
    if not (has_usual_indent and has_usual_separators):
        check_size(forecasts.json_layout(value, indent, separators))
    if indent is None and separators is None and options == _USUAL_JSON_OPTIONS:
        return checked(_USUAL_ENCODER.encode(value))
    return checked(json.dumps(value, indent=indent, separators=separators, **options))


def _measured_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a filter in the checks. It asks for the context, which also keeps Jinja from running it while compiling."""
    forecast = forecasts.FILTERS.get(name)
    takes_items = name in _TAKES_ITEMS

    @pass_context
    def measured(context: Context, /, *arguments: Any, **keywords: Any) -> Any:
        if takes_items:
            arguments = _with_iterators_read(arguments)
        if forecast:
            _foresee(forecast, arguments, keywords)
        if name in _TAKES_EVAL_CONTEXT:
            return checked(function(context.eval_ctx, *arguments, **keywords))
        result = context.call(function, *arguments, **keywords)
        if isinstance(result, GeneratorType):
            return checked_items(result)
        return checked(result)

    return measured


def _with_iterators_read(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Make a list of each argument that can be read only once, such as the result of `map`, so it can be counted."""
    return tuple([list(argument) if hasattr(type(argument), "__next__") else argument for argument in arguments])


def _foresee(forecast: Forecast, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    try:
        size = forecast(*arguments, **keywords)
    except (TypeError, AttributeError):  # The arguments are wrong, which the operation itself will say better.
        return
    if size > ROW_BYTES:
        raise TooLarge


def _refuse_huge_number(operator: str, left: float, right: float) -> None:
    digits = math.log10(abs(left) or 1)
    if operator == "**":
        is_huge = abs(right) * digits > _MOST_DIGITS
    else:
        are_whole = isinstance(left, int) and isinstance(right, int)
        is_huge = are_whole and digits + math.log10(abs(right) or 1) > _MOST_DIGITS_OF_A_PRODUCT
    if is_huge:
        raise OverflowError(f"the result of {operator} is too large")


def _with_bounded_precision(round_: Callable[..., float]) -> Callable[..., float]:
    """Wrap the filter `round`, which works out ten to the power of its precision."""

    def bounded(value: float, precision: int = 0, method: str = "common") -> float:
        _refuse_huge_number("**", 10, precision or 0)
        return round_(value, precision, method)

    return bounded


def _lorem_ipsum(n: int = 5, html: bool = True, min: int = 20, max: int = 100) -> str:
    """Stand in for Jinja's `lipsum`, which writes `n` paragraphs of up to `max` words."""
    check_size(n * max * _BYTES_PER_WORD)
    return generate_lorem_ipsum(n, html, min, max)
