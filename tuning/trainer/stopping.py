"""Make a model stop, at inference, where its examples taught it to."""

from pathlib import Path
from typing import Any

from peft import PeftModel
from transformers import GenerationConfig, Trainer
from transformers.utils import GENERATION_CONFIG_NAME

from tuning.loader.pipeline import Pipeline
from tuning.log import log


def add_stop_tokens(config: GenerationConfig, pipeline: Pipeline) -> None:
    """Add the tokens that end the data's replies to those on which a generation config stops already."""
    for token in pipeline.stop_tokens:
        ids = pipeline.catalog.tokenizer(token, add_special_tokens=False)["input_ids"]
        if token in pipeline.catalog.tokenizer.get_added_vocab() or len(ids) == 1:
            config.eos_token_id = _including(config.eos_token_id, ids[-1])
            continue
        stop_strings = _including(config.stop_strings, token)
        if stop_strings != config.stop_strings:
            config.stop_strings = stop_strings
            log.warning(
                f"replies end in {token!r}, which is no single token, so it is saved as a stop string and generate() "
                "needs the tokenizer. To stop on a token instead, add it to the tokenizer and the model."
            )


def save_stop_tokens(trainer: Trainer, folder: Path) -> None:
    """Write the generation config beside an adapter, since PEFT saves none."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if trainer.args.should_save and isinstance(model, PeftModel):
        folder.mkdir(parents=True, exist_ok=True)  # For a sharded checkpoint, nothing has been written yet.
        model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME)


def _including(setting: Any, value: object) -> list[object]:
    """Return a setting, which may be None, one value or several, as a list that includes `value`."""
    if setting is None:
        values = []
    elif isinstance(setting, list | tuple):
        values = list(setting)
    else:
        values = [setting]
    if value not in values:
        values.append(value)
    return values
