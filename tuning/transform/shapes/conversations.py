"""Put a row's conversation together, and have it rendered."""

from typing import Any

from tuning.errors import TuningError, located
from tuning.spec.message_names import PLAIN_TEXT, ROLE_OF_SPEAKER
from tuning.transform.chat.conversation import IMAGE, REASONING_KEYS, UNTRAINED_PARTS, Conversation, Message
from tuning.transform.counts import Counts
from tuning.transform.document import Document, PromptAndCompletion
from tuning.transform.recipe import Recipe
from tuning.transform.rows import PlacedRow
from tuning.transform.shapes.ignored import note_ignored_keys
from tuning.transform.shapes.images import place_in_messages
from tuning.transform.shapes.long_chats import mask_within_reach
from tuning.transform.shapes.messages import MessageReader
from tuning.transform.shapes.oddities import count_oddities
from tuning.transform.shapes.recognising import speaker_of
from tuning.transform.shapes.tools import read_tools
from tuning.transform.values import as_flag, read_list, read_object, structure_in

# How an instruction is laid out for a tokenizer that has no chat template.
_PLAIN_HEADINGS = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}


def conversation_in(row: PlacedRow, recipe: Recipe, counts: Counts) -> Conversation:
    """The conversation of a row whose shape is `chat`."""
    reader = MessageReader(recipe.encoder.template_reads)
    return conversation_of(row, messages_in(row, "messages", reader), reader, recipe, counts)


def messages_in(row: PlacedRow, role: str, reader: MessageReader) -> list[Message]:
    """The messages in the column that plays this role, in the form that templates take."""
    value = row.value(role)
    with located(f"column {row.roles[role]!r}"):
        return reader.read(value)


def conversation_of(
    row: PlacedRow, messages: list[Message], reader: MessageReader, recipe: Recipe, counts: Counts
) -> Conversation:
    """These messages, with the row's system prompt, tools and images. The row's own win over the dataset's.

    `reader` is the one that read the messages, and has what stood beside them.
    """
    system = _system_prompt_in(row, reader) or recipe.system_prompt
    needs_no_system = bool(messages) and messages[0]["role"] in ("system", "developer", PLAIN_TEXT)
    if system and not needs_no_system:
        messages = [{"role": "system", "content": system}, *messages]
    if row.has("masked_speakers"):
        messages = _with_speakers_masked(messages, roles_named_in(row.value("masked_speakers")))

    messages, images = place_in_messages(messages, row, recipe)
    conversation = Conversation(messages, _variables(row, reader, recipe), images)
    counts.reordered_replies += reader.reordered_replies
    note_ignored_keys(conversation, reader.left_over, recipe, counts)
    return conversation


def roles_named_in(value: object) -> set[str]:
    """The roles in a text such as "User,System". There are none if it names anything else."""
    if not isinstance(value, str):
        return set()
    speakers = [speaker_of(name) for name in value.split(",")]
    if not all(speaker in ROLE_OF_SPEAKER for speaker in speakers):
        return set()
    return {ROLE_OF_SPEAKER[speaker] for speaker in speakers}


def _with_speakers_masked(messages: list[Message], masked: set[str]) -> list[Message]:
    """NeMo names the speakers that aren't trained. It trains the others, except in the turn that opens the chat."""
    turns = [index for index, message in enumerate(messages) if message["role"] in ("user", "assistant")]
    result = list(messages)
    for index in turns:
        role = messages[index]["role"]
        if role == "assistant" and role in masked:
            result[index] = {"train": False, **messages[index]}
        elif role == "user" and role not in masked and index != turns[0]:
            result[index] = {"train": True, **messages[index]}
    return result


def _system_prompt_in(row: PlacedRow, reader: MessageReader) -> str | None:
    if not row.has("system"):
        return None
    value = row.value("system")
    if _is_parts(parts := structure_in(value)):  # A table holds them as text.
        value = parts
    if not isinstance(value, list | dict):
        return row.text("system")
    with located(f"column {row.roles['system']!r}"):
        return reader.read_system_prompt(value)


