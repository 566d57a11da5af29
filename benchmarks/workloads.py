"""The five kinds of data and tokenizer on which preparing is measured."""

import importlib.util
import itertools
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.corpus import Row, read_chats, with_reasoning, with_tools

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.3-2b-instruct"

_CHAT_TOKENS = ["<|im_start|>", "<|im_end|>"]
_QWEN_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
# This is Llama 2's.
_SENTENCEPIECE_VOCABULARY = 32_000
_CHATS_TO_LEARN_FROM = 10_000


@dataclass(frozen=True)
class Workload:
    """A tokenizer and a chat template, and the form that the chats are put in for them."""

    make_tokenizer: Callable[[str, Path], Any]
    """It is given the name of the usual model, and the chats."""
    length: int = 2048
    rewrite: Callable[[Row, random.Random], Row] | None = None


def _usual(model: str, chats: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


def _granite(model: str, chats: Path) -> Any:
    """TRL can't mask replies with Granite's own template."""
    return _with_template_of_smol(_usual(GRANITE, chats), chats)


def _sentencepiece(model: str, chats: Path) -> Any:
    """A tokenizer in Llama 2's form, which never splits a text into words, with merges learned from the chats."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers
    from transformers import LlamaTokenizer

    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Digits(True)])
    first_tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(
        vocab_size=_SENTENCEPIECE_VOCABULARY, special_tokens=first_tokens, max_token_length=16, show_progress=False
    )
    sample = itertools.islice(read_chats(chats), _CHATS_TO_LEARN_FROM)
    texts = (message["content"] for chat in sample for message in chat["messages"])
    # As in Llama 2, a line break is no piece of the vocabulary, and falls back to its byte.
    learner.train_from_iterator((line for text in texts for line in text.splitlines()), trainer)
    learned = json.loads(learner.to_str())["model"]
    return _with_template_of_smol(LlamaTokenizer(learned["vocab"], list(map(tuple, learned["merges"]))), chats)


def _with_template_of_smol(tokenizer: Any, chats: Path) -> Any:
    tokenizer.add_tokens(_CHAT_TOKENS, special_tokens=True)
    tokenizer.chat_template = _usual(SMOL, chats).chat_template
    return tokenizer


def _with_template_of_qwen(model: str, chats: Path) -> Any:
    """SmolLM2's tokenizer with Qwen3's template, which has reasoning and tools, as TRL ships it."""
    tokenizer = _usual(SMOL, chats)
    tokenizer.add_tokens(_QWEN_TAGS)
    trl = Path(importlib.util.find_spec("trl").origin).parent
    tokenizer.chat_template = (trl / "chat_templates" / "qwen3.jinja").read_text()
    return tokenizer


WORKLOADS = {
    "chats": Workload(_usual),
    "granite": Workload(_granite),
    "sentencepiece": Workload(_sentencepiece),
    "reasoning": Workload(_with_template_of_qwen, 8192, with_reasoning),
    "agents": Workload(_with_template_of_qwen, 8192, with_tools),
}
