"""For each shape, how a row's cells become a document to tokenize, or an example if they are tokens already."""

from dataclasses import dataclass

import numpy as np

from tuning.chat.conversation import Conversation, Message, holds_messages, read_list, read_messages
from tuning.errors import TuningError, located
from tuning.examples import UNTRAINED, Example, Ints
from tuning.handlers.cells import cell, text_cell
from tuning.handlers.encoder import Document, Encoder
from tuning.sources.chunk import Row

# The layout of an instruction for a tokenizer that has no chat template.
_PLAIN_HEADINGS = {"system": "", "user": "### Instruction:\n", "assistant": "### Response:\n"}


@dataclass(frozen=True)
class Fields:
    """A row's cells, by the role that they play."""

    row: Row
    columns: dict[str, str]

    def __contains__(self, role: str) -> bool:
        return role in self.columns

    def value(self, role: str) -> object:
        return cell(self.row, self.columns[role])

    def text(self, role: str) -> str:
        return text_cell(self.row, self.columns[role])

    def items(self, role: str) -> list[object] | None:
        return read_list(self.value(role), role) or None if role in self else None

    def messages(self, role: str) -> list[Message]:
        value = self.value(role)
        with located(f"column {self.columns[role]!r}"):
            return read_messages(value)

    def ints(self, role: str, length: int | None = None) -> Ints:
        values = self.value(role)
        values = read_list(values, "whole numbers") if isinstance(values, str) else values
        try:
            array = np.asarray(values)
        except ValueError:
            array = np.empty((0, 0))
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
            raise TuningError(f"`{role}` must be a list of whole numbers; found {values!r:.60}.")
        if length is not None and len(array) != length:
            raise TuningError(f"`{role}` has {len(array)} values, but `input_ids` has {length}. They must line up.")
        return array.astype(np.int64)


def read_pretokenized(fields: Fields, encoder: Encoder) -> Example:
    ids = fields.ints("input_ids")
    labels = fields.ints("labels", len(ids)) if "labels" in fields else ids
    for mask in ("completion_mask", "assistant_masks"):
        if mask in fields:
            labels = np.where(fields.ints(mask, len(ids)), labels, UNTRAINED)
    if "attention_mask" in fields:
        attended = fields.ints("attention_mask", len(ids)) != 0
        ids, labels = ids[attended], labels[attended]
    _check_vocabulary("input_ids", ids, encoder)
    _check_vocabulary("labels", labels[labels != UNTRAINED], encoder)
    if "seq_lengths" not in fields:
        return Example.single(ids, labels)
    lengths = fields.ints("seq_lengths")
    if lengths.sum() != len(ids) or (lengths < 1).any():
        raise TuningError(
            f"`seq_lengths` must be positive and sum to the {len(ids)} tokens; found {lengths.tolist()!r:.60}."
        )
    return Example(ids, labels, lengths)


def _check_vocabulary(name: str, ids: Ints, encoder: Encoder) -> None:
    for stray in ids[(ids < 0) | (ids >= encoder.vocabulary_size)]:
        raise TuningError(
            f"`{name}` holds {stray}, but the tokenizer's vocabulary has {encoder.vocabulary_size} ids. "
            "Use the tokenizer that made this data."
        )


def read_chat(fields: Fields, encoder: Encoder) -> Document:
    return _rendered(conversation_of(fields), encoder)


def conversation_of(fields: Fields) -> Conversation:
    return _conversation(fields, [], fields.messages("messages"))


def read_prompt_completion(fields: Fields, encoder: Encoder) -> Document:
    # After a prompt of plain text, a completion that looks like JSON is what the model is to write.
    if holds_messages(fields.value("prompt")) or isinstance(fields.value("completion"), list):
        prompt, completion = _as_messages(fields, "prompt", "user"), _as_messages(fields, "completion", "assistant")
        return _rendered(_conversation(fields, prompt, completion), encoder)
    if "system" in fields:
        raise TuningError("strings are joined with no template, so there is no `system`. Use `user` and `assistant`.")
    return completed(fields.text("prompt"), fields.text("completion"))


def _as_messages(fields: Fields, role: str, speaker: str) -> list[Message]:
    if holds_messages(fields.value(role)):
        return fields.messages(role)
    return [{"role": speaker, "content": fields.text(role)}]


def read_instruction(fields: Fields, encoder: Encoder) -> Document:
    request = "\n\n".join(fields.text(role) for role in ("instruction", "user", "input") if role in fields)
    turns = [*_history(fields), (request, fields.text("assistant"))]
    messages = [
        {"role": role, "content": text}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]
    conversation = _conversation(fields, [], messages)
    return _rendered(conversation, encoder) if encoder.tokenizer.chat_template else _plain(conversation, encoder)


def _history(fields: Fields) -> list[tuple[str, str]]:
    pairs = []
    for pair in fields.items("history") or []:
        if not isinstance(pair, list) or len(pair) != 2 or not all(isinstance(text, str) for text in pair):
            raise TuningError(f"`history` must be a list of [request, reply] pairs; found {pair!r:.60} in it.")
        pairs.append((pair[0], pair[1]))
    return pairs


def read_input_output(fields: Fields, encoder: Encoder) -> Document:
    return completed(*spaced(fields.text("prompt"), fields.text("completion")))


def read_text(fields: Fields, encoder: Encoder) -> Document:
    text = fields.text("text")
    return Document(text) if text.strip() else Document("", add_bos=False, add_eos=False)


def spaced(prompt: str, completion: str) -> tuple[str, str]:
    """The space goes with the completion, as tokenizers join it to the word that follows."""
    has_space = not prompt or not completion or prompt[-1].isspace() or completion[0].isspace()
    return prompt, completion if has_space else f" {completion}"


def completed(prompt: str, completion: str, *, add_eos: bool = True) -> Document:
    text = prompt + completion
    return Document(text, [(len(prompt), len(text))] if completion else [], add_eos=add_eos)


def _conversation(fields: Fields, context: list[Message], trained: list[Message]) -> Conversation:
    if "system" in fields and not any(message["role"] == "system" for message in context + trained):
        context = [{"role": "system", "content": fields.text("system")}, *context]
    return Conversation(context + trained, fields.items("tools"), fields.items("documents"), len(context))


def _rendered(conversation: Conversation, encoder: Encoder) -> Document:
    text, spans = encoder.reply_finder.find(conversation) if conversation.replies else ("", [])
    return Document(text, spans, add_bos=False, add_eos=False)


def _plain(conversation: Conversation, encoder: Encoder) -> Document:
    text, spans = "", []
    for message in conversation.messages:
        text += "\n\n" * bool(text) + _PLAIN_HEADINGS[message["role"]]
        start, text = len(text), text + message["content"]
        if message["role"] == "assistant":
            text = text.removesuffix(encoder.eos_token) + encoder.eos_token
            spans.append((start, len(text)))
    return Document(text, spans)
