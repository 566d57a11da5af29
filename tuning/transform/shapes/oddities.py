"""Count what a conversation holds that is probably a mistake. `catalog/checks.py` warns of each."""

from tuning.spec.column_names import has_name
from tuning.transform.chat.conversation import Conversation
from tuning.transform.counts import Counts
from tuning.transform.recipe import Recipe
from tuning.transform.shapes.ignored import is_empty_reply


def count_oddities(conversation: Conversation, recipe: Recipe, counts: Counts) -> None:
    """Count control tokens in messages, calls of unlisted tools, and empty replies. All are trained as they stand."""
    counts.chats += 1
    has_calls = has_empty_reply = False
    replies = 0
    for message in conversation.messages:
        # Only messages are searched. Text that no template renders may well be meant to hold control tokens.
        if typed := recipe.encoder.control_tokens.search(message["content"]):
            counts.typed.add(typed[0])
            counts.typed_controls += 1
        has_calls = has_calls or "tool_calls" in message
        has_empty_reply = has_empty_reply or is_empty_reply(message)
        replies += message["role"] == "assistant"
    counts.multi_turn_chats += replies > 1
    if has_calls and not _shows_tools(conversation):
        counts.chats_without_tools += 1
    if has_empty_reply:
        for index in conversation.trained(recipe.train_on):
            message = conversation.messages[index]
            # The template may show a key of its own, such as Olmo's `function_calls`.
            is_shown = any(counts.keys_shown.get(f"assistant {key}") for key in message)
            counts.empty_replies += is_empty_reply(message) and not is_shown


def _shows_tools(conversation: Conversation) -> bool:
    """Whether each function that is called is named in the tools, or else in a prompt that may define it."""
    tools = conversation.variables.get("tools") or []
    functions = [tool.get("function", tool) for tool in tools if isinstance(tool, dict)]
    listed = [function.get("name") for function in functions if isinstance(function, dict)]
    definitions: list[object] = [tools, conversation.variables.get("builtin_tools")]
    for message in conversation.messages:
        for call in message.get("tool_calls", ()):
            name = call["function"]["name"]
            if name not in listed and not has_name(str(definitions), name):
                return False
        # Tools may be defined in a system prompt, under a further key of a message, or as JSON in a request.
        may_define = message["role"] in ("system", "developer") or len(message) > 2 or "{" in message["content"]
        if may_define and message["role"] != "assistant":
            definitions.append(message)
    return True
