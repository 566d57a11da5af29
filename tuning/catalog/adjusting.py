"""The caller's tokenizer or processor, with what the config changes. The caller's own stays as it is."""

import copy
from typing import TYPE_CHECKING, Any

from tuning.errors import TuningError, described, unknown
from tuning.spec.settings import ProcessorConfig

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast, ProcessorMixin

Template = str | dict[str, str] | None


def adjusted(
    given: "PreTrainedTokenizerFast | ProcessorMixin", template: Template, settings: ProcessorConfig
) -> tuple["PreTrainedTokenizerFast", "ProcessorMixin | None"]:
    """The tokenizer, and the processor around it if there is one that takes images."""
    if not hasattr(given, "tokenizer"):
        tokenizer, processor = _tokenizer(given, template, settings), None
    else:
        tokenizer = _tokenizer(given.tokenizer, template or given.chat_template, settings)
        processor = copy.copy(given) if getattr(given, "image_processor", None) else None
    if processor:
        processor.tokenizer, processor.chat_template = tokenizer, tokenizer.chat_template
        processor.image_processor = _image_processor(processor, settings.image_processor_kwargs)
    elif settings.image_processor_kwargs:
        raise TuningError("`image_processor_kwargs` has no effect, since the model has no image processor. Remove it.")
    return tokenizer, processor


def _tokenizer(given: "PreTrainedTokenizerFast", template: Template, settings: ProcessorConfig) -> Any:
    if template is None and settings.eos_token is None and not settings.add_special_tokens:
        return given
    changed = copy.deepcopy(given)
    changed.chat_template = template or given.chat_template
    changed.add_tokens(settings.add_special_tokens, special_tokens=True)
    if settings.eos_token in changed.get_vocab():
        changed.eos_token = settings.eos_token
    return changed


def _image_processor(processor: Any, changes: dict[str, Any]) -> Any:
    given, fixed = processor.image_processor, getattr(processor, "images_kwargs", {})
    if not changes:
        return given
    for name in (name for name in changes if fixed.get(name, changes[name]) != changes[name]):
        raise TuningError(
            f"image_processor_kwargs: {type(processor).__name__} sets {name!r} itself at each call. Remove it."
        )
    for name in sorted(changes.keys() - (valid := given.valid_kwargs.__annotations__)):
        raise TuningError(f"image_processor_kwargs: {unknown('setting', name, valid)}")
    try:
        return type(given).from_dict(given.to_dict() | changes)
    except (TypeError, ValueError) as error:
        raise TuningError(f"{type(given).__name__} refuses `image_processor_kwargs`: {described(error)}") from error
