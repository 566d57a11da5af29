"""Load what turns a model's inputs into tokens: its processor if it has one, else its tokenizer."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tuning.errors import TuningError, described
from tuning.log import log
from tuning.spec.config import DataConfig

if TYPE_CHECKING:
    from tuning.processor import DataProcessor

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def open_data(config: DataConfig, model: str, needs_torch: bool, **options: Any) -> "DataProcessor":
    has_processor = any(_has_file(model, name, options.get("revision")) for name in _PROCESSOR_FILES)
    with nullcontext() if needs_torch or has_processor else _without_torch():
        from tuning.processor import DataProcessor

        processor = _processor(model, options) if has_processor else None
        return DataProcessor(config, _tokenizer(model, options) if processor is None else processor)


def _has_file(model: str, name: str, revision: str | None) -> bool:
    """AutoProcessor would find out by itself, with imports that take as long as preparing a small dataset."""
    from huggingface_hub import hf_hub_download

    with suppress(Exception):  # If the model can't be reached, loading its tokenizer will say so.
        return (
            Path(model, name).is_file()
            if Path(model).is_dir()
            else bool(hf_hub_download(model, name, revision=revision))
        )
    return False


def _processor(model: str, options: dict[str, Any]) -> Any:
    from transformers import AutoProcessor

    try:
        processor = AutoProcessor.from_pretrained(model, **options)
    except Exception as error:
        log.warning(
            f"can't load the processor of {model!r}, so only text can be trained. For images, install this package's "
            f"extra `vision`, and whatever else this names: {described(error)}"
        )
        return None
    return processor if hasattr(processor, "tokenizer") else None


def _tokenizer(model: str, options: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(model, **options)
    except Exception as error:
        raise TuningError(f"can't load a tokenizer from {model!r}. Check --model. {described(error)}") from error


@contextmanager
def _without_torch() -> Iterator[None]:
    """transformers imports torch wherever it is installed, which takes longer than tokenizing most datasets.

    It then believes for good that there is none, so this is only for a process that will build no model.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        yield
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    logging.getLogger("transformers").addFilter(lambda record: "PyTorch was not found" not in record.getMessage())
    try:
        yield
    finally:
        del sys.modules["torch"]
