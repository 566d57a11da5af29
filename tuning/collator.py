"""TRL's collator, with batches that are safe to pass straight to a model."""

from typing import Any

from trl.trainer.sft_trainer import DataCollatorForLanguageModeling


class Collator(DataCollatorForLanguageModeling):  # type: ignore[misc]
    def torch_call(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        batch: dict[str, Any] = super().torch_call(examples)
        # A model that keeps a cache, as most do by default, lets the documents of a pack see each other.
        return batch if "attention_mask" in batch else {**batch, "use_cache": False}
