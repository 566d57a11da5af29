"""Train TRL's GRPOTrainer for a few steps on GSM8K's questions, with a reward for the right number.

python examples/grpo_gsm8k.py
python examples/grpo_gsm8k.py --data-path gsm8k/train.jsonl

The trainer gets a plain dataset, so its order and its resume are TRL's own.
"""

import argparse
import re

import torch
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from tuning import DataConfig, DataProcessor

GSM8K = {"data_paths": ["openai/gsm8k"], "subset": "main"}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-path", help="Rows with a `question` and an `answer`. By default, GSM8K from the Hub.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output-dir", default="out/grpo")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--max-completion-length", type=int, default=128)
    return parser.parse_args()


def last_number(text: str) -> str | None:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))
    return numbers[-1] if numbers else None


def right_number(completions: list[list[dict]], answer: list[str], **_: object) -> list[float]:
    """Give 1 to each reply that ends in the number that its row's `answer` ends in. TRL passes columns by name."""
    replies = [completion[-1]["content"] for completion in completions]
    return [float(last_number(reply) == last_number(right)) for reply, right in zip(replies, answer, strict=True)]


def main() -> None:
    flags = parse_flags()
    dataset = {"data_paths": [flags.data_path]} if flags.data_path else GSM8K
    settings = {"task": "prompts", "max_seq_length": 256}
    config = DataConfig.model_validate({"dataprocessor": settings, "datasets": [dataset]})
    data = DataProcessor(config, AutoTokenizer.from_pretrained(flags.model))

    args = GRPOConfig(
        flags.output_dir,
        max_steps=flags.steps,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=flags.max_completion_length,
        logging_steps=1,
        use_cpu=not torch.accelerator.is_available(),
        bf16=False,
    )
    GRPOTrainer(flags.model, right_number, args, train_dataset=data.dataset(), processing_class=data.tokenizer).train()


if __name__ == "__main__":
    main()
