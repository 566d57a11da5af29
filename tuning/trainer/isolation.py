"""Whether a model keeps the documents of a pack apart."""

import inspect
from typing import Any

import torch
from peft import PeftModel
from trl import SFTTrainer

from tuning.errors import TuningError, described
from tuning.log import log

# Any vocabulary has these ids. The two packs differ only in their first document.
_PACKS = ([11, 12, 13, 14, 21, 22], [15, 16, 17, 18, 21, 22])
_LENGTHS = [4, 2]


def check_isolation(trainer: SFTTrainer) -> None:
    model: Any = trainer.model.get_base_model() if isinstance(trainer.model, PeftModel) else trainer.model
    if _may_carry_state(model):
        log.warning("this model has layers other than attention, which may carry state across packed documents")
    elif model.config.get_text_config() is not model.config and _leaks(trainer):
        raise TuningError(
            "this model builds its own attention mask, in which packed documents see each other. Turn `packing` off, "
            "or try another `attn_implementation`."
        )


def _may_carry_state(model: Any) -> bool:
    """A model that is recurrent throughout may not list its layers, but has no use for positions."""
    layers = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    others = layers - {"full_attention", "sliding_attention", "chunked_attention"}
    return bool(others) or "position_ids" not in inspect.signature(type(model).forward).parameters


def _leaks(trainer: SFTTrainer) -> bool:
    """A model around a language model, as a vision model is, may not hand the positions on. Only trying it tells."""
    model, was_training = trainer.model, trainer.model.training
    try:
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            raise RuntimeError("its weights are sharded")
        model.eval()
        packed, joined = (_influence(trainer, lengths) for lengths in (_LENGTHS, [sum(_LENGTHS)]))
    except Exception as error:
        log.warning(f"can't check that this model keeps packed documents apart ({described(error)})")
        return False
    finally:
        model.train(was_training)
    return packed > joined / 2


def _influence(trainer: SFTTrainer, lengths: list[int]) -> float:
    """That of the first document's tokens on the last logits."""
    logits = []
    for ids in _PACKS:
        batch = trainer.data_collator([{"input_ids": ids, "seq_lengths": lengths}])
        inputs = {
            name: value.to(trainer.model.device) if torch.is_tensor(value) else value for name, value in batch.items()
        }
        with torch.no_grad(), trainer.accelerator.autocast():
            logits.append(
                trainer.model(**inputs | {"labels": None, "use_cache": False}).logits[0, sum(lengths) - 1].float()
            )
    return float((logits[0] - logits[1]).abs().max())
