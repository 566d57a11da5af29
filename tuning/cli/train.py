"""`tuning train`: from TRL's flags to a trained and saved model."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any, NoReturn

import torch
from transformers import HfArgumentParser
from trl import ModelConfig, SFTConfig, get_peft_config, get_quantization_config

from tuning.cli.loading import open_data
from tuning.errors import TuningError, described, file_errors, unknown
from tuning.processor import catalog_of
from tuning.spec.config import DataConfig
from tuning.trainer.checkpoints import find_checkpoint
from tuning.trainer.sft import StatefulSFTTrainer


def run_training(
    config: DataConfig, model: str, given: dict[str, Any], tokenizer: str | None, save_to: str | None
) -> str:
    """`given` holds TRL's flags. Returns the folder of the saved model."""
    with file_errors(f"make {save_to}"):  # Now, and not after the training.
        Path(save_to or ".").mkdir(parents=True, exist_ok=True)
    model_args: ModelConfig = _build(ModelConfig, given)
    if not model_args.use_peft and any(name.startswith("lora_") for name in given):
        raise TuningError("LoRA flags have no effect without --use-peft. Add it, or leave them out.")
    loading = {"revision": model_args.model_revision, "trust_remote_code": given.get("trust_remote_code", False)}
    data = open_data(config, tokenizer or model, True, **loading | ({"revision": None} if tokenizer else {}))
    args: SFTConfig = _build(SFTConfig, _defaults(given, "validation" in catalog_of(data).splits) | given)
    loading |= {"attn_implementation": model_args.attn_implementation, "dtype": model_args.dtype}
    args.model_init_kwargs = loading | dict(args.model_init_kwargs or {})
    checkpoint = _checkpoint(args.resume_from_checkpoint, Path(args.output_dir))
    try:
        adapters = {
            "peft_config": get_peft_config(model_args),
            "quantization_config": get_quantization_config(model_args),
        }
        trainer = StatefulSFTTrainer(model, args, data, **adapters)
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise TuningError(f"can't set up {model!r} for training: {described(error)}") from error
    try:
        trainer.train(checkpoint)
    except KeyError as error:
        if "metric_for_best_model" not in str(error):
            raise
        raise TuningError(str(error.args[0])) from error
    except (ValueError, ImportError, IndexError) as error:
        if trainer.state.epoch:  # Once it is under way, the flags aren't at fault, and the traceback is needed.
            raise
        raise TuningError(f"can't start training with these flags: {described(error)}") from error
    trainer.save_model(save_to)
    trainer.save_state()
    trainer.end()
    return save_to or str(args.output_dir)


def _defaults(given: dict[str, Any], has_validation: bool) -> dict[str, Any]:
    """Where we choose otherwise than TRL: it runs without a GPU, and data that is held out is evaluated."""
    on_cpu = given.get("use_cpu") or not torch.accelerator.is_available()
    evaluation = "steps" if "eval_steps" in given else "epoch" if has_validation or given.get("do_eval") else "no"
    return {"eval_strategy": evaluation, **({"use_cpu": True, "bf16": False} if on_cpu else {})}


def _checkpoint(flag: str | None, output_dir: Path) -> Path | None:
    """Looked for before the model is loaded, which can take minutes."""
    wanted = {"true": True, "false": False}.get(str(flag).lower(), flag)
    return find_checkpoint(wanted, output_dir)[0] if wanted else None


class _Parser(HfArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        raise TuningError(f"{message}.")


def parse_trl_flags(words: list[str], own_flags: list[str]) -> dict[str, Any]:
    """Only the flags that were given."""
    parser = _Parser([SFTConfig, ModelConfig], allow_abbrev=False)
    for action in parser._actions:
        action.default = argparse.SUPPRESS
        # TRL's switches that default to None, such as --bf16, would insist on a value.
        if action.dest == "resume_from_checkpoint" or getattr(action.type, "__name__", "") == "string_to_bool":
            action.nargs, action.const = "?", "true"
    given, rest = parser.parse_known_args(words)
    for word in rest:
        flags = own_flags + [flag for action in parser._actions for flag in action.option_strings if "_" not in flag]
        raise TuningError(
            unknown("flag", word.partition("=")[0], flags) if word.startswith("-") else f"stray word {word!r}."
        )
    return dict(vars(given))


def _build(kind: Any, given: dict[str, Any]) -> Any:
    try:
        return kind(**{field.name: given[field.name] for field in dataclasses.fields(kind) if field.name in given})
    except (ValueError, ImportError) as error:
        raise TuningError(f"{kind.__name__} refuses these flags: {error}") from error
