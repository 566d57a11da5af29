"""Read the rows of preference data: a better and a worse answer to one prompt, or one answer with a label.

An answer becomes the document that SFT would make of its conversation, with all that precedes the answer untrained.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from tuning.errors import TuningError, Unskippable
from tuning.spec.column_names import VERDICTS
from tuning.transform.cells import folded
from tuning.transform.chat.conversation import Conversation, Message
from tuning.transform.counts import Counts, Reason
from tuning.transform.document import Document
from tuning.transform.examples import CHOSEN, LABEL, MAIN, MARGIN, REJECTED, SIDES, Example, columns_of
from tuning.transform.recipe import Recipe
from tuning.transform.rows import PlacedRow
from tuning.transform.shapes import readers
from tuning.transform.shapes.conversations import conversation_of, messages_in, render, render_without_template
from tuning.transform.shapes.images import column_images
from tuning.transform.shapes.messages import MessageReader
from tuning.transform.shapes.pretokenized import read_pretokenized
from tuning.transform.shapes.recognising import holds_messages, holds_turns
from tuning.transform.shapes.rules import ShapedExample
from tuning.transform.tokens.flat import Tokens
from tuning.transform.values import as_flag


def read_pair(row: PlacedRow, recipe: Recipe, counts: Counts) -> list[ShapedExample]:
    """The row's two answers as one example. There is none if they are equal, or if one has nothing to score."""
    sequences: dict[str, Document | Tokens]
    if row.has(columns_of(CHOSEN).input_ids):
        sequences = {side: read_tokens(row, side, recipe, counts) for side in SIDES}
    elif _is_plain_text(row, SIDES):
        sequences = {**_pair_of_texts(row, recipe, counts)}
    else:
        sequences = {**_pair_of_chats(row, recipe, counts)}
    if len(sequences) < len(SIDES):
        return []
    return [Example(sequences)]


def read_pair_with_margin(row: PlacedRow, recipe: Recipe, counts: Counts) -> list[ShapedExample]:
    """The row's pair, and by how much the chosen answer's reward is to be the higher. By default that is 0."""
    margin = _margin_in(row)
    return [Example(pair.sequences, {MARGIN: margin}) for pair in read_pair(row, recipe, counts)]


def read_pair_as_two(row: PlacedRow, recipe: Recipe, counts: Counts) -> list[ShapedExample]:
    """The chosen answer as a good example, and the rejected one as a bad example."""
    pairs = read_pair(row, recipe, counts)
    return [Example({MAIN: pair.sequences[side]}, {LABEL: side == CHOSEN}) for pair in pairs for side in SIDES]


def read_labelled(row: PlacedRow, recipe: Recipe, counts: Counts) -> list[ShapedExample]:
    """One answer, which is good or bad. It has a column of its own, or else it is a conversation's last reply."""
    values = {LABEL: _label_in(row)}
    if row.has("input_ids"):
        return [Example({MAIN: read_tokens(row, MAIN, recipe, counts)}, values)]
    if row.has("completion") and _is_plain_text(row, ("completion",)):
        return [Example({MAIN: _after_plain_prompt(row, "completion", recipe, counts)}, values)]

    reader = MessageReader(recipe.encoder.template_reads)
    messages = prompt_in(row, reader)
    if row.has("messages"):
        start = _last_reply(messages)
    else:
        answer = _answer_in(row, "completion" if row.has("completion") else "assistant", reader)
        prompt, answer = readers.without_repeat(messages, answer)
        messages, start = prompt + answer, len(prompt)
    conversation = text_conversation(row, messages, reader, recipe, counts)
    start += len(conversation.messages) - len(messages)  # A system turn may have been put first.
    document = _scored_from(start, conversation, row, recipe, counts)
    return [Example({MAIN: document}, values)] if document else []


def read_tokens(row: PlacedRow, sequence: str, recipe: Recipe, counts: Counts) -> Tokens:
    """One sequence of a row that was tokenized before, as those of an export are."""
    refuse_images(row, [], recipe)
    columns = columns_of(sequence)
    roles = {"input_ids": row.roles[columns.input_ids], "labels": row.roles[columns.labels]}
    [example] = read_pretokenized(replace(row, roles=roles), recipe, counts)
    return example.sequences[MAIN]


def prompt_in(row: PlacedRow, reader: MessageReader) -> list[Message]:
    """The messages that stand before the row's answers. There are none if the answers are whole conversations."""
    if row.has("messages"):
        return messages_in(row, "messages", reader)
    if row.has("prompt"):
        return readers.as_messages(row, "prompt", "user", reader)
    if row.has("instruction") or row.has("user"):
        return readers.request_in(row, reader)
    return []


def text_conversation(
    row: PlacedRow, messages: list[Message], reader: MessageReader, recipe: Recipe, counts: Counts
) -> Conversation:
    """These messages with the row's system prompt and tools. Images are refused."""
    refuse_images(row, messages, recipe)
    return conversation_of(row, messages, reader, recipe, counts)


def refuse_images(row: PlacedRow, messages: list[Message], recipe: Recipe) -> None:
    """Stop at a row that has images, in a column or in these messages."""
    if column_images(row) or any("images" in message for message in messages):
        raise Unskippable(
            f"the row has images, and the examples of the task {recipe.task} hold only text. Only `sft` takes images. "
            "Leave such rows out with a `filter`."
        )


