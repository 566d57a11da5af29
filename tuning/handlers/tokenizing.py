"""Built-in handlers that tokenize. They write `input_ids`, so that their rows go on as `pretokenized`."""

from pydantic import PositiveInt

from tuning.examples import Example
from tuning.handlers.cells import text_cell
from tuning.handlers.context import Context
from tuning.handlers.encoder import Document
from tuning.handlers.readers import completed, read_chat, spaced
from tuning.handlers.registry import handler
from tuning.handlers.shapes import TOKEN_COLUMNS, choose_layout
from tuning.sources.chunk import Row


@handler
def tokenize(
    row: Row, *, context: Context, text_column_name: str, truncation: bool = True, max_length: PositiveInt | None = None
) -> Row:
    document = Document(text_cell(row, text_column_name), add_eos=False)
    return _with_labels(row, _encode(document, context, max_length if truncation else None))


@handler
def tokenize_and_apply_input_masking(
    row: Row, *, context: Context, input_column_name: str, output_column_name: str, add_eos_token: bool = True
) -> Row:
    prompt, completion = spaced(text_cell(row, input_column_name), text_cell(row, output_column_name))
    return _with_labels(row, _encode(completed(prompt, completion, add_eos=add_eos_token), context, None))


@handler
def tokenize_and_apply_chat_template_with_masking(
    row: Row, *, context: Context, conversation_column: str = "messages", max_seq_length: PositiveInt | None = None
) -> Row:
    fields = choose_layout([row], "chat", {"messages": conversation_column}).fields(row)
    return _with_labels(row, _encode(read_chat(fields, context.encoder), context, max_seq_length))


def _encode(document: Document, context: Context, limit: int | None) -> Example:
    [example] = context.encoder.encode([document])
    return context.truncate(example, limit) if limit else example


def _with_labels(row: Row, example: Example) -> Row:
    """Any labels or masks that the row had were not made for these ids."""
    others = {name: value for name, value in row.items() if name.casefold() not in TOKEN_COLUMNS}
    return {**others, "input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()}
