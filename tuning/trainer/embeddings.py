"""Give a model rows for the tokens of `add_special_tokens`, and have an adapter train them."""

import copy
from typing import Any

from peft import PeftModel
from transformers import set_seed
from trl import SFTConfig
from trl.trainer.utils import create_model_from_path

from tuning.catalog.catalog import Catalog
from tuning.errors import TuningError
from tuning.log import log


def with_added_tokens(model: Any, args: SFTConfig, catalog: Catalog, keywords: dict[str, Any]) -> Any:
    """Return the model to hand to SFTTrainer, with room for the added tokens. Change `args` and `keywords` to suit.

    SFTTrainer loads a model and wraps it in its adapter in one go, and the embeddings must grow in between.
    """
    if not catalog.settings.add_special_tokens:
        return model
    set_seed(args.seed)  # The new rows are random.
    if isinstance(model, str):
        model = _load_model(model, args, keywords.pop("quantization_config", None))
    size = catalog.encoder.vocabulary_size
    if size > model.config.get_text_config().vocab_size:
        if isinstance(model, PeftModel):
            raise TuningError(
                "`add_special_tokens` can't resize a model inside its adapter. Pass `peft_config` instead."
            )
        model.resize_token_embeddings(size)
        log.info(f"resized the model's embeddings to {size:,} tokens")
    if keywords.get("peft_config"):
        keywords["peft_config"] = _with_trained_embeddings(keywords["peft_config"], model)
    return model


def _load_model(name: str, args: SFTConfig, quantization: Any) -> Any:
    """Load a model as SFTTrainer would, and take the options for loading out of `args`."""
    options = {"trust_remote_code": args.trust_remote_code, **dict(args.model_init_kwargs or {})}
    if quantization:
        options["quantization_config"] = quantization
    if args.world_size > 1 or args.deepspeed_plugin:  # These place the weights themselves.
        options["device_map"] = None
    args.model_init_kwargs = None
    return create_model_from_path(name, **options)


def _with_trained_embeddings(config: Any, model: Any) -> Any:
    """Return a PEFT config that trains the embeddings and the head, since their new rows would otherwise stay random.

    Both are trained whole. PEFT can train single rows, but TRL's loss can't read such a head.
    """
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    names = [name.rpartition(".")[2] for name, module in model.named_modules() if module in (embeddings, head)]
    already_trained = list(config.modules_to_save or ())
    if getattr(config, "trainable_token_indices", None) or set(names) & set(already_trained):
        return config  # The user has chosen what to train.
    log.info(f"the adapter trains {' and '.join(names)} whole, for the added tokens")
    changed = copy.deepcopy(config)
    changed.modules_to_save = already_trained + names
    if hasattr(config, "ensure_weight_tying"):
        changed.ensure_weight_tying = embeddings.weight is head.weight
    return changed
