"""Some services number their calls anew in each turn, and some templates look a result's name up by that id."""

import pytest

from tests.plain_reading import byte_tokenizer
from tests.support import chat, stock_templates


def exchange(name, call_id, weight):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": {"port": "Brest"}}}
    return [
        *chat(f"The {name}?"),
        {"role": "assistant", "content": "", "tool_calls": [call], "weight": weight},
        {"role": "tool", "tool_call_id": call_id, "content": "6"},
        {"role": "assistant", "content": f"The {name} is at six."},
    ]


@pytest.mark.parametrize("template", ["muse_spark", "muse_glimmer", "qwen3"])
def test_an_id_that_comes_again_gives_the_examples_of_a_new_one(examples, template):
    tokenizer = byte_tokenizer(stock_templates()[template])
    reused, distinct = (
        examples([{"messages": exchange("tide", "c", 1) + exchange("wind", second, 0)}], tokenizer) for second in "cd"
    )
    assert reused == distinct
