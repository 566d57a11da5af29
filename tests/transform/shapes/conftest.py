import itertools
from typing import NamedTuple

import pytest

from tests.plain_reading import byte_tokenizer
from tests.support import write, write_jsonl

# It shows all that a conversation can hold, and the `name` of a user.
TEMPLATE = (
    "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{% if m.role == 'user' and m.name %}{{ m.name }}: {% endif %}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


class Seen(NamedTuple):
    examples: list
    """The text of each example, with what is trained between « and »."""
    warnings: list
    entry: dict
    """The dataset's entry in the report."""


@pytest.fixture(scope="session")
def by_bytes():
    return byte_tokenizer(TEMPLATE)


@pytest.fixture
def see(processor, by_bytes):
    """Prepares rows, or the text of a file, with a token for each byte. Keywords are the dataset's keys."""

    def decoded(run):
        return b"".join(b"<eos>" if id_ == 256 else bytes([id_]) for id_, _ in run).decode(errors="replace")

    def marked(example):
        runs = itertools.groupby(zip(example["input_ids"], example["labels"], strict=True), lambda pair: pair[1] >= 0)
        return "".join(f"«{decoded(run)}»" if is_trained else decoded(run) for is_trained, run in runs)

    def run(rows, settings=None, name="rows.jsonl", **keys):
        path = write(name, rows) if isinstance(rows, str) else write_jsonl(name, rows)
        data = processor({"data_paths": [path], **keys}, tokenizer=by_bytes, shuffle=False, **(settings or {}))
        examples, report = list(map(marked, data.dataset("train"))), data.report()
        return Seen(examples, [warning["message"] for warning in report["warnings"]], report["datasets"]["rows"])

    return run
