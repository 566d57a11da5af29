"""Built-in handlers that write text. It becomes the dataset's text, unless a later handler tokenizes."""

import re
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import AfterValidator

from tuning.chat.conversation import Conversation
from tuning.errors import TuningError, listed
from tuning.handlers.cells import RenderedText, text_cell
from tuning.handlers.context import Context
from tuning.handlers.readers import conversation_of
from tuning.handlers.registry import handler
from tuning.handlers.shapes import choose_layout
from tuning.sources.chunk import Row
from tuning.spec.model import mistake

_SPACED_NAME = re.compile(r"\{\{\s*(\w+(?: +\w+)+)\s*\}\}")
_READS_THE_ROW = re.compile(r"""\bmessages\s*\[\s*['"]""")


def _refuse_null(value: object) -> object:
    if value is None:
        raise TuningError("the template prints a value that is null in this row. Guard it with {% if ... %}.")
    return value


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """`element.items` is the column of that name, if there is one, and not the method."""
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)


_JINJA = _Sandbox(undefined=jinja2.StrictUndefined, finalize=_refuse_null)


@lru_cache(maxsize=256)
def _compiled(template: str) -> jinja2.Template:
    return _JINJA.from_string(_SPACED_NAME.sub(_as_column, template))


def _as_column(placeholder: re.Match[str]) -> str:
    """`{{Tweet text}}` names a column, but `{{a or b}}` is Jinja."""
    try:
        _JINJA.parse(placeholder[0])
    except jinja2.TemplateSyntaxError:
        return f"{{{{ element[{placeholder[1]!r}] }}}}"
    return placeholder[0]


def _valid_jinja(template: str) -> str:
    try:
        _compiled(template)
    except jinja2.TemplateSyntaxError as error:
        raise mistake(f"not valid Jinja: {error.message}") from error
    return template


@handler
def apply_custom_jinja_template(
    row: Row,
    *,
    context: Context,
    formatted_text_column_name: str,
    template: Annotated[str, AfterValidator(_valid_jinja)],
) -> Row:
    try:
        text = _compiled(template).render({**context.encoder.special_tokens, **row, "element": row})
    except jinja2.UndefinedError as error:
        raise TuningError(f"in the template, {error.message}. The row's columns: {listed(row)}.") from error
    return {**row, formatted_text_column_name: RenderedText(text)}


@handler
def apply_tokenizer_chat_template(
    row: Row, *, context: Context, formatted_text_column_name: str, conversation_column_name: str | None = None
) -> Row:
    template = context.encoder.masker(Conversation([])).template
    if conversation_column_name is None and _READS_THE_ROW.search(template.source):
        text = template.render_with({**context.options.chat_template_kwargs, "messages": row})
    else:
        named = {"messages": conversation_column_name} if conversation_column_name else {}
        fields = choose_layout([row], "chat", named).fields(row)
        conversation = conversation_of(fields, fields.messages("messages"), context.options)
        masker = context.encoder.masker(conversation)
        text = masker.render(conversation)
        with suppress(TuningError):  # This text is trained whether or not its replies can be found.
            context.stops.update(*(masked.stops for masked in masker.mask(conversation, "assistant")))
    return {**row, formatted_text_column_name: RenderedText(text)}


@handler
def add_tokenizer_eos_token(row: Row, *, context: Context, text_column_name: str) -> Row:
    return {**row, text_column_name: RenderedText(text_cell(row, text_column_name) + context.encoder.eos_token)}
