"""Conversations of one form share what was found out about it."""

import datetime
import random

from tuning.transform.chat.conversation import REASONING_KEYS, Conversation
from tuning.transform.chat.masking import Masker
from tuning.transform.chat.stand_ins import Skeleton, take_apart
from tuning.transform.chat.template import ChatTemplate

TEXTS = ["a", "b c", "é", " a", "b\n", "", " ", "<think>a</think>b", "<|im_end|>"]


def conversations(count):
    rng = random.Random(0)
    for _ in range(count):
        roles = ["system"] * rng.randrange(2) + ["user", "assistant"] * rng.randint(1, 2)
        texts = TEXTS[: rng.choice([3, len(TEXTS)])]
        messages = [{"role": role, "content": rng.choice(texts)} for role in roles]
        rng.choice(messages).update(rng.choice([{}, {}, {"train": False}, {"train": True}]))
        yield Conversation(messages, rng.choice([{}, {"enable_thinking": False}]))


def test_conversations_of_one_form_have_one_skeleton():
    skeletons = {}
    for conversation in conversations(2000):
        (form, texts), skeleton = take_apart(conversation), Skeleton.of(conversation)
        assert texts == skeleton.texts
        assert skeletons.setdefault(form, skeleton.conversation) == skeleton.conversation
    assert len(skeletons) < 1000


def test_replies_with_reasoning_share_a_form_only_if_they_share_a_skeleton():
    rng, skeletons = random.Random(0), {}
    for _ in range(2000):
        messages = []
        for _ in range(rng.randint(1, 2)):
            reasoning = dict.fromkeys(REASONING_KEYS, rng.choice(TEXTS)) if rng.random() < 0.7 else {}
            messages += [
                {"role": "user", "content": "a"},
                {"role": "assistant", "content": rng.choice(TEXTS)} | reasoning,
            ]
        (form, texts), skeleton = take_apart(Conversation(messages)), Skeleton.of(Conversation(messages))
        assert texts == skeleton.texts
        assert skeletons.setdefault(form, skeleton.conversation) == skeleton.conversation
    assert len(skeletons) < 1000


def test_what_was_masked_before_changes_nothing(smol):
    template = ChatTemplate(smol.chat_template, {}, datetime.date(2026, 1, 1))
    used = Masker(template)
    for number, conversation in enumerate(conversations(300)):
        train_on = ("assistant", "last_assistant", "all")[number % 3]
        assert used.mask(conversation, train_on) == Masker(template).mask(conversation, train_on)
