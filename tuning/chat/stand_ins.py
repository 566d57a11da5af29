"""Replace a conversation's texts with stand-ins, and map positions in its rendering back to the real one.

Rendered with stand-ins, a conversation shows the template's own frame, and nothing that a message could quote.
"""

import bisect
import json
import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from tuning.chat.conversation import REASONING_KEYS, Conversation, Message
from tuning.chat.template import unsuited

_STAND_IN = "x7f3a9c1e5b{}x"
_ANY_STAND_IN = re.compile(_STAND_IN.format(r"(\d+)"))
# Templates look for these in a reply, so they stay, as does the space around each text, which templates may trim.
_THINK_TAG = re.compile(r"(</?think>)")


@cache
def stand_in(number: int) -> str:
    return _STAND_IN.format(number)


@dataclass(slots=True)
class Slot:
    """What a stand-in stands for."""

    message: int
    kind: str


class Mark(NamedTuple):
    """A stand-in in a rendering."""

    start: int
    end: int
    number: int


def find_marks(rendering: str) -> list[Mark]:
    return [Mark(*match.span(), int(match[1])) for match in _ANY_STAND_IN.finditer(rendering)]


@dataclass
class Skeleton:
    """A conversation with stand-ins. The nth of them is for `texts[n]`, which was at `slots[n]`."""

    conversation: Conversation
    slots: list[Slot] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, conversation: Conversation) -> "Skeleton":
        messages = conversation.messages
        skeleton = cls(conversation.with_messages([]))
        # An opening system message stays: templates read switches from it, and no reply is next to it.
        kept = [message["role"] for message in messages[:2]] == ["system", "user"] and "train" not in messages[0]
        for index, message in enumerate(messages):
            skeleton.conversation.messages.append(message if index < kept else skeleton._message(index, message))
        return skeleton

    def _message(self, index: int, message: Message) -> Message:
        if message["role"] != "assistant":
            return {**message, "content": self._replace(message["content"], Slot(index, "prompt"), even_blank=True)}
        reply = dict(message)
        if reasoning := message.get(REASONING_KEYS[0]):
            reply |= dict.fromkeys(REASONING_KEYS, self._replace(reasoning, Slot(index, "reasoning")))
        reply["content"] = self._content(index, message)
        if "tool_calls" in message:
            slot = Slot(index, "tool call")
            reply["tool_calls"] = [
                {**call, "function": self._nested(call["function"], slot)} for call in reply["tool_calls"]
            ]
        return reply

    def _content(self, index: int, reply: Message) -> str:
        inline, answer = "", reply["content"]
        if "think>" in answer:
            *thoughts, answer = _THINK_TAG.split(answer)
            slot = Slot(index, "reasoning")
            inline = "".join(part if odd % 2 else self._replace(part, slot) for odd, part in enumerate(thoughts))
        # Some templates close the reasoning as they close a turn, so even a blank answer must show where it stands.
        even_blank = REASONING_KEYS[0] in reply and "tool_calls" not in reply
        return inline + self._replace(answer, Slot(index, "text"), even_blank=even_blank)

    def _nested(self, value: Any, slot: Slot) -> Any:
        if isinstance(value, dict):
            return {key: self._nested(item, slot) for key, item in value.items()}
        if isinstance(value, list):
            return [self._nested(item, slot) for item in value]
        return self._replace(value, slot) if isinstance(value, str) else value

    def _replace(self, text: str, slot: Slot, *, even_blank: bool = False) -> str:
        core = text.strip()
        if not core and not even_blank:
            return text
        self.slots.append(slot)
        self.texts.append(core)
        word = stand_in(len(self.texts) - 1)
        return word if core is text else text.replace(core, word, 1)


class Alignment:
    """Lays a skeleton's rendering over the real one. Every character of both must be accounted for."""

    def __init__(self, skeleton: Skeleton, rendering: str, marks: list[Mark], text: str) -> None:
        self._ends, self._shifts = [0], [0]
        starts = [mark.start for mark in marks] + [len(rendering)]
        matches = text.startswith(rendering[: starts[0]])
        for mark, next_start in zip(marks, starts[1:], strict=True):
            start, frame = mark.start + self._shifts[-1], rendering[mark.end : next_start]
            slot, value = skeleton.slots[mark.number], skeleton.texts[mark.number]
            end = _written_end(text, start, value, frame)
            if end is None:
                end = _rewritten_end(text, start, frame, rendering[mark.end :])
                # A template may escape what is to be trained, but may lose none of it.
                if end is None or (slot.kind in ("text", "reasoning") and not _keeps(value, text[start:end])):
                    raise unsuited(f"changes the {slot.kind} of message {slot.message + 1}, or treats it specially")
            self._ends.append(mark.end)
            self._shifts.append(end - mark.end)
        if not matches or self[len(rendering)] != len(text):
            raise unsuited("treats the text of a message specially, so that the replies can't be found")

    def __getitem__(self, position: int) -> int:
        """The real position of one in the skeleton's rendering."""
        return position + self._shifts[bisect.bisect_right(self._ends, position) - 1]


def _written_end(text: str, start: int, value: str, frame: str) -> int | None:
    """Where `value` ends, if it stands at `start` as it is or as JSON writes it, with `frame` after it."""
    if text.startswith(value + frame, start):
        return start + len(value)
    forms = (json.dumps(value, ensure_ascii=in_ascii)[1:-1] for in_ascii in (False, True))
    return next((start + len(form) for form in forms if text.startswith(form + frame, start)), None)


def _rewritten_end(text: str, start: int, frame: str, rest: str) -> int | None:
    """Where a value in some other escaping ends. That is sure only if no value quotes the frame that follows it."""
    return text.index(frame, start) if frame and text.count(frame, start) == rest.count(frame) else None


def _keeps(value: str, written: str) -> bool:
    """Whether all characters of `value` but its spaces are in `written`, in order."""
    rest = iter(written)
    return all(character in rest for character in "".join(value.split()))
