"""The reverse of reading: write what a shape has read as a row again, in the one form that each kind of row has.

Read back with the same settings, that row gives the same examples.
"""

from contextlib import suppress
from typing import Any

from tuning.errors import TuningError, Unskippable
from tuning.sources.chunk import Row
from tuning.transform.chat.conversation import REASONING_KEYS, UNTRAINED_PARTS, Conversation, Message, Span
from tuning.transform.chat.links import Linker
from tuning.transform.document import Document, PromptAndCompletion
from tuning.transform.examples import MAIN, Examples
from tuning.transform.recipe import Recipe
from tuning.transform.shapes.rules import ShapedExample
from tuning.transform.tokens.flat import Tokens
from tuning.transform.values import as_json

# OpenAI's format allows these keys, beside reasoning and masks.
_KEYS_OF_RESULT = ("role", "content", "tool_call_id")
_KEYS_OF_OTHERS = ("role", "content", "name", "tool_calls")
# The format gives each result the id of a call, even one that follows no call.
_NO_CALL = "unmatched"
_OUR_KEYS = ("train", UNTRAINED_PARTS, *REASONING_KEYS)


class RowWriter:
    """Writes the row of each of a chunk's examples as JSON. It must be given them all, in order."""

    def __init__(self, recipe: Recipe, whole: Examples) -> None:
        """`whole` are the same examples as tokens, before any is cut."""
        self._recipe = recipe
        self._whole = whole
        self._number = -1
        self._latest_chat: tuple[Conversation | None, str] = (None, "")

    def write(self, example: ShapedExample) -> str:
        """Return the next example's row. The examples that are made of one chat get the very same object."""
        self._number += 1
        if self._whole.images[self._number]:
            raise Unskippable("rows with images can't be handed out as rows. Export them as Parquet.")
        content = example.sequences[MAIN]
        made_of = content.made_of if isinstance(content, Document) else None
        if isinstance(made_of, Conversation):
            if made_of is not self._latest_chat[0]:
                self._latest_chat = (made_of, as_json(_chat_row(made_of, self._recipe)))
            return self._latest_chat[1]
        if isinstance(made_of, PromptAndCompletion):
            return as_json(made_of._asdict())
        if isinstance(made_of, str):
            return as_json({"text": made_of})
        return as_json(_token_row(self._whole.sequences[MAIN][self._number]))


def _token_row(tokens: Tokens) -> Row:
    row = {"input_ids": tokens.ids.tolist(), "labels": tokens.labels.tolist()}
    lengths, _ = tokens.document_lengths()
    if len(lengths) > 1:
        row["seq_lengths"] = lengths.tolist()
    return row


def _chat_row(conversation: Conversation, recipe: Recipe) -> Row:
    trained = conversation.trained(recipe.train_on)
    unmarked = conversation.with_messages([{"role": message["role"]} for message in conversation.messages])
    trained_by_default = unmarked.trained(recipe.train_on)

    messages = []
    for index, message in enumerate(_as_openai_has_them(conversation, recipe)):
        written = _written_message(message)
        if index not in trained and (index in trained_by_default or message["role"] == "assistant"):
            written["weight"] = 0
        elif index in trained and index not in trained_by_default:
            written["train"] = True  # A weight of 1 would switch nothing on.
        messages.append(written)

    row: Row = {"messages": messages}
    variables = dict(conversation.variables)
    for name in ("tools", "documents"):
        if variables.get(name):
            row[name] = variables.pop(name)
    if variables:
        row["chat_template_kwargs"] = variables
    return row


def _as_openai_has_them(conversation: Conversation, recipe: Recipe) -> list[Message]:
    """The messages with an id for each call and only OpenAI's keys, as far as the template shows no difference."""
    messages = conversation.messages
    linked = [
        {**message, "tool_call_id": message.get("tool_call_id", _NO_CALL)} if message["role"] == "tool" else message
        for message in Linker(supplies_ids=True)(messages)
    ]
    for candidate in ([_only_usual_keys(one) for one in linked], linked, [_only_usual_keys(one) for one in messages]):
        if candidate == messages or _renders_alike(conversation, candidate, recipe):
            return candidate
    return messages


def _only_usual_keys(message: Message) -> Message:
    usual = _KEYS_OF_RESULT if message["role"] == "tool" else _KEYS_OF_OTHERS
    return {key: value for key, value in message.items() if key in usual or key in _OUR_KEYS}


def _renders_alike(conversation: Conversation, messages: list[Message], recipe: Recipe) -> bool:
    masker = recipe.encoder.masker(conversation)
    with suppress(TuningError):
        return masker.render(conversation.with_messages(messages)) == masker.render(conversation)
    return False


def _written_message(message: Message) -> Message:
    written = {key: value for key, value in message.items() if key not in _OUR_KEYS}
    untrained = message.get(UNTRAINED_PARTS, {})
    written["content"] = _text_or_parts(message["content"], untrained.get("content"))
    if REASONING_KEYS[0] in message:
        written[REASONING_KEYS[0]] = _text_or_parts(message[REASONING_KEYS[0]], untrained.get("reasoning"))
    if "tool_calls" in message:
        written["tool_calls"] = [_written_call(call) for call in message["tool_calls"]]
    return written


def _written_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"] | {"arguments": as_json(call["function"]["arguments"])}
    return call | {"function": function}


def _text_or_parts(text: str, untrained: list[Span] | None) -> str | list[dict[str, Any]]:
    """A text, or its parts if some of it isn't trained."""
    if not untrained:
        return text
    parts: list[dict[str, Any]] = []
    position = 0
    for start, end in untrained:
        parts.append({"type": "text", "text": text[position:start]})
        parts.append({"type": "text", "text": text[start:end], "weight": 0})
        position = end
    parts.append({"type": "text", "text": text[position:]})
    return [part for part in parts if part["text"]]
