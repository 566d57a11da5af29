"""Measure the share of a training step that is spent waiting for its batches, prepared and streamed."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer
from trl import SFTConfig

from benchmarks.corpus import write_chats
from benchmarks.subjects import LENGTH
from tuning import DataConfig, DataProcessor, StatefulSFTTrainer

# The first steps start workers and choose kernels.
WARM_UP_STEPS = 3


class TimedTrainer(StatefulSFTTrainer):
    """Notes the times at which each step asks for its batches, and gets them."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.waits: list[tuple[float, float]] = []

    def get_batch_samples(self, *arguments: Any) -> Any:
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()  # The last step's kernels are no part of the wait.
        asked = time.perf_counter()
        samples = super().get_batch_samples(*arguments)
        self.waits.append((asked, time.perf_counter()))
        return samples


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.waiting", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch-size", type=int, default=8)
    flags = parser.parse_args()
    has_gpu = torch.accelerator.is_available()
    with tempfile.TemporaryDirectory() as folder:
        chats = write_chats(Path(folder, "chats.jsonl"))
        for streaming in (False, True):
            settings = {"packing": True, "max_seq_length": LENGTH, "streaming": streaming, "cache_dir": folder}
            config = DataConfig.model_validate({"dataprocessor": settings, "datasets": [{"data_paths": str(chats)}]})
            args = SFTConfig(
                folder,
                max_steps=WARM_UP_STEPS + flags.steps + 1,
                per_device_train_batch_size=flags.batch_size,
                save_strategy="no",
                bf16=has_gpu,
                use_cpu=not has_gpu,
            )
            trainer = TimedTrainer(flags.model, args, DataProcessor(config, AutoTokenizer.from_pretrained(flags.model)))
            trainer.train()
            *steps, (end, _) = trainer.waits[WARM_UP_STEPS : args.max_steps]
            share = sum(got - asked for asked, got in steps) / (end - steps[0][0])
            print(f"{'Streamed' if streaming else 'Prepared'}: {share:.2%} of a step is spent waiting for data")


if __name__ == "__main__":
    main()
