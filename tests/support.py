import importlib.util
import itertools
import json
import subprocess
import sys
from pathlib import Path

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.3-2b-instruct"
GPT2 = "distilbert/distilgpt2"
ROOT = Path(__file__).parent.parent
TUNING = [sys.executable, "-m", "tuning"]


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(path)


def write_jsonl(name, rows):
    return write(name, "".join(json.dumps(row) + "\n" for row in rows))


def numbered(name, count, first=1000):
    """A file of tokenized rows of 2 to 8 tokens, each of which repeats its own number."""
    return write_jsonl(name, [{"input_ids": [n] * (2 + n % 7)} for n in range(first, first + count)])


def numbers(examples):
    """The numbers of such rows, in order, also from inside packs."""
    return [number for example in examples for number, _ in itertools.groupby(example["input_ids"])]


def sums(count):
    return [
        {"question": f"What is {n} + {n * 7}?", "answer": f"It is {n * 8}." + " Yes." * (n % 4)} for n in range(count)
    ]


def chat(*texts):
    """User and assistant turns, in turn."""
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]


def trained(tokenizer, example):
    """The text of each run of trained tokens."""
    runs = itertools.groupby(example["labels"], lambda label: label != -100)
    return [tokenizer.decode(list(run)) for is_trained, run in runs if is_trained]


def run_tuning(*words, **options):
    return subprocess.run([*TUNING, *map(str, words)], capture_output=True, text=True, check=False, **options)


def stock_templates():
    """The chat templates that the installed TRL ships, by name. One that ends in `_training` is a marked twin."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return {path.stem: path.read_text() for path in sorted(folder.glob("*.jinja"))}