def _is_plain_text(row: PlacedRow, answer_roles: tuple[str, ...]) -> bool:
    """Whether the row has only strings, and no column whose name makes a chat of them."""
    if row.has("messages") or row.has("instruction") or row.has("user"):
        return False
    if row.has("prompt") and holds_messages(row.value("prompt")):
        return False
    return not any(_is_messages(row.value(role)) for role in answer_roles)


def _is_messages(answer: object) -> bool:
    """A text counts only if it surely holds messages, since an answer may well be JSON."""
    if isinstance(answer, str):
        return holds_turns(answer, only_messages=True)
    return holds_messages(answer)


def _answer_in(row: PlacedRow, role: str, reader: MessageReader) -> list[Message]:
    if _is_messages(row.value(role)):
        return messages_in(row, role, reader)
    return [{"role": "assistant", "content": readers.text_or_json(row, role)}]


def _after_plain_prompt(row: PlacedRow, role: str, recipe: Recipe, counts: Counts) -> Document:
    refuse_images(row, [], recipe)
    return readers.join_plain_strings(row, role, recipe, counts)


def _pair_of_texts(row: PlacedRow, recipe: Recipe, counts: Counts) -> dict[str, Document]:
    """Two strings after a prompt. With no prompt, the start that they share is taken for it."""
    if row.has("prompt"):
        documents = {side: _after_plain_prompt(row, side, recipe, counts) for side in SIDES}
    else:
        refuse_images(row, [], recipe)
        readers.refuse_system_for_strings(row, recipe, counts)
        texts = {side: row.text(side) for side in SIDES}
        # A tokenizer joins a space to the word after it.
        prompt = texts[CHOSEN][: shared_length(texts[CHOSEN], texts[REJECTED])].removesuffix(" ")
        documents = {side: readers.joined(prompt, text[len(prompt) :], recipe) for side, text in texts.items()}
    if documents[CHOSEN].text == documents[REJECTED].text:
        row.dropped_for = Reason.EQUAL_ANSWERS
        return {}
    return documents


def _pair_of_chats(row: PlacedRow, recipe: Recipe, counts: Counts) -> dict[str, Document]:
    """Each answer's document, scored from the message at which the two conversations part."""
    reader = MessageReader(recipe.encoder.template_reads)
    prompt = prompt_in(row, reader)
    answers = {side: _answer_in(row, side, reader) for side in SIDES}
    if prompt in answers.values():  # Some datasets repeat the whole chosen conversation as `messages`.
        prompt = []
    chats = {side: text_conversation(row, _after(prompt, answers[side]), reader, recipe, counts) for side in SIDES}

    chosen, rejected = (list(map(_without_mask, chats[side].messages)) for side in SIDES)
    if chosen == rejected:
        row.dropped_for = Reason.EQUAL_ANSWERS
        return {}
    start = shared_length(chosen, rejected)
    if any(message["role"] != "assistant" for message in chosen[start : start + 1] + rejected[start : start + 1]):
        counts.pairs_with_two_prompts += 1
    documents = {side: _scored_from(start, chats[side], row, recipe, counts) for side in SIDES}
    return {side: document for side, document in documents.items() if document}


def _after(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """The whole conversation of an answer, which may have begun with its prompt already."""
    prompt, answer = readers.without_repeat(prompt, answer)
    if prompt and answer and prompt[-1]["role"] == "user" and answer[0]["role"] in ("system", "user"):
        raise TuningError(
            "an answer is a whole conversation, but the row's prompt isn't in it. Fix the row or, if the answers are "
            "right, remove the prompt's column with the handler `remove_columns`."
        )
    return prompt + answer


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The number of messages, or characters, at the start of two conversations or texts that both have."""
    for index, (first, second) in enumerate(zip(one, other, strict=False)):
        if first != second:
            return index
    return min(len(one), len(other))


def _without_mask(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "train"}


def _last_reply(messages: list[Message]) -> int:
    """The index of the last reply, or the end of a conversation that has none."""
    return max(Conversation(messages).replies, default=len(messages))


def _scored_from(start: int, chat: Conversation, row: PlacedRow, recipe: Recipe, counts: Counts) -> Document | None:
    """The one document of a conversation whose answer begins at message `start`, or None if it scores nothing."""
    untrained = [{**message, "train": False} for message in chat.messages[:start]]
    chat = chat.with_messages(untrained + chat.messages[start:])
    if not recipe.encoder.chat_template and (row.has("instruction") or row.has("user")):
        return render_without_template(chat, recipe, counts)
    documents = render(chat, recipe, counts)
    if len(documents) > 1:
        raise TuningError(
            "the chat template hides a part of a reply, such as its reasoning, once another turn follows it. So no "
            "one sequence can score all the replies of this answer. Use a template that keeps them whole, or score "
            "only the last with `train_on: last_assistant`."
        )
    return documents[0] if documents else None


def _label_in(row: PlacedRow) -> bool:
    value = row.value(LABEL)
    label = VERDICTS.get(folded(value), as_flag(value))
    if label is None:
        raise TuningError(
            f"the column {row.roles[LABEL]!r} must say whether the answer is good, as true or false; "
            f"found {value!r:.60}."
        )
    return label


def _margin_in(row: PlacedRow) -> float:
    if not row.has(MARGIN):
        return 0.0
    value = row.value(MARGIN)
    try:
        margin = float(str(value))
    except ValueError:
        margin = math.nan
    if not math.isfinite(margin):
        raise TuningError(f"the column {row.roles[MARGIN]!r} must hold a number; found {value!r:.60}.")
    return margin
