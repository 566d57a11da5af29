"""A chat template, rendered as transformers renders it, but on a day of our choosing."""

import datetime
from dataclasses import dataclass
from typing import Any

from tuning.chat.conversation import Conversation
from tuning.errors import TuningError, described


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: dict[str, str]
    date: datetime.date

    def __post_init__(self) -> None:
        try:
            _compiled(self.source)
        except Exception as error:
            raise TuningError(f"the chat template is not valid Jinja: {described(error)}") from error

    def render(self, conversation: Conversation, *, add_generation_prompt: bool = False) -> str:
        return self.render_with(
            messages=conversation.messages,
            tools=conversation.tools,
            documents=conversation.documents,
            add_generation_prompt=add_generation_prompt,
        )

    def render_with(self, **variables: Any) -> str:
        try:
            return str(_compiled(self.source).render(self.special_tokens, strftime_now=self.date.strftime, **variables))
        except Exception as error:
            raise TuningError(f"the chat template refuses the conversation: {described(error)}") from error


def _compiled(source: str) -> Any:
    # Private, but `apply_chat_template` gives no way to replace the clock. It keeps what it has compiled.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(source)