def _is_parts(value: object) -> bool:
    """Whether a value is a list of parts with text, or Gemini's object around one."""
    parts = value.get("parts") if isinstance(value, dict) else value
    return isinstance(parts, list) and all(isinstance(part, dict) and "text" in part for part in parts)


def _variables(row: PlacedRow, reader: MessageReader, recipe: Recipe) -> dict[str, Any]:
    variables = dict(recipe.chat_template_kwargs)
    if len(row.roles) == 1 and not reader.tools:  # Most rows have only their messages.
        return variables
    if row.has("chat_template_kwargs"):
        variables |= read_object(row.value("chat_template_kwargs"), "`chat_template_kwargs` as an object")
    if row.has("enable_thinking"):
        variables["enable_thinking"] = as_flag(row.value("enable_thinking"))
    if tools := _tools_of(row, reader):
        variables["tools"] = tools
    if row.has("documents") and (documents := read_list(row.value("documents"), "documents")):
        variables["documents"] = documents
    return variables


def _tools_of(row: PlacedRow, reader: MessageReader) -> list[dict[str, Any]]:
    """The tools from every place that may have them. A row may repeat them in a second place."""
    tool_lists = [read_tools(row.value(role)) for role in ("tools", "functions", "metadata") if role in row.roles]
    tools: list[dict[str, Any]] = []
    for tool_list in filter(None, [*tool_lists, reader.tools]):
        tools = tools + [tool for tool in tool_list if tool not in tools]
    return tools


def render(conversation: Conversation, recipe: Recipe, counts: Counts) -> list[Document]:
    """The documents that the chat template makes of a conversation. Texts for pretraining stay as they are."""
    if conversation.messages and conversation.messages[-1]["role"] == PLAIN_TEXT:
        texts = [message["content"] for message in conversation.messages if message.get("train", True)]
        return [Document(text, made_of=text) for text in texts]
    encoder = recipe.encoder
    with located(encoder.template_name):
        documents = mask_within_reach(conversation, encoder.masker(conversation), recipe, counts)
    for document in documents:
        # At inference a processor adds a BOS to a rendered chat, and a tokenizer doesn't.
        document.add_bos = encoder.expander is not None
        document.made_of = document.conversation = conversation
        counts.unread.update(document.unread)
    count_oddities(conversation, recipe, counts)
    return documents


def render_without_template(conversation: Conversation, recipe: Recipe, counts: Counts) -> Document:
    """The conversation under plain headings, with an EOS after each reply."""
    eos = recipe.encoder.eos_token
    counts.unread.update(conversation.variables)
    count_oddities(conversation, recipe, counts)
    trained = conversation.trained(recipe.train_on)

    text, spans, turn_ends = "", [], []
    for index, message in enumerate(conversation.messages):
        if text:
            text += "\n\n"
        if message["role"] not in _PLAIN_HEADINGS or message.keys() & {"tool_calls", UNTRAINED_PARTS, *REASONING_KEYS}:
            raise TuningError(f"message {index + 1} needs a chat template. Give one as `chat_template_path`.")
        text += _PLAIN_HEADINGS[message["role"]]
        start = len(text)
        text += message["content"]
        if conversation.images:
            text = text.replace(IMAGE, recipe.encoder.required_expander().token)
        if message["role"] == "assistant" and not text.endswith(eos):
            text += eos
        if index in trained:
            spans.append((start, len(text)))
        if message["role"] == "assistant":
            turn_ends.append((start, len(text)))
    trained_spans = None if recipe.train_on == "all" else spans
    document = Document(
        text, trained_spans, turn_ends=turn_ends, image_sources=conversation.images, conversation=conversation
    )
    if spans and spans[-1][1] == len(text) and (trained_spans is None or len(spans) == 1):
        start, _ = spans[-1]
        document.made_of = PromptAndCompletion(text[:start], text[start:].removesuffix(eos) or eos)
    return document
