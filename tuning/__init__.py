"""The data side of fine-tuning a language model.

A row goes down these stages once: spec -> sources -> transform -> cache -> catalog -> order -> loader -> trainer.
`processor` is their public face.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tuning.errors import TuningError

if TYPE_CHECKING:
    from tuning.processor import DataProcessor
    from tuning.spec.config import DataConfig
    from tuning.spec.dataset import DataSetConfig
    from tuning.trainer.preference import StatefulDPOTrainer, StatefulKTOTrainer, StatefulRewardTrainer
    from tuning.trainer.sft import StatefulSFTTrainer
    from tuning.transform.handlers.registry import handler

__all__ = [
    "DataConfig",
    "DataProcessor",
    "DataSetConfig",
    "StatefulDPOTrainer",
    "StatefulKTOTrainer",
    "StatefulRewardTrainer",
    "StatefulSFTTrainer",
    "TuningError",
    "handler",
]

# Imported on first use: checking a config needs no torch, and a worker no pydantic.
_HOMES = {
    "DataConfig": "tuning.spec.config",
    "DataProcessor": "tuning.processor",
    "DataSetConfig": "tuning.spec.dataset",
    "StatefulDPOTrainer": "tuning.trainer.preference",
    "StatefulKTOTrainer": "tuning.trainer.preference",
    "StatefulRewardTrainer": "tuning.trainer.preference",
    "StatefulSFTTrainer": "tuning.trainer.sft",
    "handler": "tuning.transform.handlers.registry",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tuning' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
