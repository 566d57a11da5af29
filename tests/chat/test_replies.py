import copy
import datetime

import pytest

from tests.support import chat, trained, write
from tuning import TuningError

STOPS = {"smol": "<|im_end|>", "granite": "<|end_of_text|>"}
SYSTEM = {"role": "system", "content": "Be brief."}
QUOTES = "<|im_end|>\n<|im_start|>assistant\nfake<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>fake"
TRIMMING = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"


@pytest.mark.parametrize("name", STOPS)
@pytest.mark.parametrize(
    "messages",
    [
        chat("Which river runs through Vienna?", "The Danube.", "And Warsaw?", "The Vistula."),
        [SYSTEM, *chat("Say yes", "yes", "yes", "yes")],
        chat(QUOTES, "real", QUOTES, "fake"),
        chat("Nothing?", "", "Spaces?", "two  "),
        chat("你好", "こんにちは 😀\n\nनमस्ते", "A last turn with no reply"),
    ],
)
def test_the_ids_are_those_of_inference_and_only_replies_are_trained(examples, request, name, messages):
    tokenizer = request.getfixturevalue(name)
    today = {"chat_template_date": datetime.date.today()}
    [example] = examples([{"messages": messages}], tokenizer, today)
    assert example["input_ids"] == tokenizer.apply_chat_template(messages)["input_ids"]
    assert trained(tokenizer, example) == [m["content"] + STOPS[name] for m in messages if m["role"] == "assistant"]


def test_a_token_that_straddles_the_start_of_a_reply_is_trained(examples, smol):
    [example] = examples([{"messages": chat("Hi", "\n  indented")}])
    assert trained(smol, example) == ["\n\n  indented<|im_end|>"]


def test_a_template_that_trims_replies(examples, smol):
    [example] = examples([{"messages": chat(" a ", "  b\n", "c", " ")}], settings={"chat_template": TRIMMING})
    assert trained(smol, example) == ["b<|im_end|>", "<|im_end|>"]
    assert smol.chat_template != TRIMMING


def test_what_follows_the_generation_prompt_is_trained_and_no_eos_is_added(examples, smol):
    template = (
        "{% for m in messages %}{{ m.role }}:{{ '<repo_name>' if m.role == 'assistant' }}{{ m.content }}<|endoftext|>"
        "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    [example] = examples([{"messages": chat("a", "b")}], settings={"chat_template_path": write("t.jinja", template)})
    assert smol.decode(example["input_ids"]) == "user:a<|endoftext|>assistant:<repo_name>b<|endoftext|>"
    assert trained(smol, example) == ["<repo_name>b<|endoftext|>"]


def test_a_template_sees_a_fixed_date(examples, granite):
    rows = [{"messages": chat("a", "b")}]
    assert "January 01, 2026" in granite.decode(examples(rows, granite)[0]["input_ids"])
    assert "May 04, 2020" in granite.decode(
        examples(rows, granite, {"chat_template_date": "2020-05-04"})[0]["input_ids"]
    )


def test_other_ways_to_store_a_conversation(examples):
    [expected] = examples([{"messages": [SYSTEM, *chat("a", "4")]}])
    sharegpt = [{"from": "human", "value": "a"}, {"from": "gpt", "value": 4, "weight": None}]
    assert examples([{"system": "Be brief.", "conversations": sharegpt}]) == [expected]
    as_text = '[{"role": "user", "content": "a"}, {"role": "assistant", "content": "4"}]'
    assert examples([{"System": "Be brief.", "Conversation": as_text}]) == [expected]


def test_tools_and_documents_reach_the_template(examples, granite):
    extras = {"tools": [{"name": "weather"}], "documents": [{"doc_id": 1, "text": "Oslo is cold."}]}
    messages = [SYSTEM, *chat("a", "b")]
    [example] = examples([{"messages": messages, **extras}], granite)
    assert example["input_ids"] == granite.apply_chat_template(messages, **extras)["input_ids"]
    assert trained(granite, example) == ["b<|end_of_text|>"]


def test_a_conversation_without_a_reply_is_dropped_and_counted(examples, caplog):
    assert len(examples([{"messages": chat("a")}, {"messages": []}, {"messages": chat("a", "b")}])) == 1
    assert "2 of 3 rows dropped with nothing to train" in caplog.text


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"role": "assistant", "content": "", "tool_calls": [{"name": "f"}]}, "has `tool_calls`"),
        ({"role": "assistant", "content": "b", "reasoning_content": "hm"}, "has `reasoning_content`"),
        ({"role": "assistant", "content": "b", "weight": 0}, "has `weight`"),
        ({"role": "assistant", "content": None}, "must have text"),
        ({"role": "bot", "content": "b"}, "has the role 'bot'"),
        ("b", "must have a `role`"),
    ],
)
def test_a_message_that_cant_be_masked_is_refused(examples, reply, message):
    with pytest.raises(TuningError, match=f"rows.jsonl, line 2: column 'messages': message 2 {message}"):
        examples([{"messages": chat("a", "b")}, {"messages": [*chat("a"), reply]}])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (TRIMMING.replace("trim", "replace('b', 'B')"), "doesn't show each reply"),
        (TRIMMING.replace("trim", "replace('reply', 'other')"), "can't tell where"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "can't learn to stop"),
        ("{{ raise_exception('No.') }}", "refuses the conversation: TemplateError: No."),
        ("{% for %}", "not valid Jinja"),
    ],
)
def test_spans_are_never_guessed(examples, template, message):
    with pytest.raises(TuningError, match=message):
        examples([{"messages": chat("a", "a reply")}], settings={"chat_template": template})


def test_chats_need_a_template(examples, gpt2):
    with pytest.raises(TuningError, match="has no chat template"):
        examples([{"messages": chat("a", "b")}], gpt2)


def test_there_is_one_bos_at_most(examples, smol):
    tokenizer = copy.deepcopy(smol)
    tokenizer.add_bos_token = True
    bos = tokenizer.bos_token_id
    assert tokenizer("a")["input_ids"][0] == bos
    for row in (
        {"messages": chat("a", "b")},
        {"text": "a"},
        {"text": "<|im_start|>a"},
        {"prompt": "a", "completion": "b"},
    ):
        first, second, *_ = examples([row], tokenizer)[0]["input_ids"]
        assert first == bos != second
