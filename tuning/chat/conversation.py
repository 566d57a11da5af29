"""Conversations as people store them, read into the one form that templates take."""

import json
from dataclasses import dataclass
from typing import Any

from tuning.errors import TuningError

Message = dict[str, Any]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_ROLES = ("system", "developer", "user", "assistant")
# Read as plain chat, each of these would be trained wrongly or lost.
_UNSUPPORTED = ("tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")
_TURN_CONTROLS = ("weight", "loss_weight", "train")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Any] | None = None
    documents: list[Any] | None = None
    first_trained: int = 0
    """Replies before this message are only context."""

    @property
    def replies(self) -> list[int]:
        """The indices of the messages to train."""
        indices = range(self.first_trained, len(self.messages))
        return [index for index in indices if self.messages[index]["role"] == "assistant"]


def read_messages(value: object) -> list[Message]:
    """OpenAI or ShareGPT messages."""
    return [_message(number, message) for number, message in enumerate(read_list(value, "messages"), 1)]


def holds_messages(value: object) -> bool:
    """Whether it is a list, or the JSON text of a list of messages."""
    try:
        parsed = json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else []
    except ValueError:
        return False
    return isinstance(value, list) or any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in parsed)


def is_text(value: object) -> bool:
    """A number where text is expected is its text. NaN is how pandas writes a missing value."""
    return isinstance(value, str | int | float) and not isinstance(value, bool) and value == value


def read_list(value: object, what: str) -> list[Any]:
    """A list, or the JSON text of one, which is how tables hold it."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        parsed = value
    if not isinstance(parsed, list):
        raise TuningError(f"expected a list of {what}; found {value!r:.60}.")
    return parsed


def _message(number: int, given: object) -> Message:
    if not isinstance(given, dict):
        raise TuningError(f"message {number} must have a `role` and a `content`; found {given!r:.60}.")
    message = {key: value for key, value in given.items() if value is not None}
    role = str(message.pop("role", None) or message.pop("from", None)).lower()
    role = _SHAREGPT_ROLES.get(role, role)
    if role not in _ROLES:
        raise TuningError(f"message {number} has the role {role!r}. Supported roles: {', '.join(_ROLES)}.")
    _refuse_unsupported(number, message)
    content = message.pop("content") if "content" in message else message.pop("value", None)
    if not is_text(content):
        raise TuningError(f"message {number} must have text as its `content`; found {content!r:.60}.")
    return {**message, "role": role, "content": str(content)}


def _refuse_unsupported(number: int, message: Message) -> None:
    present = [key for key in _UNSUPPORTED if message.get(key)]
    switched_off = [key for key in _TURN_CONTROLS if message.get(key, 1) != 1]
    for key in present + switched_off:
        raise TuningError(
            f"message {number} has `{key}`, which isn't supported: only plain replies can be masked. "
            "Drop such rows in a handler, or give them as `input_ids` and `labels`."
        )
