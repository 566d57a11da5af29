"""The trainer runs all epochs as one long one. This gives "epoch" back its meaning in logs, saves and evaluations."""

from collections.abc import Callable
from typing import Any

from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class DataEpochs(TrainerCallback):  # type: ignore[misc]
    def __init__(self, progress: Callable[[], float]) -> None:
        self._progress, self._epoch = progress, 0

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        state.epoch = self._progress()
        self._epoch = int(state.epoch)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        before = self._epoch
        self.on_train_begin(args, state, control, **kwargs)
        # After the last step, the trainer's own epoch ends.
        if self._epoch > before and state.global_step < state.max_steps:
            DefaultFlowCallback().on_epoch_end(args, state, control)
