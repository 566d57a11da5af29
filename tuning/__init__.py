"""The data side of fine-tuning a language model.

A row travels spec -> sources -> handlers -> cache -> order -> loader -> trainer, and `processor` wires them up.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tuning.errors import TuningError
from tuning.handlers.registry import handler
from tuning.spec.config import DataConfig, DataSetConfig

if TYPE_CHECKING:
    from tuning.processor import DataProcessor
    from tuning.trainer.sft import StatefulSFTTrainer

__all__ = ["DataConfig", "DataProcessor", "DataSetConfig", "StatefulSFTTrainer", "TuningError", "handler"]

# Imported on first use, because they take seconds to load and checking a config needs neither.
_HEAVY = {"DataProcessor": "tuning.processor", "StatefulSFTTrainer": "tuning.trainer.sft"}


def __getattr__(name: str) -> object:
    if name not in _HEAVY:
        raise AttributeError(f"module 'tuning' has no attribute {name!r}")
    return getattr(import_module(_HEAVY[name]), name)
