"""Render a conversation, and say which of its characters are trained.

The spans are found in a rendering with stand-ins for all texts, and then checked against the real one. No text is ever
searched for, so it doesn't matter what the messages quote.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from tuning.chat.conversation import REASONING_KEYS, Conversation, Message, Span
from tuning.chat.dialect import Dialect
from tuning.chat.outline import Outline
from tuning.chat.stand_ins import Alignment, Skeleton
from tuning.chat.template import ChatTemplate, unsuited
from tuning.spec.dataset import TrainOn

_REMEMBERED = 1024

Value = TypeVar("Value")


@dataclass(slots=True)
class Masked:
    text: str
    spans: list[Span]
    stops: set[str]
    """The tokens at which its trained replies end."""
    unread: set[str]
    """Its `tools` or `documents`, if the template shows nothing of them."""


class Masker:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._dialects: dict[str, Dialect] = {}
        self._outlines: dict[str, Outline] = {}

    def render(self, conversation: Conversation) -> str:
        return self.template.render(self._adapted(conversation))

    def mask(self, conversation: Conversation, train_on: TrainOn) -> list[Masked]:
        """One rendering, or several where the template shows a reply's reasoning only until the next turn."""
        if (
            any("</think>" in reply["content"] for reply in conversation.messages)
            and self._dialect(conversation).doubles_thinking
        ):
            conversation = conversation.with_messages(list(map(_with_reasoning_apart, conversation.messages)))
        return list(self._renderings(conversation, conversation.trained(train_on), train_on == "all"))[::-1]

    def _renderings(self, conversation: Conversation, wanted: set[int], with_frame: bool) -> Iterator[Masked]:
        """The whole conversation first. A reply that it doesn't show whole waits for one that ends with that reply."""
        while wanted:
            skeleton = Skeleton.of(conversation)
            outline = self._outline(skeleton)
            waiting = wanted & outline.dropped.keys()
            if (last := len(conversation.messages) - 1) in waiting:
                raise unsuited(f"drops the {outline.dropped[last]} of message {last + 1}")
            if wanted - waiting:
                yield self._masked(conversation, skeleton, outline, wanted - waiting, with_frame)
            wanted, with_frame = waiting, False
            conversation = conversation.with_messages(conversation.messages[: max(waiting, default=0) + 1])

    def _masked(
        self, conversation: Conversation, skeleton: Skeleton, outline: Outline, trained: set[int], with_frame: bool
    ) -> Masked:
        text = self.render(conversation)
        real = Alignment(skeleton, outline.rendering, outline.marks, text)
        if with_frame:
            others = [span for index, spans in outline.spans.items() if index not in trained for span in spans]
            spans = _all_but(others, len(outline.rendering + outline.added))
        else:
            spans = [span for index in sorted(trained) for span in outline.spans[index]]
        stops = {outline.stops[index] for index in trained & outline.stops.keys()}
        return Masked(text + outline.added, [(real[start], real[end]) for start, end in spans], stops, outline.unread)

    def _outline(self, skeleton: Skeleton) -> Outline:
        conversation = skeleton.conversation
        return _remembered(
            self._outlines,
            [conversation.messages, conversation.variables],
            lambda: Outline(self._adapted(conversation), skeleton.slots, self._dialect(conversation)),
        )

    def _dialect(self, conversation: Conversation) -> Dialect:
        return _remembered(
            self._dialects, conversation.variables, lambda: Dialect(self.template, conversation.variables)
        )

    def _adapted(self, conversation: Conversation) -> Conversation:
        """With its tool calls as the template wants them."""
        messages = conversation.messages
        if not any("tool_calls" in message for message in messages):
            return conversation
        return conversation.with_messages(list(map(self._dialect(conversation).call_form, messages)))


def _with_reasoning_apart(message: Message) -> Message:
    inline = re.fullmatch(r"\s*<think>(.*?)</think>(.*)", message["content"], re.DOTALL)
    if not inline or message["role"] != "assistant" or REASONING_KEYS[0] in message:
        return message
    reasoning = dict.fromkeys(REASONING_KEYS, inline[1].strip()) if inline[1].strip() else {}
    return {**message, **reasoning, "content": inline[2].lstrip()}


def _remembered(memory: dict[str, Value], key: Any, make: Callable[[], Value]) -> Value:
    name = repr(key)
    if name not in memory:
        if len(memory) >= _REMEMBERED:
            memory.clear()
        memory[name] = make()
    return memory[name]


def _all_but(spans: list[Span], length: int) -> list[Span]:
    edges = [0, *(edge for span in sorted(spans) for edge in span), length]
    return [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]
