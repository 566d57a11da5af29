"""Find the replies in a rendered conversation.

The conversation is rendered a second time with a stand-in for each reply. What lies between the stand-ins is the
template's own frame, and laying that frame over the real text shows where the replies are. No reply is ever searched
for, so it doesn't matter what the messages quote.
"""

import re
from dataclasses import dataclass, replace
from typing import Self

from tuning.chat.conversation import Conversation
from tuning.chat.template import ChatTemplate
from tuning.errors import TuningError

Span = tuple[int, int]

_STAND_IN = "x7f3a9c1e5b{}x"
_ANY_STAND_IN = re.compile(_STAND_IN.format(r"(\d+)"))
_REMEDY = "Supply another with `chat_template` or `chat_template_path`."


@dataclass(frozen=True)
class ReplyFinder:
    template: ChatTemplate
    opening: str
    """What the template puts between the generation prompt and a reply, and so the model must write."""
    closing: str
    """What ends a reply, such as `<|im_end|>`."""

    @classmethod
    def of(cls, template: ChatTemplate) -> Self:
        question, reply = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": ""}
        prompt = template.render(Conversation([question]), add_generation_prompt=True)
        before, after = _frame(template, Conversation([question, reply]))
        if not after.strip():
            raise TuningError(f"the chat template ends a reply with nothing, so a model can't learn to stop. {_REMEDY}")
        # A template with no generation prompt doesn't say where its header ends, so only the reply is sure.
        prompts = before.startswith(prompt) and prompt != template.render(Conversation([question]))
        return cls(template, before.removeprefix(prompt) if prompts else "", after.rstrip())

    def find(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The rendered conversation, and the spans to train: each reply with its opening and closing."""
        text = self.template.render(conversation)
        before, *frame = _frame(self.template, conversation)
        spans, start = [], len(before)
        for index, after in zip(conversation.replies, frame, strict=True):
            end = _reply_end(text, start, conversation.messages[index]["content"], after)
            if end is None or not text.startswith(before, start - len(before)) or not after.startswith(self.closing):
                raise TuningError(f"can't tell where the chat template starts and ends message {index + 1}. {_REMEDY}")
            spans.append((start - len(self.opening) * before.endswith(self.opening), end + len(self.closing)))
            before, start = after, end + len(after)
        return text, spans


def _frame(template: ChatTemplate, conversation: Conversation) -> list[str]:
    """The text before, between and after the replies."""
    messages = list(conversation.messages)
    for index in conversation.replies:
        messages[index] = {**messages[index], "content": _STAND_IN.format(index)}
    pieces = _ANY_STAND_IN.split(template.render(replace(conversation, messages=messages)))
    if pieces[1::2] != [str(index) for index in conversation.replies]:
        raise TuningError(f"the chat template doesn't show each reply exactly once. {_REMEDY}")
    return pieces[::2]


def _reply_end(text: str, start: int, content: str, after: str) -> int | None:
    """Where a reply that begins at `start` ends, whether or not the template trims it."""
    forms = (content, content.strip(), content.lstrip(), content.rstrip())
    return next((start + len(form) for form in forms if text.startswith(form + after, start)), None)
